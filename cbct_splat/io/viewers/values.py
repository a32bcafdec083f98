"""What viewers are given: Hounsfield units, or the volume as it is where the spectrum is not known."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cbct_splat.result import Result


def label(result: Result) -> str:
    if result.energy_kev is not None:
        return f"HU at {result.energy_kev:.1f} keV"
    return "relative attenuation" if result.calibration else "attenuation in 1/mm"


def values(result: Result) -> np.ndarray:
    return result.volume if result.energy_kev is None else result.hounsfield()


def slices(result: Result) -> Iterator[np.ndarray]:
    return (plane for slab in result.slabs() for plane in values(slab))
