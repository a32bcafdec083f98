"""Voxels as the nodes of an interpolation, or as its means.

Fitted voxels are nodes. That is the sharpest faithful picture of an object that the grid resolves, but it rings at
edges that are sharper than a voxel. The interpolation's mean over each voxel does not ring. The rays tell which case
it is: only such edges leave a misfit that changes from pixel to pixel.
"""

from __future__ import annotations

import math

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.fit.rays import squared_steps

UNRESOLVED = (7e-4, 2e-3)  # the range over which voxels change from nodes to means
SIDE_WEIGHT = 0.1  # of each neighbour in a mean


def _unresolved_share(misfit: Array, steps: Array, photons: Array, believed: Array) -> float:
    """How much of the edges a model cannot follow: its misfit's roughness along the rows, beyond noise, for each
    squared step."""
    kept = believed[..., :-2] & believed[..., 1:-1] & believed[..., 2:]
    rough = (misfit[..., :-2] - 2 * misfit[..., 1:-1] + misfit[..., 2:]) ** 2 / 6
    rough, steps = (to_host((each / photons[..., 1:-1])[kept]) for each in (rough, steps[..., 1:-1]))
    if len(rough) < 100:
        return 0.0
    low, high = np.quantile(steps[:: len(steps) // 50_000 + 1], (0.5, 0.8))
    edges, flats = steps >= high, steps <= low
    excess = rough[edges].mean() - rough[flats].mean() - 6 * np.median(rough[flats]) / math.sqrt(edges.sum())
    return float(excess / max(steps[edges].mean() - steps[flats].mean(), 1e-9))


def without_ringing(
    volume: Array, measured: Array, model: Array, photons: Array, believed: Array, backend: Backend
) -> Array:
    """`model` is the projection of `volume` in a few views, and `photons` the variance of `measured` there."""
    along = measured - model, squared_steps(model, (2,)), photons, believed
    down = measured - model, squared_steps(model, (1,)), photons, believed
    unresolved = max(_unresolved_share(*along), _unresolved_share(*(each.transpose(0, 2, 1) for each in down)))
    blend = 3 * SIDE_WEIGHT * float(np.interp(unresolved, UNRESOLVED, (0, 1)))
    for axis in range(3 if blend else 0):
        volume = (1 - blend) * volume + blend * backend.ndimage.uniform_filter1d(volume, 3, axis=axis, mode="nearest")
    return volume
