"""How dense the object is, from a first volume."""

from __future__ import annotations

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.physics.materials import material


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
