"""Whole reconstructions with default settings, against the truth."""

from dataclasses import replace

import numpy as np
import pytest
from scenes import block, circle, psnr, relative_error
from scipy import ndimage
from scipy.spatial.transform import Rotation

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.operators.voxels import VoxelProjector
from cbct_splat.physics.materials import material

HARD = {"spectrum": cs.Spectrum.tube(140, {"Al": 2, "Cu": 0.3})}


@pytest.mark.parametrize("name", ["lung", "teeth", "broccoli"])
def test_the_built_in_phantoms_come_out_far_better_than_fdk(simulated, name):
    simulation = simulated(name, 40)
    ours, fdk = (cs.score(cs.reconstruct(simulation.scan, method=m).volume, simulation) for m in ("splat", "fdk"))
    assert ours["psnr"] > fdk["psnr"] + 6 and ours["near_hu"] < 0.55 * fdk["near_hu"]
    assert ours["ssim"] > 0.98 and abs(ours["bias_hu"]) < 20


def test_the_spectrum_is_worth_more_than_the_papers_4_75_db(lung, lung_result):
    one_line = cs.reconstruct(lung.scan, settings=cs.Settings(energies=1))
    assert psnr(lung_result.volume, lung) > psnr(one_line.volume, lung) + 4.75


def test_the_papers_settings_grow_the_gaussians_and_free_the_material(lung):
    result = cs.reconstruct(
        lung.scan, settings=cs.Settings.paper(steps=700, gaussians=2000, final_gaussians=3000, densify_every=100)
    )
    assert result.history["gaussians"][[0, -1]].tolist() == [2000, 3000]
    assert result.history["loss"][-1] < 0.3 * result.history["loss"][0]
    assert 0 <= result.gaussians.u.min() < 0.4 < 0.6 < result.gaussians.u.max() <= 1
    assert cs.score(result.volume, lung)["ssim"] > cs.score(cs.fdk(lung.scan), lung)["ssim"] + 0.05


@pytest.mark.parametrize("changes", [{"seed": 1}, {"steps": 1800}, {"gaussians": 8000}])
def test_another_seed_a_longer_fit_or_more_gaussians_do_no_harm(lung, lung_result, changes):
    assert (
        psnr(cs.reconstruct(lung.scan, settings=cs.Settings(**changes)).volume, lung)
        > psnr(lung_result.volume, lung) - 0.3
    )


