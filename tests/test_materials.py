from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xraylib
from scenes import block, circle

import cbct_splat as cs
from cbct_splat.physics.material_names import NAMES
from cbct_splat.physics.material_prior import MaterialPrior
from cbct_splat.physics.materials import material
from cbct_splat.recon.gaussians.material import named_curve


def per_cent(text):
    found = material(text)
    return {xraylib.AtomicNumberToSymbol(z): 100 * w for z, w in zip(found.elements, found.mass_fractions, strict=True)}


def test_materials_by_name_element_and_formula():
    assert material("gold").per_mm(60) == material("Au").per_mm(60) == material("au").per_mm(60)
    assert material("C2H4:0.94").per_mm(60) == pytest.approx(material("Polyethylene").per_mm(60), rel=1e-3)


@pytest.mark.parametrize("text", ["Ti6Al4V", "Ti6Al4V:4.43", "Ti-6Al-4V"])
def test_the_implant_alloy_is_not_read_as_a_formula(text):
    alloy = material(text)
    assert dict(zip(alloy.elements, alloy.mass_fractions, strict=True)) == pytest.approx(
        {22: 0.9, 13: 0.06, 23: 0.04}, abs=1e-3
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("C2H4", "density"),
        ("unobtainium", "cannot read"),
        ("Au:-1", "density of Au must be a number from"),
        ("Au:heavy", "cannot read"),
        ("", "cannot read"),
        ("Peeek", "PEEK"),
        ("PVP:1.2", "abbreviation"),
        ("PC5:1.2", "abbreviation"),
        ("CO:8.9", "abbreviation"),
        ("S235:7.8", "grade"),
        ("Al5083", "grade"),
        ("CuZn30:8.5", "mass or atoms"),
        ("C2H4" * 200, "characters"),
    ],
)
def test_bad_materials(text, cause):
    with pytest.raises(cs.InputError, match=cause):
        material(text)


@pytest.mark.parametrize(
    ("name", "nist"),
    [
        ("PP", "Polypropylene"),
        ("PVC", "Polyvinyl Chloride"),
        ("PS", "Polystyrene"),
        ("PC", "Polycarbonate (Makrolon, Lexan)"),
        ("PI", "Kapton Polyimide Film"),
        ("PET", "Polyethylene Terephthalate (Mylar)"),
        ("POM", "Polyoxymethylene"),
        ("PTFE", "Polytetrafluoroethylene (Teflon)"),
        ("nylon 6,6", "Nylon, type 6 and type 6/6"),
        ("PVDF", "Polyvinylidene Fluoride"),
    ],
)
def test_plastics_are_made_as_nist_has_them(name, nist):
    assert per_cent(name) == pytest.approx(per_cent(nist), abs=0.05)
    assert material(name).density_g_cm3 == pytest.approx(material(nist).density_g_cm3, rel=0.08)


def test_every_name_is_read_in_either_case_and_with_a_density():
    for name in NAMES:
        for typed in (name.lower(), name.upper().replace(" ", "-")):
            assert per_cent(typed) == per_cent(f"{typed}:1,5 g/cm3") == per_cent(name), typed
            assert material(f"{typed}:1,5").density_g_cm3 == 1.5


def test_every_material_is_in_the_manual():
    page = (Path(__file__).parents[1] / "docs/materials.md").read_text(encoding="utf-8")
    listed = [entry for name, entry in NAMES.items() if f"`{name}`" in page]
    assert not [name for name, entry in NAMES.items() if entry not in listed]


@pytest.mark.parametrize("text", ["Sn63Pb37", "sn63pb37", "63Sn/37Pb", "Sn-37Pb", "SN 63 PB 37", "solder"])
def test_metals_that_sum_to_100_are_by_weight(text):
    assert per_cent(text) == pytest.approx({"Sn": 63, "Pb": 37})
    assert material(text).density_g_cm3 == pytest.approx(8.4, abs=0.03)


