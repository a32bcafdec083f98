import numpy as np
import pytest
from scipy.special import logsumexp

import cbct_splat as cs
from cbct_splat.physics.curve import MaterialCurve, relative_attenuation
from cbct_splat.physics.material_prior import MaterialPrior
from cbct_splat.physics.materials import material


def depth(spectrum, **paths_mm):
    exponent = sum(material(name).per_mm(spectrum.energies_kev) * path for name, path in paths_mm.items())
    return -logsumexp(-exponent, b=spectrum.weights)


@pytest.mark.parametrize(
    ("name", "cm2_per_g"), [("water", [0.8096, 0.2683, 0.2059, 0.1837]), ("Fe", [25.68, 3.629, 1.205, 0.5952])]
)
def test_attenuation_is_nists(name, cm2_per_g):
    found = material(name)
    np.testing.assert_allclose(found.per_mm([20, 40, 60, 80]) * 10 / found.density_g_cm3, cm2_per_g, rtol=3e-3)


def test_filters_and_the_detector_shape_the_spectrum():
    soft = cs.Spectrum.tube(90, {"Al": 0.5})
    assert soft.weights.sum() == pytest.approx(1) and 44 < soft.mean_kev < 49 and soft.energies_kev.max() < 90
    assert cs.Spectrum.tube(90, {"Al": 0.5, "Cu": 0.2}).mean_kev > soft.mean_kev + 5
    assert cs.Spectrum.tube(90, {"Al": 0.5}, detector="counting").mean_kev < soft.mean_kev - 5
    assert cs.Spectrum.tube(90, {"Al": 0.5}, scintillator_mm={"CsI": 0.1}).mean_kev < soft.mean_kev - 2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: cs.Spectrum([40, 60], [1]), "one weight for each"),
        (lambda: cs.Spectrum([40, 60], [1, -1]), "zero or more"),
        (lambda: cs.Spectrum([40, 60], [0, 0]), "not all zero"),
        (lambda: cs.Spectrum([40, np.nan], [1, 1]), "NaN"),
        (lambda: cs.Spectrum([40e3, 60e3], [1, 1]), "keV"),
        (lambda: cs.Spectrum.tube(90e3), "SpekPy has no spectrum"),
        (lambda: cs.Spectrum.tube(90, {"Al": -1}), "thickness"),
        (lambda: cs.Spectrum.tube(30, {"Pb": 500}), "gets through"),
        (lambda: cs.Spectrum.tube(90, anode_angle_deg=0), "anode_angle_deg"),
    ],
)
def test_bad_spectra(make, cause):
    with pytest.raises(cs.InputError, match=cause):
        make()


def test_a_few_gauss_lines_beat_fifteen_bins():
    spectrum = cs.Spectrum.tube(120, {"Al": 2.5})
    rays = [{"water": water, "Fe": iron} for water in (0, 50, 200) for iron in (0, 1, 5)]
    gauss, bins = (
        max(abs(depth(lines, **ray) - depth(spectrum, **ray)) for ray in rays)
        for lines in (spectrum.quadrature(8), spectrum.binned(15))
    )
    assert gauss < 3e-4 and bins > 10 * gauss


def test_the_quadrature_splits_at_a_k_edge():
    spectrum = cs.Spectrum.tube(120, {"Al": 2.5})
    split = spectrum.quadrature(8, material("Au").k_edges_kev())
    assert depth(split, water=50, Au=0.4) == pytest.approx(depth(spectrum, water=50, Au=0.4), rel=0.005)


@pytest.mark.parametrize(("name", "u"), [("water", 0), ("bone", 0.28), ("Ti", 0.8), ("Fe", 1)])
def test_the_bezier_curve_passes_close_to_real_materials(name, u):
    curve, energies = MaterialCurve.bezier(50), np.linspace(25, 90, 14)
    found = curve.nearest_u(material(name))
    shape = curve.shares_at(np.array([found])) @ relative_attenuation(curve.basis, energies, 50)
    assert found == pytest.approx(u, abs=0.05)
    np.testing.assert_allclose(shape, relative_attenuation([material(name)], energies, 50), rtol=0.03)


@pytest.mark.parametrize(("tolerance", "count", "limit"), [(0, 3, 1e-9), (0.02, 2, 0.01)])
def test_channels_reproduce_every_material_of_the_curve(tolerance, count, limit):
    spectrum = cs.Spectrum.tube(90, {"Al": 0.5})
    curve, lines = MaterialCurve.bezier(spectrum.mean_kev), spectrum.quadrature(8)
    weights, beam = curve.channels(lines, tolerance)
    exact = curve.shares @ relative_attenuation(curve.basis, lines.energies_kev, spectrum.mean_kev)
    assert weights.shape[1] == count
    assert (
        np.abs(logsumexp(beam[:, 0] - weights @ beam[:, 1:].T, axis=1) - logsumexp(beam[:, 0] - exact, axis=1)).max()
        < limit
    )


def test_one_line_needs_one_channel():
    weights, beam = MaterialCurve.bezier(60).channels(cs.Spectrum.line(60), 0)
    assert weights.shape[1] == 1 and beam.tolist() == [[0, 1]]


def test_the_tie_blends_neighbouring_materials_by_volume():
    curve = MaterialCurve.through([material("Fe"), material("Al")], 100)
    aluminium, iron = (float(material(name).per_mm(100)) for name in ("Al", "Fe"))
    found = MaterialPrior.for_basis(curve).look_up(
        np.array([0.3 * aluminium, (aluminium + iron) / 2, 2 * iron]), curve, curve.shares[:, 1]
    )
    np.testing.assert_allclose(found, [0, iron / (aluminium + iron), 1], atol=1e-3)
