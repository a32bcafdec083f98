"""The first Gaussians, drawn from an FDK volume."""

from __future__ import annotations

import numpy as np

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend
from cbct_splat.operators.gaussians import SAMPLE_BLUR, values_under
from cbct_splat.recon.statistics import DENSE, ScanStatistics
from cbct_splat.settings import MAX_GAUSSIANS

EDGE_SHARE = 0.85  # of the Gaussians are placed by the gradient, the rest evenly
OVERLAP = 0.45  # a Gaussian's width over the distance to its neighbours


def automatic_count(stats: ScanStatistics, effort: float) -> int:
    """Detail lies on surfaces, so the count grows as the object's volume to the power of two thirds."""
    return int(np.clip(2.4 * effort * stats.occupied_voxels ** (2 / 3), 100, MAX_GAUSSIANS))


def draw_gaussians(
    volume: Array, stats: ScanStatistics, count: int, rng: np.random.Generator, backend: Backend
) -> Array:
    """A one-channel table of round Gaussians that add up to `volume`, closest together on its edges."""
    xp, grid, bulk = backend.xp, stats.grid, stats.dense_per_mm / DENSE
    volume = xp.maximum(volume, 0)
    inside = volume > 0.08 * bulk
    edges = (
        xp.sqrt(
            sum(xp.gradient(volume, axis=axis) ** 2 for axis in range(3) if grid.shape[axis] > 1) + (0.001 * bulk) ** 2
        )
        * inside
    )
    rate = (inside * ((1 - EDGE_SHARE) / int(inside.sum())) + edges * (EDGE_SHARE / float(edges.sum()))).ravel()
    cumulative = xp.cumsum(rate, dtype=np.float64)
    chosen = xp.searchsorted(cumulative, xp.asarray((np.arange(count) + rng.random(count)) / count) * cumulative[-1])
    voxels_each = 1 / (rate[chosen] * count)

    table = xp.zeros((10, count), backend.dtype)
    thick = np.array(grid.shape[::-1])[:, None] > 1
    places = xp.stack(xp.unravel_index(chosen, grid.shape)[::-1]) + xp.asarray((rng.random((3, count)) - 0.5) * thick)
    table[:3] = places * grid.voxel_mm + xp.asarray(grid.origin_mm[:, None])
    table[3] = table[5] = table[8] = OVERLAP * voxels_each ** (1 / stats.dimensions) * grid.voxel_mm
    table[9] = volume.ravel()[chosen] * voxels_each * grid.voxel_mm**3
    for _ in range(3):
        drawn = backend.voxelise(table, grid, SAMPLE_BLUR)[0]
        table[9] *= values_under(table, (volume + 0.02 * bulk) / (drawn + 0.02 * bulk), grid, backend).mean(axis=0)
    return xp.ascontiguousarray(table[:, xp.argsort(table[2])])
