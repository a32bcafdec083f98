"""The measured rays, and how far each can be believed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cbct_splat.arrays import Array, namespace, to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry import ConeBeam
from cbct_splat.scan import Scan, batches

LEAST_NOISE = 3e-4  # no model is better than this, even on data without noise
MODEL_ERROR = 0.003  # of -log T, for Gaussians on a smooth part of the image
EDGE_ERROR = 0.01  # the same, for each unit of step between neighbouring pixels


def _sample(scan: Scan) -> np.ndarray:
    return to_host(scan.projections[:: max(len(scan.geometry) // 16, 1)]).astype(np.float32)


def estimate_noise(scan: Scan) -> float:
    """The standard deviation of -log T in air. Photon noise is this times exp(-log T / 2).

    It comes from the median of a mixed second difference, which edges hardly move. Clipped pixels are left out.
    """
    values = _sample(scan) if scan.geometry.detector_shape[0] > 1 else to_host(scan.projections).astype(np.float32).swapaxes(0, 1)
    rough = np.abs(np.diff(np.diff(values, axis=1), axis=2)) / 2 * np.exp(-values[:, 1:, 1:] / 2)
    rough = rough[rough > 0]
    return max(1.4826 * float(np.median(rough[:: len(rough) // 100_000 + 1])), LEAST_NOISE) if len(rough) else LEAST_NOISE


def estimate_ceiling(scan: Scan, noise: float) -> float:
    """The -log T from which rays are starved: under four photons, or clipped at the largest value of the scan."""
    values, starved = _sample(scan), -2 * np.log(2 * noise)
    top = float(values.max())
    return float(min(starved, top) if top > 1 and (values == top).mean() > 1e-4 and (values == top).sum() > 16 else starved)


def squared_steps(images: Array) -> Array:
    """For each pixel, the sum of its squared differences from its four neighbours."""
    out = namespace(images).zeros_like(images)
    down, along = (images[:, 1:] - images[:, :-1]) ** 2, (images[:, :, 1:] - images[:, :, :-1]) ** 2
    out[:, 1:] += down
    out[:, :-1] += down
    out[:, :, 1:] += along
    out[:, :, :-1] += along
    return out


@dataclass(frozen=True)
class Rays:
    """A scan on the back end's device, its views reordered so that any run of them is spread around the orbit."""

    geometry: ConeBeam
    cameras: Array
    measured: Array
    weights: Array  # one over the expected error
    ceiling: float

    @classmethod
    def of(cls, scan: Scan, noise: float, weighted: bool, backend: Backend) -> Rays:
        xp, ceiling = backend.xp, estimate_ceiling(scan, noise) if weighted else np.inf
        order = np.argsort(np.argsort(np.arange(len(scan.geometry)) * (5**0.5 - 1) / 2 % 1))
        measured, weights = (xp.ones(scan.projections.shape, backend.dtype) for _ in range(2))
        for views in batches(scan.geometry, backend.batch_pixels):
            values = backend.asarray(scan.projections[order[views]])
            if weighted:
                steps = squared_steps(values)
                weights[views] = 1 / xp.sqrt(noise**2 * xp.exp(values) + MODEL_ERROR**2 + EDGE_ERROR**2 * steps)
                # A pixel averages intensities, so on an edge it reads below the mean of -log T, by half its variance.
                lifted = values + xp.minimum(steps / 48, 0.5)
                values = xp.where(values < ceiling, xp.minimum(lifted, ceiling * 0.999), values)
            measured[views] = values
        return cls(scan.geometry[order], backend.asarray(scan.geometry[order].cameras()), measured, weights, ceiling)
