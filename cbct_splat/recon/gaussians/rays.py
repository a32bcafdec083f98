"""The measured rays, and how far each can be believed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cbct_splat.arrays import Array, namespace
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.scanner.scan import Scan, batches

MODEL_ERROR = 0.003  # of -log T, for Gaussians on a smooth part of the image
EDGE_ERROR = 0.01  # the same, for each unit of step between neighbouring pixels
LARGEST_LIFT = 0.5  # of -log T: on steeper edges the variance no longer tells


def _neighbours(axes: tuple[int, ...]) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """For each axis, the indices of the earlier and of the later pixel of every pair."""
    return (tuple((*[slice(None)] * axis, part) for part in (slice(None, -1), slice(1, None))) for axis in axes)


def squared_steps(images: Array, axes: tuple[int, ...] = (1, 2)) -> Array:
    """For each pixel, the sum of its squared differences from its neighbours along `axes`."""
    out = namespace(images).zeros_like(images)
    for earlier, later in _neighbours(axes):
        step = (images[later] - images[earlier]) ** 2
        out[earlier] += step
        out[later] += step
    return out


def _photon_variance(images: Array, noise: float) -> Array:
    """From the mean of each pixel and its four neighbours, as far as noise explains their difference.

    A ray's weight must not follow its own noise more than its neighbours': the loss on their differences would then
    favour bright readings, and a part that lets 20 photons through would read a tenth low.
    """
    xp = namespace(images)
    change, own = xp.zeros_like(images), noise * xp.exp(images / 2)
    for earlier, later in _neighbours((1, 2)):
        step = images[later] - images[earlier]
        change[earlier] += step
        change[later] -= step
    return own**2 * xp.exp(xp.clip(change / 5, -3 * own, 3 * own))


@dataclass(frozen=True)
class Rays:
    """A scan on the back end's device, its views reordered so that any run of them is spread around the orbit."""

    geometry: ConeBeam
    measured: Array
    weights: Array  # one over the expected error
    ceiling: float

    @classmethod
    def of(cls, scan: Scan, noise: float, ceiling: float, weighted: bool, one_ray: bool, backend: Backend) -> Rays:
        """With `one_ray` a pixel and no blur, the model averages -log T over a pixel, where the scanner averages T.

        On an edge the pixel then reads less, by half the variance within it, which is added here.
        """
        xp, ceiling = backend.xp, ceiling if weighted else np.inf
        order = np.argsort(np.argsort(np.arange(len(scan.geometry)) * (5**0.5 - 1) / 2 % 1))
        measured, weights = (xp.empty(scan.projections.shape, backend.dtype) for _ in range(2))
        for views in batches(scan.geometry, backend.batch_pixels):
            values = backend.asarray(scan.projections[order[views]])
            if weighted:
                steps, photons = squared_steps(values), _photon_variance(values, noise)
                weights[views] = 1 / xp.sqrt(photons + MODEL_ERROR**2 + EDGE_ERROR**2 * steps)
                if one_ray:
                    lifted = values + xp.minimum(steps / 48, LARGEST_LIFT)
                    values = xp.where(values < ceiling, xp.minimum(lifted, ceiling * 0.999), values)
            else:
                weights[views] = 1
            measured[views] = values
        return cls(scan.geometry[order], measured, weights, ceiling)
