"""The inside of a part that no photons cross. The rays only give its outline, so a named metal's density fills it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cbct_splat.arrays import Array, bounding_box, to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.grid import Grid
from cbct_splat.operators.gaussians import SAMPLE_BLUR
from cbct_splat.recon.starvation import LostRays
from cbct_splat.recon.statistics import ScanStatistics
from cbct_splat.scanner.calibration import Calibration

DIM = 0.5  # this far under the ceiling, in -log T, noise starves a good share of the rays
DENSER = 1.5  # times the densest named metal. FDK reads an opaque part low, so one above this is of another metal
SHOWN = 0.05  # of a part's voxels must read so high: fewer are a streak's or a faulty pixel's work
FILLED, CAPPED = (0.85, 1.0), (0.3, 0.6)  # the share of dim views over which a voxel comes to be filled, or capped
WEIGHT, KNEE = 20.0, 0.1  # of a voxel against a pixel, and the relative error from which its pull grows no more


def _parts_that_show(sign: Array, parts: Array, backend: Backend) -> Array:
    """The voxels of those connected `parts` in which a good share of the voxels have the `sign`."""
    if not (sign & parts).any():
        return sign & parts
    labels, _ = ndimage.label(to_host(parts))
    shows = np.bincount(labels[to_host(sign)], minlength=labels.max() + 1) > SHOWN * np.bincount(labels.ravel())
    return parts & backend.xp.asarray(shows[labels])


@dataclass(frozen=True)
class OpaqueParts:
    """A prior on the voxels of `grid`. Each is `filled` and `capped`, from 0 to 1. `levels` are the metals' 1/mm."""

    grid: Grid
    filled: Array
    capped: Array
    levels: Array
    backend: Backend

    @classmethod
    def of(
        cls, first: Array, stats: ScanStatistics, calibration: Calibration, levels: Sequence[float], backend: Backend
    ) -> OpaqueParts | None:
        """None if there are none. A part is left alone if the `first` FDK shows it to be of a metal not named."""
        levels = sorted(level for level in levels if level >= stats.dense_per_mm)
        if not levels:
            return None
        dim = LostRays.of(stats.scan, calibration, stats.ceiling - DIM, backend)
        hidden = (1 - dim.usable_share(stats.grid, backend, unseen=1)) * (first > stats.dense_per_mm)
        hidden *= ~_parts_that_show(first > DENSER * levels[-1], hidden > CAPPED[0], backend)
        filled, capped = (backend.xp.clip((hidden - low) / (high - low), 0, 1) for low, high in (FILLED, CAPPED))
        if not (box := bounding_box(capped > 0)):
            return None
        return cls(stats.grid.part(*box), filled[box].copy(), capped[box].copy(), backend.asarray(levels), backend)

    @property
    def filled_mm3(self) -> float:
        return int((self.filled > 0.5).sum()) * self.grid.voxel_mm**3

    def gradient(self, table: Array) -> Array:
        """One view's worth of the prior, which draws a voxel to the nearest metal and keeps it under the densest."""
        backend, xp, levels = self.backend, self.backend.xp, self.levels
        volume = backend.voxelise(table, self.grid, SAMPLE_BLUR)[0]
        wanted = levels[xp.searchsorted(xp.sqrt(levels[1:] * levels[:-1]), volume)]
        pull = xp.clip((volume / wanted - 1) / KNEE, -1, 1) * xp.where(volume > levels[-1], self.capped, self.filled)
        return backend.voxelise_adjoint(table, self.grid, (WEIGHT * pull / wanted)[None], SAMPLE_BLUR)
