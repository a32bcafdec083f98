"""What to do about edges that are sharper than a voxel.

Fitted voxels are nodes. That is the sharpest faithful picture of an object that the grid resolves, but it rings at
edges that are sharper than a voxel. The interpolation's mean over each voxel does not ring. The rays tell which case
it is: only such edges leave a misfit that changes from pixel to pixel.

On simple shapes the Gaussians follow such edges better than voxels can. The rays tell that too.
"""

from __future__ import annotations

import math

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.recon.gaussians.rays import squared_steps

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


def sharpness(misfit: Array, model: Array, photons: Array, believed: Array) -> float:
    """From 0 where the grid resolves the object to 1 where it does not.

    `model` is the volume's projection in a few views, and `photons` the variance of the rays there.
    """
    along = misfit, squared_steps(model, (2,)), photons, believed
    down = misfit, squared_steps(model, (1,)), photons, believed
    unresolved = max(_unresolved_share(*along), _unresolved_share(*(each.transpose(0, 2, 1) for each in down)))
    return float(np.interp(unresolved, UNRESOLVED, (0, 1)))


def without_ringing(volume: Array, sharpness: float, backend: Backend) -> Array:
    blend = 3 * SIDE_WEIGHT * sharpness
    for axis in range(3 if blend else 0):
        volume = (1 - blend) * volume + blend * backend.ndimage.uniform_filter1d(volume, 3, axis=axis, mode="nearest")
    return volume


def gaussians_share(by_voxels: Array, by_gaussians: Array, trust: Array) -> float:
    """How far to blend the Gaussians into the voxels, given each one's misfit.

    It is most of the blend that best explains the steps between neighbouring rays, as the rays flatter the Gaussians:
    they need not be averaged over a voxel there.
    """
    weights = trust[..., 1:] * trust[..., :-1]
    own, change = (each[..., 1:] - each[..., :-1] for each in (by_voxels, by_voxels - by_gaussians))
    best = float((weights * own * change).sum()) / (float((weights * change * change).sum()) + 1e-30)
    return float(np.interp(best, (0.28, 0.4, 1), (0, 0.25, 0.75)))
