"""A small picture of every view, from which the air and the blank views are found."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cbct_splat.arrays import Array, namespace, to_host

ROWS, COLUMNS = 24, 96  # of cells. Air may be a narrow strip beside the sample, so they are closer across the axis
HIGH, WIDE = 4, 2  # the most pixels of a cell, along and across the axis
OPAQUE = 6.5  # in -log T. Air reads less even in 8-bit images with the white level of 16


def _lattice(length: int, count: int, size: int) -> np.ndarray:
    """The pixels of cells that reach from one end to the other, (cell, pixel)."""
    count = min(count, length)
    size = min(size, length // count)
    return np.linspace(0, length - size, count).round().astype(int)[:, None] + np.arange(size)


class Cells(NamedTuple):
    """`values` are the means of a few pixels each, (view, row, column), with the axis upright."""

    values: np.ndarray
    noise: float  # of a cell that reads zero

    @classmethod
    def of(cls, projections: Array, noise: float, sideways: bool) -> Cells:
        height, width = projections.shape[:0:-1] if sideways else projections.shape[1:]
        rows, columns = _lattice(height, ROWS, HIGH), _lattice(width, COLUMNS, WIDE)
        down, along = rows.T[:, None, :, None], columns.T[None, :, None, :]
        index = along * height + down if sideways else down * width + along
        xp, pixels = namespace(projections), rows.shape[1] * columns.shape[1]
        index = xp.asarray(index.reshape(pixels, -1))
        step = getattr(projections, "readers", max(2**24 // (height * width), 1))
        runs = (xp.asarray(projections[start : start + step]) for start in range(0, len(projections), step))
        values = [to_host(run.reshape(len(run), -1).take(index, 1).astype(np.float32).mean(axis=1)) for run in runs]
        return cls(np.concatenate(values).reshape(-1, len(rows), len(columns)), noise / math.sqrt(pixels))

    def ranked(self, *shares: float) -> np.ndarray:
        """Those quantiles of each view, (share, view)."""
        values = np.sort(self.values.reshape(len(self.values), -1), axis=1)
        return values[:, (np.array(shares) * (values.shape[1] - 1)).round().astype(int)].T
