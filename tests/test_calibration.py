"""The beam and the scatter are found where they differ from what was stated, and left alone where they do not."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scenes import circle, psnr, relative_error
from scipy import ndimage

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.physics.materials import material
from cbct_splat.recon.calibration.consistency import consistency_conditions
from cbct_splat.scanner.scatter import Scatter

STATED = cs.Spectrum.tube(90, {"Al": 0.5})
BELIEVING = cs.Settings(calibrate=False)


def with_scatter(scan, strength):
    light = np.exp(-scan.projections)
    blurred = ndimage.gaussian_filter(light * scan.projections, (0, 12, 12), mode="constant")
    return replace(scan, projections=-np.log(light + strength * blurred))


@pytest.fixture(scope="module")
def filtered():
    simulation = cs.simulate("lung", 40, spectrum=cs.Spectrum.tube(90, {"Al": 0.5, "Cu": 0.1}))
    scan = replace(simulation.scan, spectrum=STATED)
    return simulation, scan, cs.reconstruct(scan)


def test_true_line_integrals_meet_the_pair_conditions_and_hardened_ones_do_not(rng):
    helix = cs.ConeBeam(circle(9).vectors + np.outer(np.arange(9) - 4, [0, 0, 1] * 2 + [0] * 6), (80, 80))
    balls = cs.Gaussians(
        np.array([[9.0, 0, 2], [-8, 4, 0]]), np.array([np.eye(3) * 3] * 2), np.full(2, 60.0), np.zeros(2)
    )
    images = cs.get_backend("reference").project(balls.table(1.0), helix.cameras(), (80, 80))[:, 0]
    pairs = consistency_conditions(helix, images > 1e-3, rng.normal(0, 2, (200, 3)), rng)
    size = (abs(pairs) @ images.ravel()).mean() / 2
    assert pairs.shape[0] > 100 and np.abs(pairs @ images.ravel()).mean() < 0.004 * size
    assert np.abs(pairs @ np.log1p(images).ravel()).mean() > 0.02 * size
    assert consistency_conditions(helix, np.ones(images.shape, bool), rng.normal(0, 2, (200, 3)), rng).shape[0] == 0


@pytest.mark.parametrize("scatter", [Scatter(0.05, 20), Scatter(0, 1, 0.05, 20), Scatter(0.15, 8, 0.3, 30, 0.02, 0.01)])
def test_removing_scatter_undoes_adding_it(lung, any_backend, scatter):
    clean, geometry = np.minimum(lung.scan.projections[:3], 3), lung.scan.geometry[:3]
    calibration, xp = cs.Calibration(STATED, scatter=scatter, bowtie_mm=3), any_backend.xp
    light = xp.exp(-any_backend.asarray(clean))
    recorded = -xp.log(calibration.haze(geometry, light)(light))
    assert float(abs(recorded - any_backend.asarray(clean)).max()) > 0.1
    assert float(abs(calibration.without_scatter(recorded, geometry) - any_backend.asarray(clean)).max()) < 0.01


def test_a_scan_that_needs_nothing_is_left_alone(lung, lung_result):
    assert lung_result.info["calibration"] == {} and "doubt" not in lung_result.info
    assert relative_error(lung_result.volume, cs.reconstruct(lung.scan, settings=BELIEVING).volume) < 1e-6


def test_a_filter_that_was_not_stated_is_found(filtered):
    simulation, scan, result = filtered
    assert result.energy_kev == STATED.mean_kev and "doubt" not in result.info
    assert result.calibration.spectrum.mean_kev == pytest.approx(simulation.energy_kev, abs=2.5)
    assert (
        psnr(result.attenuation(simulation.energy_kev), simulation)
        > psnr(cs.reconstruct(simulation.scan).volume, simulation) - 1
    )
    believing = cs.reconstruct(scan, settings=BELIEVING).attenuation(simulation.energy_kev)
    assert abs(cs.score(believing, simulation)["bias_hu"]) > 50


def test_scatter_is_found_and_predicted(lung, lung_result):
    scan = with_scatter(lung.scan, 0.15)
    result = cs.reconstruct(scan)
    assert result.calibration.scatter.strength == pytest.approx(0.15, rel=0.3)
    assert psnr(result.volume, lung) > psnr(lung_result.volume, lung) - 0.5
    assert psnr(cs.reconstruct(scan, settings=BELIEVING).volume, lung) < psnr(lung_result.volume, lung) - 2
    left, effect = (
        np.mean(each - scan.projections[:4]) for each in (result.project(scan.geometry[:4]), lung.scan.projections[:4])
    )
    assert abs(left) < 0.15 * effect


def test_a_plastic_is_not_taken_for_a_harder_beam():
    shapes = (
        Shape("C2H4:0.94", (0, 0, 0), (0.44, 0.25, 0.38), "cylinder"),
        Shape.rod("Cu", (-0.2, 0, -0.2), (0.1, 0, 0.2), 0.04),
    )
    simulation = cs.simulate(cs.Phantom(shapes, ("Cu",), 40), 40)
    result = cs.reconstruct(simulation.scan)
    assert result.info["calibration"] == {}
    assert relative_error(cs.reconstruct(simulation.scan, calibration=result.calibration).volume, result.volume) < 0.01
    assert (
        psnr(result.volume, simulation)
        > psnr(cs.reconstruct(simulation.scan, settings=BELIEVING).volume, simulation) + 2
    )


def test_a_round_solid_of_a_named_material_calibrates_from_the_voltage_alone():
    disc, grid = (
        cs.Phantom((Shape("pmma", (0, 0, 0), (0.4, 0.4, 0.4), "cylinder"),), (), 60),
        cs.Grid((1, 150, 150), 0.4),
    )
    fan = circle(120, shape=(1, 160), pixel_mm=1.0)
    scan = cs.simulate(disc, geometry=fan, grid=grid, spectrum=cs.Spectrum.tube(45, {"Al": 1.5})).scan
    scan = replace(scan, projections=-np.log(0.97 * np.exp(-scan.projections) + 0.03), spectrum=cs.Spectrum.tube(45))
    result = cs.reconstruct(scan, materials=["pmma"])
    radius = np.hypot(*grid.axes_mm()[:2])
    rings = [result.volume[(radius >= r) & (radius < r + 4)].mean() for r in (2, 10, 18)]
    assert rings == pytest.approx([material("pmma").per_mm(result.energy_kev)] * 3, rel=0.03)
    assert np.ptp(rings) < 0.015 * rings[0]


def test_a_drifting_tube_is_not_taken_for_a_harder_beam():
    disc = cs.Phantom((Shape("water", (0.02, 0, 0), (0.4, 0.4, 0.4), "cylinder"),), (), 60)
    fan, grid = circle(120, shape=(1, 160), pixel_mm=1.0), cs.Grid((1, 150, 150), 0.4)
    scan = cs.simulate(disc, geometry=fan, grid=grid, spectrum=cs.Spectrum.tube(45, {"Al": 0.5})).scan
    drift = np.linspace(0.98, 1.02, 120)[:, None, None]
    assert not cs.reconstruct(replace(scan, projections=scan.projections * drift)).calibration.changes_spectrum


def test_a_wrong_voltage_is_warned_of(lung, caplog):
    result = cs.reconstruct(
        replace(lung.scan, spectrum=cs.Spectrum.tube(180, {"Al": 0.5})), materials=["Fe"], preset="fast"
    )
    assert "voltage of 180 kV" in result.info["doubt"] and result.info["doubt"] in caplog.text


def test_tissue_that_reads_too_light_hints_at_a_voltage_stated_too_low():
    scan = cs.simulate("teeth", 40, spectrum=cs.Spectrum.tube(120, {"Al": 2})).scan
    result = cs.reconstruct(replace(scan, spectrum=cs.Spectrum.tube(35, {"Al": 2})), preset="fast")
    assert "voltage of 35 kV" in result.info["doubt"]


def test_blind_gives_the_picture_but_no_hounsfield_units(tmp_path, lung, lung_result):
    cs.reconstruct(replace(lung.scan, spectrum=None), blind=True).save(tmp_path)
    result, tissue = cs.load(tmp_path), (lung.truth > 0) & (lung.truth < 0.03)
    scaled = result.volume * lung.truth[tissue].mean() / result.volume[tissue].mean()
    assert psnr(scaled, lung) > psnr(lung_result.volume, lung) - 2
    assert result.energy_kev is None and "relative" in result.info["calibration"]["values"]
    with pytest.raises(cs.InputError, match="no energy"):
        result.hounsfield()


def test_a_saved_calibration_serves_the_next_scan(tmp_path, filtered, command):
    simulation, scan, result = filtered
    result.save(tmp_path / "first")
    cs.write_scan(tmp_path / "next.npz", replace(scan, spectrum=None))
    arguments = "reconstruct", tmp_path / "next.npz", "-o", tmp_path / "next", "--calibration", tmp_path / "first"
    assert "for a beam up to 90 keV" in command(*arguments, "--kvp", 120, fails=True)
    assert "added_aluminium_mm" in command(*arguments, "--no-report")
    again = cs.load(tmp_path / "next")
    assert again.info["calibration"] == pytest.approx(result.info["calibration"])
    assert psnr(again.attenuation(simulation.energy_kev), simulation) == pytest.approx(
        psnr(result.attenuation(simulation.energy_kev), simulation), abs=0.2
    )


@pytest.mark.parametrize(
    "change",
    [{"format_version": 3}, {"blur_mm": -1}, {"tilt": "a"}, {"stretch": float("nan")}, {"scatter": {"glare": 9}}],
)
def test_a_damaged_calibration_is_refused(tmp_path, filtered, change):
    filtered[2].save(tmp_path)
    path = tmp_path / "calibration.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(cs.InputError, match="cannot read the calibration"):
        cs.read_calibration(tmp_path)
