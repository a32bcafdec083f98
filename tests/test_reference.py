"""The reference against closed forms and finite differences. The other back ends are held to the reference."""

import numpy as np
import pytest
from scenes import circle, relative_error

import cbct_splat as cs
from cbct_splat.backends.protocol import AdamRule, LossRule
from cbct_splat.backends.reference import ReferenceBackend
from cbct_splat.checks import random_table
from cbct_splat.operators.forward import Beam, ForwardModel
from cbct_splat.operators.gaussians import Gaussians
from cbct_splat.recon.gaussians.fit import WIDEST_OF_DISTANCE
from cbct_splat.recon.gaussians.objective import Objective
from cbct_splat.recon.gaussians.rays import Rays

GRID = cs.Grid((14, 15, 16), 1.3, (0.5, 0, -0.4))
GEOMETRY = circle(3, 250, (24, 28), (2.6, 2.3), axis_offset_mm=1.0, detector_roll_deg=5)


def exact_integrals(table, geometry):
    gaussians = Gaussians.from_table(table, np.zeros(table.shape[1]))
    rays = geometry.rays(*np.indices(geometry.detector_shape))
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    total = 0
    for centre, covariance, peak in zip(
        gaussians.centres_mm, gaussians.covariances_mm2, gaussians.densities_per_mm, strict=True
    ):
        precision, offset = np.linalg.inv(covariance), geometry.sources - centre
        a = np.einsum("vrci,ij,vrcj->vrc", rays, precision, rays)
        b = np.einsum("vrci,ij,vj->vrc", rays, precision, offset)
        c = np.einsum("vi,ij,vj->v", offset, precision, offset)[:, None, None]
        total += peak * np.sqrt(2 * np.pi / a) * np.exp(-(c - b * b / a) / 2)
    return total


def assert_gradient(function, point, gradient, rng, tolerance=1e-6):
    """Row by row, so that a small term cannot hide behind a large one."""
    for row in range(len(point)):
        direction = np.zeros_like(point)
        direction[row] = rng.normal(size=point[row].shape)
        slope = (function(point + 1e-7 * direction) - function(point - 1e-7 * direction)) / 2e-7
        assert (gradient * direction).sum() == pytest.approx(
            slope, rel=tolerance, abs=tolerance * np.linalg.norm(gradient[row])
        )


@pytest.mark.parametrize(("distance", "cut", "limit"), [(2e5, 60, 1e-4), (200, 60, 3e-3), (200, 12, 0.025)])
def test_projection_matches_exact_ray_integrals(rng, distance, cut, limit):
    geometry = cs.ConeBeam.circular([10, 130], distance, 2.5 * distance, (40, 44), (1.3, 1.2), detector_roll_deg=7)
    table = random_table(rng, 12, 1, 8.0)
    found = ReferenceBackend(cut).project(table, geometry.cameras(), geometry.detector_shape, blur=0)[:, 0]
    assert relative_error(found, exact_integrals(table, geometry)) < limit


def test_the_widest_gaussian_that_the_fit_allows_stays_within_two_percent():
    width, geometry = WIDEST_OF_DISTANCE * 200, circle(8)
    table = np.array([[15, -10, 18, width, 0, width, 0, 0, width, 1.0]]).T
    found = ReferenceBackend(60).project(table, geometry.cameras(), geometry.detector_shape, blur=0)[:, 0]
    assert 1e-4 < relative_error(found, exact_integrals(table, geometry)) < 0.02


def test_projection_gradient(reference, rng):
    table, cotangent = random_table(rng, 10, 3, 10.0), rng.normal(size=(3, 3, 24, 28))
    gradient = reference.project_adjoint(table, GEOMETRY.cameras(), cotangent)
    assert_gradient(
        lambda t: (reference.project(t, GEOMETRY.cameras(), (24, 28)) * cotangent).sum(), table, gradient, rng
    )


def test_voxelisation_gradient(reference, rng):
    table, cotangent = random_table(rng, 10, 2, 9.0), rng.normal(size=(2, *GRID.shape))
    gradient = reference.voxelise_adjoint(table, GRID, cotangent, 0.1)
    assert_gradient(lambda t: (reference.voxelise(t, GRID, 0.1) * cotangent).sum(), table, gradient, rng)


