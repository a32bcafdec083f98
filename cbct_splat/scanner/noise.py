"""Levels that come from the data alone: the noise, where rays starve, and how dense the object is."""

from __future__ import annotations

import math

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.physics.materials import material
from cbct_splat.scanner.scan import Scan

LEAST_NOISE = 3e-4  # no model is better than this, even on data without noise
LEAST_CEILING = 1.0  # no detector clips with a third of the light left


def _sample(scan: Scan) -> np.ndarray:
    return to_host(scan.sample(int(np.clip(2**19 / math.prod(scan.geometry.detector_shape), 2, 16))))


def estimate_noise(scan: Scan) -> float:
    """The standard deviation of -log T in air. Photon noise is this times exp(-log T / 2).

    It comes from the median of a mixed second difference, which edges hardly move. Clipped pixels are left out.
    """
    values = (
        _sample(scan)
        if scan.geometry.detector_shape[0] > 1
        else to_host(scan.projections).astype(np.float32).swapaxes(0, 1)
    )
    rough = np.abs(np.diff(np.diff(values, axis=1), axis=2)) / 2 * np.exp(-values[:, 1:, 1:] / 2)
    rough = rough[rough > 0]
    typical = float(np.median(rough[:: len(rough) // 100_000 + 1])) if len(rough) else 0.0
    return min(max(1.4826 * typical, LEAST_NOISE), 1.0)


def clipping_level(images: Array) -> float | None:
    """The largest value, if too many pixels share it for chance. It shows only before they are corrected or binned."""
    top = float(images.max())
    return top if top > LEAST_CEILING and int((images == top).sum()) > max(1e-4 * images.size, 16) else None


def starvation_level(noise: float) -> float:
    """The -log T from which a ray has under four photons."""
    return -2 * math.log(2 * noise)


def estimate_ceiling(scan: Scan, noise: float) -> float:
    """The -log T from which rays are starved or clipped. A scan that carries no ceiling is searched for one."""
    clipped = clipping_level(_sample(scan)) if scan.ceiling is None else scan.ceiling
    return min(starvation_level(noise), math.inf if clipped is None else clipped)


def _values_above(volume: Array, least: float) -> np.ndarray:
    values = to_host(volume.ravel()[:: volume.size // 200_000 | 1]).astype(float)
    return values[values > least]


def median_above(volume: Array, least: float) -> float:
    """From a sample of the voxels; 0 if none is above `least`."""
    return float(np.median(values)) if len(values := _values_above(volume, least)) else 0.0


def typical_attenuation(volume: Array, energy_kev: float | None) -> float:
    """The attenuation of the bulk of the object, in 1/mm: the median once air, under a third of it, is set aside.

    The search comes up from the faintest that is clearly matter, so that it stops at tissue or plastic, not at metal.
    Without an energy it does not take the units to be physical.
    """
    values = _values_above(volume, 0)
    if not len(values):
        return 0.0
    top = (values**3).sum() / (values**2).sum()
    clear = (
        0.3 * float(material("water").per_mm(energy_kev))
        if energy_kev
        else max(0.5 * float(volume.mean()), 0.005 * top)
    )
    faintest = min(0.1 * top, clear)
    level = 0.0
    for _ in range(8):
        level = float(np.median(values[values > max(level / 3, faintest)]))
    return level
