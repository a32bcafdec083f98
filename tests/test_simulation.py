import numpy as np
import pytest
from scenes import circle, psnr

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.physics.materials import material
from cbct_splat.scanner.noise import estimate_noise

NESTED = cs.Phantom((Shape.ball("water", (0, 0, 0), 0.4), Shape.rod("Fe", (-0.1, 0, 0), (0.1, 0, 0), 0.1)), ("Fe",))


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
    assert estimate_noise(cs.simulate(NESTED, 32, views=8, photons=photons).scan) == pytest.approx(
        photons**-0.5, rel=0.15
    )


def test_scores_leave_the_metal_out(lung):
    water = float(material("water").per_mm(lung.energy_kev))
    volume = lung.truth + np.float32(0.01 * water)
    figures = cs.score(volume, lung)
    assert [figures[name] for name in ("body_hu", "bias_hu", "near_hu")] == pytest.approx([10] * 3, rel=1e-3)
    assert psnr(volume + 5 * (lung.metal_fraction > 0), lung) == figures["psnr"]
    assert psnr(lung.truth + np.float32(0.1 * water), lung) == pytest.approx(figures["psnr"] - 20, abs=0.01)
    assert cs.score(lung.truth, lung)["ssim"] == pytest.approx(1) and figures["ssim"] < 0.999
