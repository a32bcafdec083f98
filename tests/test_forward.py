"""The one forward model: what each part does to a ray, and its adjoint on every back end."""

from dataclasses import replace

import numpy as np
import pytest
from scenes import circle, relative_error
from scipy import ndimage

import cbct_splat as cs
from cbct_splat.arrays import to_host
from cbct_splat.checks import random_table
from cbct_splat.operators.forward import Beam, ForwardModel, gaussian_taps
from cbct_splat.operators.subrays import Splatter
from cbct_splat.physics.materials import material
from cbct_splat.scanner.scatter import Scatter

LINES = cs.Spectrum([30, 50, 80], [1, 2, 1])
BEAM = Beam(LINES.energies_kev, np.column_stack([np.log(LINES.weights), [1.6, 1, 0.8], [2, 0, -0.5]]))
PLAIN = cs.Calibration(LINES)
SCATTER = Scatter(
    glare=0.04, glare_width_mm=9, strength=0.1, width_mm=12, even=0.01, air=0.02, halo=0.03, halo_width_mm=3
)
FLAWED = cs.Calibration(LINES, scatter=SCATTER, heel_down_mm=0.3, heel_across_mm=-0.2, bowtie_mm=6, blur_mm=1.5)


def expected(backend, calibration, paths, subrays=1):
    geometry = circle(len(paths), shape=tuple(max(n // subrays, 1) for n in paths.shape[2:]))
    return ForwardModel(geometry, calibration, BEAM, backend, subrays)(backend.asarray(paths))


@pytest.mark.parametrize("variance", [0.02, 0.3, 4.0])
def test_the_blur_has_its_variance_however_narrow(variance):
    taps = gaussian_taps(variance)
    assert (taps.sum(), taps @ (np.arange(len(taps)) - len(taps) // 2) ** 2) == pytest.approx((1, variance))


def test_it_is_intensities_that_are_blurred(reference):
    paths = np.zeros((1, 2, 9, 30))
    paths[:, 0, :, 15:] = 30
    sharp, blurred = (expected(reference, replace(PLAIN, blur_mm=mm), paths).pixels[0] for mm in (0, 2 * 1.8))
    wanted = ndimage.gaussian_filter1d(np.exp(-sharp), 2, mode="nearest")
    np.testing.assert_allclose(np.exp(-blurred), wanted, atol=1e-4)


def test_a_wedge_leaves_air_alone_and_hardens_the_beam_behind_it(reference):
    paths = np.zeros((2, 2, 1, 21))
    paths[1, 0] = 2
    pixels = expected(reference, replace(PLAIN, bowtie_mm=10), paths).pixels[:, 0]
    weights = LINES.weights * np.exp(-10 * (20 / 21) ** 2 * material("Al").per_mm(LINES.energies_kev))
    assert pixels[0] == pytest.approx(0, abs=1e-9)
    assert pixels[1, 0] == pytest.approx(-np.log(np.average(np.exp(-2 * BEAM.table[:, 1]), weights=weights)))
    assert pixels[1, 0] < pixels[1, 10] - 0.1


@pytest.mark.parametrize(("shape", "subrays"), [((12, 14), 1), ((12, 14), 2), ((1, 14), 2)])
def test_the_adjoint_is_the_gradient(reference, rng, shape, subrays):
    paths = rng.uniform(0.2, 2, (2, 2, *shape)) * [[[1]], [[0.2]]]
    here, step = expected(reference, FLAWED, paths, subrays), 1e-6 * rng.normal(size=paths.shape)
    cotangent = rng.normal(size=here.pixels.shape)
    ahead, behind = (expected(reference, FLAWED, paths + side * step, subrays).pixels for side in (1, -1))
    assert (here.adjoint(cotangent) * step).sum() == pytest.approx(((ahead - behind) * cotangent).sum() / 2, rel=1e-5)


def rendered(backend, table, dense, cotangent):
    model = ForwardModel(circle(2, shape=(20, 24)), FLAWED, BEAM, backend, 2)
    table, dense, splatter = backend.asarray(table), backend.xp.asarray(dense), Splatter(model)
    found = model(splatter(table, dense, slice(None)))
    gradient = splatter.adjoint(table, dense, slice(None), found.adjoint(backend.asarray(cotangent)))
    return to_host(found.pixels), to_host(found.slopes()), to_host(gradient)


def test_from_gaussians_to_pixels_and_back_every_back_end_agrees(fast_backend, reference, rng):
    table, dense, cotangent = random_table(rng, 30, 2, 5.0), np.arange(30) % 3 == 0, rng.normal(size=(2, 20, 24))
    table[10] = 0.2 * table[9]
    wanted = rendered(reference, table, dense, cotangent)
    assert max(map(relative_error, rendered(fast_backend, table, dense, cotangent), wanted)) < 1e-3
    step = 1e-6 * table * rng.normal(size=table.shape)
    change = (rendered(reference, table + step, dense, cotangent)[0] - wanted[0]) * cotangent
    assert change.sum() == pytest.approx((wanted[2] * step).sum(), rel=1e-3)