def test_spectral_sum_and_its_slopes(reference, rng):
    beam = np.column_stack([np.log([0.2, 0.5, 0.3]), rng.uniform(0.5, 2, (3, 2))])
    paths = rng.uniform(0, 3, (2, 2, 4, 5))
    predicted, slopes = reference.attenuate(paths, beam)
    plain = sum(np.exp(line[0] - line[1] * paths[:, 0] - line[2] * paths[:, 1]) for line in beam)
    np.testing.assert_allclose(predicted, -np.log(plain))
    assert_gradient(lambda p: reference.attenuate(p, beam)[0].sum(), paths, slopes, rng)


@pytest.mark.parametrize("factors", [(1, 2), (2, 1)])
def test_detection_and_its_gradient(reference, rng, factors):
    depths, cotangent = rng.uniform(0, 3, (2, *np.multiply((3, 7), factors))), rng.normal(size=(2, 3, 7))
    taps = rng.uniform(size=factors[0] + 8), rng.uniform(size=factors[1] + 2)
    wide = np.pad(np.exp(-depths), [(0, 0), (4, 4), (1, 1)], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(wide, tuple(map(len, taps)), (1, 2))
    plain = np.einsum("vijab,a,b->vij", windows[:, :: factors[0], :: factors[1]], *taps)
    np.testing.assert_allclose(reference.detect(depths, *taps, factors), plain)
    gradient = reference.detect_adjoint(depths, *taps, factors, cotangent)
    assert_gradient(lambda d: (reference.detect(d, *taps, factors) * cotangent).sum(), depths, gradient, rng)


@pytest.mark.parametrize("name", ["misfit", "dissimilarity", "variation"])
def test_loss_gradients(reference, rng, name):
    predicted, measured, weights = rng.uniform(0, 2, (3, 3, 13, 14))
    rest = {"misfit": (measured, weights, LossRule(0.4, 2, 1.6)), "dissimilarity": (measured, 2.0), "variation": ()}[
        name
    ]
    loss = getattr(reference, name)
    assert_gradient(lambda p: np.sum(loss(p, *rest)[0]), predicted, loss(predicted, *rest)[1], rng)


@pytest.mark.parametrize("settings", [cs.Settings(), cs.Settings.paper()], ids=["default", "paper"])
def test_gradient_of_the_whole_objective(reference, rng, settings):
    table = random_table(rng, 10, 2, 9.0)
    scan = cs.Scan(rng.uniform(0, 0.5, (3, 24, 28)), GEOMETRY)
    beam = np.array([[np.log(0.4), 1.5, 0.7], [np.log(0.6), 0.8, -0.2]])
    rays, lines = Rays.of(scan, 0.05, np.inf, settings.ray_weights, False, reference), cs.Spectrum([40, 70], [2, 3])
    model = ForwardModel(rays.geometry, cs.Calibration(lines, blur_mm=1), Beam(lines.energies_kev, beam), reference, 2)
    objective = Objective(rays, model, GRID, settings, reference)

    def evaluate(at):
        return objective(at, np.arange(10) < 4, slice(0, 2), 1)

    assert_gradient(lambda t: evaluate(t)[0].sum(), table, evaluate(table)[1], rng, tolerance=1e-4)


def test_a_starved_ray_only_pushes_one_way(reference):
    measured, rule = np.full((1, 1, 2), 12.0), LossRule(1, 0, 10)
    _, gradient = reference.misfit(np.array([[[5.0, 20.0]]]), measured, np.ones((1, 1, 2)), rule)
    assert gradient[0, 0].tolist() == [-1, 0]


def test_adam_recovers_a_gaussian_from_its_projections(reference):
    wanted = np.array([[1.0, -2, 0.5, 2.0, 0.6, 1.2, -0.5, 0.3, 1.6, 9]]).T
    table, state = np.array([[0.0, 0, 0, 1.5, 0, 1.5, 0, 0, 1.5, 5]]).T, np.zeros((20, 1))
    cameras = GEOMETRY.cameras()
    target = reference.project(wanted, cameras, (24, 28))
    for step in range(250):
        gradient = reference.project_adjoint(table, cameras, reference.project(table, cameras, (24, 28)) - target)
        rate = 0.1 * 0.985**step
        reference.adam_step(table, gradient, state, AdamRule(rate, rate, rate, 0.8, 0.9, 1e-15, 0.01, 10))
    np.testing.assert_allclose(table, wanted, atol=0.03)
