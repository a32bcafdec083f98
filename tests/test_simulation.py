import ast
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import xraylib
from scenes import circle, psnr

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.physics.materials import material
from cbct_splat.scanner.noise import roughness

NESTED = cs.Phantom((Shape.ball("water", (0, 0, 0), 0.4), Shape.rod("Fe", (-0.1, 0, 0), (0.1, 0, 0), 0.1)), ("Fe",))
EMPTY, IDEAL, TWO_LINES = cs.Phantom(()), cs.Flaws().scaled(0), cs.Spectrum([30, 80], [1, 3])
WIRE = cs.Phantom((Shape.rod("W", (0, 0, -0.4), (0, 0, 0.4), 0.02),))  # opaque, and 2 mm thick


def light(phantom, geometry, photons=None, spectrum=TWO_LINES, seed=0, **flaws):
    """I / I0 on a scanner with these flaws alone."""
    given = {"geometry": geometry, "spectrum": spectrum, "photons": photons, "seed": seed}
    return np.exp(-cs.simulate(phantom, 4, flaws=replace(IDEAL, **flaws), **given).scan.projections.astype(float))


def passing(name, length_mm):
    return np.exp(-length_mm * material(name).per_mm(TWO_LINES.energies_kev))


def test_the_central_ray_follows_beer_and_lambert():
    spectrum, geometry = cs.Spectrum([30, 80], [1, 3]), circle([0], shape=(1, 1), pixel_mm=0.01)
    found = cs.simulate(NESTED, 8, geometry=geometry, spectrum=spectrum, photons=None).scan.projections.item()
    exponent = 30 * material("water").per_mm([30, 80]) + 10 * material("Fe").per_mm([30, 80])
    assert found == pytest.approx(-np.log(np.exp(-exponent) @ [0.25, 0.75]), rel=1e-5)


def test_the_truth_holds_the_shapes_volumes():
    simulation = cs.simulate(NESTED, 32, views=1)
    rod, ball, voxel = np.pi * 5**2 * 10, 4 / 3 * np.pi * 20**3, (50 / 32) ** 3
    iron, water = (material(name).per_mm(simulation.energy_kev) for name in ("Fe", "water"))
    assert simulation.metal_fraction.sum() * voxel == pytest.approx(rod, rel=0.02)
    assert simulation.truth.sum() * voxel == pytest.approx(rod * iron + (ball - rod) * water, rel=0.02)


@pytest.mark.parametrize("photons", [1e3, 1e4])
def test_the_noise_is_poisson_and_is_estimated_from_the_scan(photons):
    assert roughness(cs.simulate(NESTED, 32, views=8, photons=photons).scan) == pytest.approx(photons**-0.5, rel=0.15)


def test_scores_leave_the_metal_out(lung):
    water = float(material("water").per_mm(lung.energy_kev))
    volume = lung.truth + np.float32(0.01 * water)
    figures = cs.score(volume, lung)
    assert [figures[name] for name in ("body_hu", "bias_hu", "near_hu")] == pytest.approx([10] * 3, rel=1e-3)
    assert psnr(volume + 5 * (lung.metal_fraction > 0), lung) == figures["psnr"]
    assert psnr(lung.truth + np.float32(0.1 * water), lung) == pytest.approx(figures["psnr"] - 20, abs=0.01)
    assert cs.score(lung.truth, lung)["ssim"] == pytest.approx(1) and figures["ssim"] < 0.999


def test_flaws_scaled_to_nothing_leave_the_ideal_scanner():
    geometry = circle(3, shape=(60, 64), pixel_mm=1.8)
    ideal = cs.simulate(NESTED, 4, geometry=geometry, spectrum=TWO_LINES, photons=None).scan.projections
    assert np.abs(light(NESTED, geometry) - np.exp(-ideal)).mean() < 1e-3
    assert light(EMPTY, geometry, 1e4).std() == pytest.approx(0.01, rel=0.03)


def test_doubled_flaws_have_half_the_scintillator():
    usual = cs.Flaws(bowtie_mm=5)
    doubled = {name: 2 * size for name, size in asdict(usual).items()}
    assert asdict(usual.scaled(2)) == doubled | {"scintillator_mm": 0.2}


@pytest.mark.parametrize(
    ("named", "make"),
    [
        ("glare", lambda: cs.Flaws(glare=3)),
        ("lag", lambda: cs.Flaws(lag=np.nan)),
        ("scintillator_mm", lambda: cs.Flaws(scintillator_mm=0)),
        ("factor", lambda: cs.Flaws().scaled(-1)),
        ("must be a Flaws", lambda: cs.simulate(flaws=True)),
    ],
)
def test_impossible_flaws_are_refused(named, make):
    with pytest.raises(cs.InputError, match=named):
        make()


