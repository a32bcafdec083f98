"""Binning a scan as it is read."""

from __future__ import annotations

from dataclasses import replace

from cbct_splat.geometry.orbit import Orbit
from cbct_splat.preprocess.faults import PixelFaults
from cbct_splat.scanner.scan import Scan


def binned_as_read(scan: Scan, factor: int, mend: bool = True) -> Scan:
    """With `mend`, defects and zingers go first: in a bin they would be too faint to find, and still do harm."""
    if factor == 1:
        return scan
    faults = PixelFaults.of(scan, mend)
    mended = faults.mended(scan)[0]
    binned = mended.binned(factor)
    if faults.bad.any():
        binned = replace(binned, notes=scan.notes | {"bad pixels mended before binning": str(faults.bad.sum())})
    if mended.geometry is not scan.geometry:  # a dead margin was cut off, which must not change the volume's size
        binned = replace(binned, grid=scan.grid or Orbit.of(scan.geometry.binned(factor)).field_of_view())
    return binned
