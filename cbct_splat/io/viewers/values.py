"""What viewers are given: Hounsfield units, or the volume as it is where the spectrum is not known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cbct_splat.disk.views import fetch
from cbct_splat.io.picture import display_window
from cbct_splat.io.scan_name import without_folders
from cbct_splat.result import Result

WINDOW_SAMPLES = 96  # along each axis, which tell the level of the bulk well enough


def scan_name(result: Result, most_bytes: int = 255) -> str:
    """As one line of plain text that takes up to `most_bytes` of UTF-8. It is empty for a scan that had no file."""
    name = without_folders(result.info).get("scan", {}).get("name", "")
    line = "".join(letter if letter.isprintable() else " " for letter in name)
    return line.encode()[:most_bytes].decode(errors="ignore")


def label(result: Result) -> str:
    if result.energy_kev is not None:
        return f"HU at {result.energy_kev:.1f} keV"
    return "relative attenuation" if result.calibration else "attenuation in 1/mm"


def title(result: Result, most_bytes: int = 512) -> str:
    """The scan's name and the `label`."""
    units = label(result)
    return ": ".join(filter(None, (scan_name(result, most_bytes - len(units) - 2), units)))


def display_range(result: Result) -> tuple[float, float]:
    """Black and white, in the units of `values`. Left to itself, a viewer takes them from a slice of air, or metal."""
    sample = fetch(result.volume, tuple(slice(None, None, -(-side // WINDOW_SAMPLES)) for side in result.grid.shape))
    ends = np.array([0, display_window(sample, result.energy_kev)[1]], np.float32)
    black, white = values(replace(result, volume=ends)).tolist()
    return black, white


def values(result: Result) -> np.ndarray:
    return result.volume if result.energy_kev is None else result.hounsfield()


def slices(result: Result) -> Iterator[np.ndarray]:
    return (plane for slab in result.slabs() for plane in values(slab))