def test_the_scintillator_lets_hard_photons_through():
    signal = TWO_LINES.weights * (1 - passing("CsI", 0.3))
    found = light(NESTED, circle([0], shape=(1, 1), pixel_mm=0.01), scintillator_mm=0.3).item()
    assert found == pytest.approx(signal @ (passing("water", 30) * passing("Fe", 10)) / signal.sum(), rel=1e-4)


@pytest.mark.parametrize(
    ("flaw", "shape", "shares"), [("heel_mm", (201, 1), [0, 1 / 3, 1]), ("bowtie_mm", (1, 201), [1, 0, 1])]
)
def test_heel_and_bow_tie_harden_the_beam_and_the_flat_field_hides_them_in_air(flaw, shape, shares):
    ball, geometry = cs.Phantom(NESTED.shapes[:1]), circle([0], shape=shape, pixel_mm=1e-3)
    signals = np.array([TWO_LINES.weights * passing("Al", 4 * share) for share in shares])
    wanted = signals @ passing("water", 40) / signals.sum(axis=1)
    assert light(ball, geometry, **{flaw: 4}).ravel()[::100] == pytest.approx(wanted, rel=1e-3)
    assert light(EMPTY, geometry, **{flaw: 4}) == pytest.approx(1)


def test_a_bow_tie_takes_photons_from_the_sides():
    noise = light(EMPTY, circle(100, shape=(40, 41)), 1e4, bowtie_mm=20).std(axis=(0, 1))
    assert (noise[20] / noise[0]) ** 2 == pytest.approx(TWO_LINES.weights @ passing("Al", 20), rel=0.08)


@pytest.mark.parametrize("flaw", ["focal_spot_px", "light_spread_px"])
def test_blur_keeps_a_shadows_intensity_and_adds_its_variance(flaw):
    geometry, columns = circle([0], shape=(1, 41), pixel_mm=1), np.arange(-20, 21)
    sharp, blurred = (1 - light(WIRE, geometry, **{flaw: width}).ravel() for width in (0, 1.5))
    assert [sharp.sum(), blurred.sum()] == pytest.approx([5, 5], rel=1e-3)
    assert blurred @ columns**2 / 5 == pytest.approx(5**2 / 12 + 1.5**2 + 1 / 12, rel=0.005)  # shadow, blur and pixel


def test_light_spread_blurs_the_noise_and_the_focal_spot_does_not():
    geometry = circle(8, shape=(48, 48))
    spot, spread = (light(EMPTY, geometry, 1e4, **{flaw: 0.6}) - 1 for flaw in ("focal_spot_px", "light_spread_px"))
    neighbours = [np.mean(noise[..., 1:] * noise[..., :-1]) / noise.var() for noise in (spot, spread)]
    assert spot.std() == pytest.approx(0.01, rel=0.03) and abs(neighbours[0]) < 0.03
    assert 0.4 < neighbours[1] < 0.6  # a Gaussian of this width gives 0.56
    assert spread.sum(axis=(1, 2)) == pytest.approx(spot.sum(axis=(1, 2)), abs=0.3)  # the same photons, moved


def test_glare_takes_its_share_of_a_shadow_and_falls_as_the_cube_of_the_distance():
    ball, geometry = cs.Phantom((Shape.ball("W", (0, 0, 0), 0.012),)), circle([0], shape=(101, 101), pixel_mm=1)
    sharp, veiled = (1 - light(ball, geometry, glare=share)[0, 50, 50:] for share in (0, 0.1))
    assert 1 - veiled[0] / sharp[0] == pytest.approx(0.1, rel=0.1)
    assert veiled[20] / veiled[40] == pytest.approx(8, rel=0.07)


def compton(centre_mm, radius_mm, targets_mm, energy_kev):
    """From a ball of water too small to attenuate, by xraylib's cross-section, over the open beam at angle 0."""
    inward, outward, direct = np.subtract(centre_mm, [200, 0, 0]), targets_mm - centre_mm, targets_mm - [200, 0, 0]
    near, far, whole = (np.linalg.norm(each, axis=-1) for each in (inward, outward, direct))
    angles = np.arccos(np.minimum(outward @ inward / (near * far), 1))
    barns = [xraylib.DCS_KN(energy_kev, each) * xraylib.ComptonEnergy(energy_kev, each) / energy_kev for each in angles]
    electrons = 3.343e20 * 4 / 3 * np.pi * radius_mm**3
    return electrons * 1e-22 * np.array(barns) / near**2 * (outward[:, 0] / far**3) / (direct[:, 0] / whole**3)


