"""Binning a scan as it is read."""

from __future__ import annotations

from cbct_splat.scan import Scan


def binned_as_read(scan: Scan, factor: int) -> Scan:
    return scan.binned(factor)