def test_the_same_seed_gives_the_same_volume_on_the_cpu(lung):
    first, second = (cs.reconstruct(lung.scan, backend="cpu", preset="fast").volume for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("options", [{"photons": 2000}, {"views": 30}])
def test_the_voxel_refinement_helps_noisy_and_sparse_scans(options):
    simulation = cs.simulate("teeth", 40, **options)
    with_it, without = (
        cs.score(cs.reconstruct(simulation.scan, settings=cs.Settings(detail_passes=n)).volume, simulation)
        for n in (6, 0)
    )
    assert with_it["psnr"] > without["psnr"] and with_it["ssim"] > without["ssim"]


@pytest.mark.parametrize(
    ("metal", "side_mm"), [("Cu", 40), ("CoCr", 40), ("zirconia", 40), ("amalgam", 15), ("Au", 6), ("W", 6)]
)
def test_tissue_is_right_around_any_metal_and_a_named_metal_is_right_too(metal, side_mm):
    simulation = cs.simulate(block("tissue", metal, side_mm), 40, photons=1e6, **HARD)
    unnamed = cs.score(cs.reconstruct(simulation.scan).volume, simulation)
    assert (
        abs(unnamed["bias_hu"]) < 20
        and unnamed["body_hu"] < 0.15 * cs.score(cs.fdk(simulation.scan), simulation)["body_hu"]
    )
    assert abs(cs.score(cs.reconstruct(simulation.scan, materials=[metal]).volume, simulation)["metal_pct"]) < 5


def test_the_data_overrule_the_prior_for_a_ceramic():
    simulation = cs.simulate(block("alumina", "Fe"), 40, spectrum=cs.Spectrum.tube(100, {"Al": 3}))
    fitted, tied = (
        cs.score(cs.reconstruct(simulation.scan, settings=cs.Settings(material=m)).volume, simulation)
        for m in ("fitted", "tied")
    )
    assert abs(fitted["bias_hu"]) < 0.8 * abs(tied["bias_hu"])


def test_named_materials_each_get_their_own_value():
    simulation = cs.simulate(block("C2H4:0.94", "Al"), 40)
    figures = cs.score(cs.reconstruct(simulation.scan, materials=["C2H4:0.94", "Al"]).volume, simulation)
    assert abs(figures["bias_hu"]) < 15 and abs(figures["metal_pct"]) < 2


def test_thin_walls_cracks_and_pores_survive():
    size, pores = 64, [((0.12, 0.14, 0.15), 3.1), ((-0.02, -0.15, -0.12), 4.5)]
    shapes = [
        Shape("Al", (0, 0, 0), (radius, radius, 0.35), "cylinder", fill=fill)
        for radius, fill in ((0.45, 1), (0.45 - 2 / size, 0), (0.33, 1))
    ]
    shapes += [Shape.ball("Al", centre, radius / size, fill=0) for centre, radius in pores]
    shapes += [Shape("Al", (-0.15, 0.1, 0), (0.1, 0.5 / size, 0.25), "cylinder", fill=0)]
    shapes += [Shape.rod("Fe", (x, y, -0.3), (x, y, 0.3), 0.04) for x, y in ((0.2, -0.08), (-0.2, -0.08))]
    simulation = cs.simulate(cs.Phantom(tuple(shapes), ("Fe",), 40), size, **HARD)
    volume = cs.reconstruct(simulation.scan).volume
    x, y, z = (axis / 40 for axis in simulation.scan.grid.axes_mm())
    solid = np.median(volume[simulation.truth == simulation.truth[32, 32, 32]])
    assert solid == pytest.approx(material("Al").per_mm(simulation.energy_kev), rel=0.05)

    height, angle = np.meshgrid(np.arange(14, 50), np.linspace(0, 2 * np.pi, 400))
    middle = 0.45 * size - 1
    wall = ndimage.map_coordinates(
        volume, [height, 31.5 + middle * np.sin(angle), 31.5 + middle * np.cos(angle)], order=1
    )
    assert wall.min() > 0.6 * solid
    assert volume[20:44, 36:41, 20:25].min(axis=1).max() < 0.65 * solid  # the crack
    for (a, b, c), radius in pores:
        around = np.sqrt((x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2) < (radius + 2) / size
        assert (1 - volume[around] / solid).sum() == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.05)


def test_starved_rays_spoil_nothing_around_them():
    simulation = cs.simulate(block("tissue", "Au", 100), 40, spectrum=cs.Spectrum.tube(90, {"Al": 2}))
    assert (simulation.scan.projections == simulation.scan.projections.max()).mean() > 0.01
    assert cs.score(cs.reconstruct(simulation.scan).volume, simulation)["body_hu"] < 80


def test_a_metal_that_lets_few_photons_through_does_not_read_low():
    simulation = cs.simulate(block("tissue", "Au", 10), 40, **HARD)
    assert abs(cs.score(cs.reconstruct(simulation.scan, materials=["Au"]).volume, simulation)["metal_pct"]) < 3


@pytest.mark.parametrize(("metal", "side_mm"), [("W", 12), ("Au", 24)])
def test_a_named_metal_that_no_photons_cross_is_even_and_right(metal, side_mm, caplog):
    simulation = cs.simulate(block("tissue", metal, side_mm), 40, **HARD)
    result, inside = cs.reconstruct(simulation.scan, materials=[metal]), simulation.metal_fraction > 0.999
    assert relative_error(result.volume[inside], simulation.truth[inside]) < 0.1
    assert abs(cs.score(result.volume, simulation)["metal_pct"]) < 4
    assert "doubt" not in result.info and "shown as solid" in caplog.text


@pytest.mark.parametrize("side_mm", [28, 50])
def test_thick_steel_keeps_its_pore_and_raises_no_doubt(side_mm):
    shapes = Shape("Fe", (0, 0, 0), (0.4, 0.36, 0.35), "cylinder"), Shape.ball("Fe", (0.05, 0.03, 0), 0.05, fill=0)
    simulation = cs.simulate(cs.Phantom(shapes, ("Fe",), side_mm), 40, **HARD)
    result = cs.reconstruct(simulation.scan, materials=["Fe"])
    assert result.volume[20, 21, 21] < 0.2 * simulation.truth.max() and "doubt" not in result.info


def test_a_light_named_metal_does_not_fill_a_denser_one():
    simulation = cs.simulate(block("tissue", "Au"), 40, **HARD)
    result = cs.reconstruct(simulation.scan, materials=["Ti"], preset="fast")
    assert "filled_mm3" not in result.info["estimates"] and "denser inside" in result.info["doubt"]


def helix():
    lift = np.outer(np.linspace(-27, 27, 330), [0, 0, 1] * 2 + [0] * 6)
    return cs.ConeBeam(circle(330, 1080, (28, 80)).vectors + lift, (28, 80))


def two_circles():
    flat = circle(56).vectors.reshape(-1, 3)
    return cs.ConeBeam(
        np.vstack([flat, flat @ Rotation.from_euler("x", 90, degrees=True).as_matrix()]).reshape(-1, 12), (80, 80)
    )


@pytest.mark.parametrize(
    ("geometry", "grid"),
    [
        (circle(70, 200), None),
        (circle(112, shape=(80, 50), detector_offset_mm=(0, 27)), None),
        (circle(np.sort(np.random.default_rng(0).uniform(0, 360, 112))), None),
        (circle(112, shape=(50, 52)), cs.Grid((20, 26, 26), 1.25)),
        (circle(112), cs.Grid((12, 16, 20), 1.25, (4, 9, 0))),
        (circle(150, shape=(1, 80)), cs.Grid((1, 64, 64), 0.78)),
        (helix(), None),
        (two_circles(), None),
    ],
    ids=["short", "offset", "uneven", "wider-and-taller", "region", "fan", "helix", "two-circles"],
)
def test_other_geometries(geometry, grid):
    simulation = cs.simulate("teeth", 40, geometry=geometry, grid=grid)
    figures = cs.score(cs.reconstruct(simulation.scan).volume, simulation)
    assert figures["body_hu"] < 120 and abs(figures["bias_hu"]) < 20


def test_a_monochromatic_fit_does_not_depend_on_the_unit_of_length():
    scan = cs.simulate("teeth", 24, spectrum=cs.Spectrum.line(60)).scan
    in_cm = replace(scan, geometry=cs.ConeBeam(scan.geometry.vectors / 10, (48, 48)), grid=cs.Grid((24,) * 3, 5 / 24))
    assert relative_error(cs.reconstruct(in_cm).volume / 10, cs.reconstruct(scan).volume) < 0.02


def test_unseen_views_are_predicted(lung):
    result, unseen = cs.reconstruct(lung.scan[::2]), lung.scan[1::2]
    raw = replace(lung.scan[::2], spectrum=None)
    by_fdk = VoxelProjector(unseen.geometry, raw.grid, cs.get_backend("cpu")).of(cs.fdk(raw))(slice(None))
    ours, theirs = (np.abs(each - unseen.projections).mean() for each in (result.project(unseen.geometry), by_fdk))
    assert ours < 0.4 * theirs


def test_other_energies_and_the_material_map(simulated):
    simulation = simulated("broccoli", 40)
    result, metal = cs.reconstruct(simulation.scan, materials=["water", "Al"]), simulation.metal_fraction > 0.999
    for energy in (30, 100):
        truth = cs.simulate("broccoli", 40, views=1, spectrum=cs.Spectrum.line(energy))
        found = result.attenuation(energy)[metal].mean() / result.volume[metal].mean()
        assert found == pytest.approx(truth.truth[metal].mean() / simulation.truth[metal].mean(), rel=0.08)
        assert psnr(result.attenuation(energy), truth) > psnr(result.volume, simulation) - 1
    result = cs.reconstruct(simulation.scan)
    stalk = simulation.truth == simulation.truth[6, 24, 20]
    assert np.median(result.hounsfield()[stalk]) == pytest.approx(-50, abs=15)
    assert np.median(result.material()[stalk]) < 0.01 and 0.2 < np.median(result.material()[metal]) < 0.45
