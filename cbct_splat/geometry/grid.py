"""The box of voxels that a volume lives on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from cbct_splat.arrays import Array, finite_numbers, namespace
from cbct_splat.errors import InputError, counts, within

MAX_VOXELS = 8192**3
LENGTHS_MM = 1e-6, 1e7  # the kernels raise lengths to the fifth power in float32


@dataclass(frozen=True)
class Grid:
    """Cubic voxels, indexed (z, y, x). Each index grows with its coordinate; `centre_mm` is a point (x, y, z)."""

    shape: tuple[int, ...]
    voxel_mm: float
    centre_mm: tuple[float, ...] = (0.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", counts("the grid's shape", self.shape, ("z", "y", "x")))
        object.__setattr__(self, "voxel_mm", within("voxel_mm", self.voxel_mm, *LENGTHS_MM))
        centre = finite_numbers("centre_mm", self.centre_mm)
        if centre.shape != (3,) or np.abs(centre).max() > LENGTHS_MM[1]:
            raise InputError(f"centre_mm must be a point (x, y, z), not {self.centre_mm!r}")
        object.__setattr__(self, "centre_mm", tuple(centre.tolist()))
        if math.prod(self.shape) > MAX_VOXELS:
            raise InputError(
                f"a grid of {self.shape} is over the limit of 8192^3 voxels: use larger voxels or bin the scan"
            )

    @property
    def size_mm(self) -> np.ndarray:
        """The box's sides along (x, y, z)."""
        return np.array(self.shape[::-1]) * self.voxel_mm

    @property
    def origin_mm(self) -> np.ndarray:
        """The centre of voxel [0, 0, 0], as a point (x, y, z)."""
        return np.array(self.centre_mm) - (self.size_mm - self.voxel_mm) / 2

    def corners_mm(self) -> np.ndarray:
        """The box's eight corners, (8, 3)."""
        return np.array(self.centre_mm) + np.array(list(product((-0.5, 0.5), repeat=3))) * self.size_mm

    def axes_mm(self) -> tuple[np.ndarray, ...]:
        """The voxel centres' x, y and z, each shaped to broadcast over a volume."""
        z, y, x = np.indices(self.shape, sparse=True)
        return tuple(start + index * self.voxel_mm for start, index in zip(self.origin_mm, (x, y, z), strict=True))

    def block(self, start: np.ndarray, shape: np.ndarray) -> Grid:
        """`shape` voxels of this grid's lattice from index `start`, both (z, y, x). It may reach outside the grid."""
        middle = np.asarray(start) + (np.asarray(shape) - 1) / 2
        return Grid(tuple(shape), self.voxel_mm, tuple(self.origin_mm + middle[::-1] * self.voxel_mm))

    def part(self, *runs: slice) -> Grid:
        """The voxels that `volume[runs]` holds. The runs must share one step."""
        step = runs[0].step or 1
        ranges = [range(length)[run] for length, run in zip(self.shape, (*runs, *[slice(None)] * 3), strict=False)]
        middle = np.array([(each[0] + each[-1]) / 2 for each in ranges[::-1]])
        return Grid(tuple(map(len, ranges)), self.voxel_mm * step, tuple(self.origin_mm + middle * self.voxel_mm))

    def coarsened(self, factor: int) -> Grid:
        """A grid that covers this one with voxels `factor` times as wide."""
        return Grid(tuple(-(-length // factor) for length in self.shape), self.voxel_mm * factor, self.centre_mm)


def resampled(volume: Array, source: Grid, target: Grid) -> Array:
    """`volume` on another grid, by linear interpolation. Beyond its own grid it keeps the nearest value."""
    xp, starts = namespace(volume), (target.origin_mm - source.origin_mm)[::-1] / source.voxel_mm
    for axis, (start, length, last) in enumerate(zip(starts, target.shape, np.subtract(source.shape, 1), strict=True)):
        places = np.clip(start + np.arange(length) * (target.voxel_mm / source.voxel_mm), 0, last).round(6)
        low, shape = places.astype(int), [-1 if each == axis else 1 for each in range(3)]
        below = volume.take(xp.asarray(low), axis)
        if (places > low).any():
            step = volume.take(xp.asarray(np.minimum(low + 1, last)), axis)
            step -= below
            step *= xp.asarray((places - low).reshape(shape), volume.dtype)
            below += step
        volume = below
    return volume