@pytest.mark.parametrize("text", ["SAC305", "Sn96.5Ag3Cu0.5", "Sn-3,0Ag-0,5Cu"])
def test_lead_free_solder(text):
    assert per_cent(text) == pytest.approx({"Sn": 96.5, "Ag": 3, "Cu": 0.5})


@pytest.mark.parametrize("text", ["Cu6Sn5", "C60H40", "Fe80B20", "Si80Ge20", "TiN", "PtFe", "CH2", "H2O2", "Pu"])
def test_other_formulas_are_by_atoms(text):
    np.testing.assert_allclose(material(f"{text}:5").mass_fractions, xraylib.CompoundParser(text)["massFractions"])


@pytest.mark.parametrize(
    ("bulk", "named"),
    [("water", ["Fe"]), ("water", ["Al"]), ("PE", ["PE", "Fe"]), ("Al", ["Al"]), ("Ti", ["PE", "Ti"])],
)
def test_fdk_corrects_for_the_bulk_whatever_else_is_named(bulk, named):
    simulation = cs.simulate(block(bulk, bulk), 24, geometry=circle(48, shape=(40, 40), pixel_mm=2.2), photons=None)
    volume = cs.reconstruct(simulation.scan, method="fdk", materials=named, preparation=False).volume
    assert volume[8:16, 8:12, 8:16].mean() == pytest.approx(material(bulk).per_mm(simulation.energy_kev), rel=0.01)


@pytest.mark.parametrize(("metal", "rows"), [("Fe", 3), ("Fe", 40), ("Au", 8), ("Al", 8)])
def test_metal_in_water_leaves_fdk_as_it_is_unnamed(metal, rows):
    scan = cs.simulate(block("water", metal), 16, geometry=circle(60, 200, (rows, 40), 2.2)).scan
    named, unnamed = (cs.reconstruct(scan, method="fdk", materials=each).volume for each in ([metal], []))
    np.testing.assert_array_equal(named, unnamed)


@pytest.mark.parametrize(
    ("named", "bulk", "basis", "u"),
    [
        ("water Al", "water", "water Al Ti Fe", [0, 1, 2, 3]),
        ("Al", "Al", "Al Ti Fe", [0, 1, 2]),
        ("nylon brass", "nylon", "nylon brass", [0, 1]),
        ("Ti6Al4V", "water", "water bone Ti6Al4V Fe", [0, 0.5, 1, 1.5]),
        ("Au", "water", "water bone Ti Fe Au", [0, 0.25, 0.5, 0.75, 1]),
    ],
)
def test_the_usual_materials_stand_in_where_no_named_one_can(named, bulk, basis, u):
    curve = named_curve(
        [*map(material, named.split())],
        60,
        SimpleNamespace(bulk_per_mm=float(material(bulk).per_mm(60)), peak_per_mm=9),
        extended=True,
    )
    assert [each.name for each in curve.basis] == basis.split()
    prior = MaterialPrior.for_basis(curve)
    assert prior.look_up(prior.levels_per_mm, curve, curve.u) == pytest.approx(u, abs=0.01)


def test_beside_a_named_metal_the_curve_reaches_plastics():
    curve = named_curve([material("Fe")], 50, SimpleNamespace(bulk_per_mm=0.02, peak_per_mm=9), extended=True)
    shares = curve.shares_at(np.array([curve.nearest_u(material("PE"))]))[0]
    found = shares @ [each.per_mm(30) / each.per_mm(50) for each in curve.basis]
    assert found == pytest.approx(material("PE").per_mm(30) / material("PE").per_mm(50), rel=0.03)


def test_naming_only_the_plastic_does_not_make_plastic_of_the_steel():
    simulation = cs.simulate(block("PE", "Fe", radius=0.11), 24)
    unnamed, named = (
        cs.score(
            cs.reconstruct(simulation.scan, materials=each, settings=cs.Settings(calibrate=False)).volume, simulation
        )
        for each in ([], ["PE"])
    )
    assert abs(named["metal_pct"]) < 8 and named["psnr"] > unnamed["psnr"] + 1
