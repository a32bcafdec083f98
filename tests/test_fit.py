"""The parts of the fit, one by one."""

import numpy as np
import pytest

import cbct_splat as cs
from cbct_splat.checks import random_table
from cbct_splat.operators.gaussians import Gaussians
from cbct_splat.physics.curve import MaterialCurve
from cbct_splat.physics.levels import typical_attenuation
from cbct_splat.physics.material_prior import MaterialPrior
from cbct_splat.recon.gaussians.adam import Adam, Schedule
from cbct_splat.recon.gaussians.densify import densify
from cbct_splat.recon.gaussians.material import FreeMaterial
from cbct_splat.scanner.noise import Noise, estimate_ceiling


def moments(table):
    g = Gaussians.from_table(table, np.zeros(table.shape[1]))
    second = g.covariances_mm2 + g.centres_mm[:, :, None] * g.centres_mm[:, None]
    return np.r_[table[9:].sum(axis=1), g.masses_mm2 @ g.centres_mm, np.tensordot(g.masses_mm2, second, 1).ravel()]


def test_splitting_keeps_mass_mean_and_covariance(rng):
    table = random_table(rng, 20, 2, 5.0)
    split, origins = densify(table, np.arange(20.0), prune=0, split=6)
    np.testing.assert_allclose(moments(split), moments(table))
    assert np.bincount(origins).tolist() == [1] * 14 + [2] * 6


def test_pruning_drops_the_lightest(rng):
    table = random_table(rng, 20, 1, 5.0)
    pruned, origins = densify(table, np.ones(20), prune=5, split=0)
    assert set(origins) == set(np.argsort(table[9])[5:])
    np.testing.assert_array_equal(pruned, table[:, origins])


def test_adams_first_step_has_the_size_of_the_rate():
    np.testing.assert_allclose(Adam(np.zeros(2)).move(np.array([1e-6, -300.0]), 0.1), [-0.1, 0.1], rtol=1e-6)


def steps_taken(loss_at, steps=None):
    schedule, step = Schedule(steps, 1), 0
    while (step := step + 1) < schedule.steps:
        if step % 40 == 0:
            schedule.report(step, loss_at(step))
    return step


def test_the_fit_stops_early_once_the_loss_is_flat_unless_told_its_length():
    assert steps_taken(lambda step: 1.0) < 0.6 * steps_taken(lambda step: 1 / step)
    assert steps_taken(lambda step: 1.0, steps=2000) == 2000


def test_the_materials_chain_rule(reference, rng):
    curve, lines = MaterialCurve.bezier(50), cs.Spectrum([30, 50, 80], [1, 1, 1])
    rule = FreeMaterial(curve, MaterialPrior.for_tissue_and_metal(curve), lines, 0, 6, reference)
    table, cotangent, start = random_table(rng, 6, 3, 5.0), rng.normal(size=(2, 6)), rng.uniform(0.1, 0.9, 6)

    def value(hardness):
        rule.hardness = hardness
        rule.apply(table)
        return (table[10:] * cotangent).sum(axis=0)

    slope = (value(start + 1e-7) - value(start - 1e-7)) / 2e-7
    np.testing.assert_allclose(rule.by_hardness(table, cotangent), slope, rtol=1e-5)


@pytest.mark.parametrize(("fog", "steel"), [(0, 0), (0.001, 0), (0, 300)])
def test_the_bulk_is_neither_the_fog_in_the_air_nor_the_metal(fog, steel):
    assert typical_attenuation(np.r_[np.full(9000, fog), np.full(1000, 0.02), np.full(steel, 1.0)], 60) == 0.02


def test_a_clipped_detector_sets_the_ceiling(lung):
    clipped = cs.Scan(np.minimum(lung.scan.projections, 2.5), lung.scan.geometry)
    assert estimate_ceiling(clipped, Noise(0.003)) == 2.5
    assert estimate_ceiling(lung.scan, Noise(0.003)) > lung.scan.projections.max()