def test_scatter_follows_klein_and_nishina_as_the_object_turns():
    ball, line = cs.Phantom((Shape.ball("water", (0.2, 0, 0), 0.02),), side_mm=500), cs.Spectrum.line(100)
    thin = replace(ball, shapes=(replace(ball.shapes[0], fill=0.1),))
    geometry, columns = circle(72, shape=(13, 81), pixel_mm=10), np.arange(0, 81, 8)
    found = (light(thin, geometry, spectrum=line, scatter=10) - light(thin, geometry, spectrum=line))[:, 6, columns]
    targets = np.column_stack([np.full(11, -300), 10 * (columns - 40), np.zeros(11)])
    for view in (0, 19, 37):
        centre = 100 * np.array([np.cos(np.radians(5 * view)), -np.sin(np.radians(5 * view)), 0])
        assert found[view] == pytest.approx(compton(centre, 10, targets, 100), rel=0.06)


def test_scatter_is_attenuated_on_its_way_in_and_out_and_comes_only_from_the_beam():
    def scatter(*shapes):
        given = cs.Phantom(shapes), circle([0], shape=(3, 3), pixel_mm=2), None, cs.Spectrum.line(60)
        return (light(*given, scatter=20) - light(*given))[0, 1, 1]

    plate = Shape.rod("water", (-0.2, 0, 0), (0.2, 0, 0), 0.2)
    left = np.exp(-20 * material("water").per_mm(60))
    assert scatter(replace(plate, fill=2)) / scatter(plate) == pytest.approx(2 * left, rel=0.02)
    assert scatter(replace(plate, radii=(0.4, 0.4, 0.2))) == pytest.approx(scatter(plate), rel=0.02)


def test_read_noise_adds_to_the_photons_own():
    assert 400 * light(EMPTY, circle(8, shape=(48, 48)), 400, read_noise=15).std() == pytest.approx(25, rel=0.03)


def test_the_flat_fields_noise_is_the_same_in_every_view():
    views = light(EMPTY, circle(2, shape=(100, 100)), 1e4, flat_noise=0.5).reshape(2, -1)
    assert np.cov(views) * 1e4 == pytest.approx(np.array([[1.25, 0.25], [0.25, 1.25]]), abs=0.05)


def test_lag_gives_its_share_of_a_frame_to_the_later_ones():
    wire = cs.Phantom((Shape.rod("W", (0, 0.3, -0.4), (0, 0.3, 0.4), 0.1),))  # hides the middle at 90 degrees
    geometry = circle([0, 0, 90] + [0] * 20, shape=(1, 1), pixel_mm=1)
    shadow = 1 - light(wire, geometry, lag=0.1).ravel()
    assert shadow[:3] == pytest.approx([0, 0, 0.9], abs=1e-6) and shadow[3:].sum() == pytest.approx(0.1, rel=1e-3)
    assert (np.diff(shadow[3:10]) < 0).all()


def test_a_flawed_scan_tells_only_the_tube_and_keeps_the_truth():
    flawed, again, twin = (cs.simulate(NESTED, 16, spectrum=TWO_LINES, flaws=f) for f in [cs.Flaws()] * 2 + [IDEAL])
    assert flawed.scan.spectrum is TWO_LINES and not flawed.scan.notes and flawed.scan.detector == twin.scan.detector
    assert (flawed.truth == twin.truth).all() and (flawed.scan.projections == again.scan.projections).all()
    assert len(flawed.scan.geometry) == 24 and flawed.scan.geometry.pixel_at([0, 0, 0]) == pytest.approx(50 / 16)


def test_the_command_writes_a_lifelike_scan(tmp_path, command):
    command("simulate", "teeth", "--size", 8, "--lifelike", "-o", tmp_path / "teeth.npz")
    wanted = cs.simulate("teeth", 8, flaws=cs.Flaws()).scan.projections
    assert cs.read_scan(tmp_path / "teeth.npz").projections == pytest.approx(wanted)


def test_the_simulator_imports_nothing_of_the_methods_forward_model():
    imported = {
        f"{node.module}.{name.name}".removeprefix("cbct_splat.")
        for path in (Path(cs.__file__).parent / "simulation").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        for name in node.names
    }
    near = {name for name in imported if name.startswith(("backends", "operators", "recon", "scanner", "model"))}
    assert near == {"backends.cpu.lanes", "scanner.scan.Scan", "scanner.scan.batches"}  # arithmetic, and the container
