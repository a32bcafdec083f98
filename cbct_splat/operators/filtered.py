"""Filtered back-projection for one geometry and grid."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.fft import next_fast_len

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid, resampled
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.scanner.scan import batches

Window = Callable[[np.ndarray], Any]  # a gain for each frequency, in cycles a pixel
EXTENSION = 0.15  # of the detector's width, over which a cut-off row fades out
AIR = 0.05  # a row that ends below this line integral is not cut off


class FilteredBackprojector:
    """Feldkamp, Davis and Kress's weighting, ramp filter and back-projection, a few views at a time.

    With `extend`, a row that the detector cuts off inside the object fades out beyond it, in place of a step to zero.
    """

    def __init__(
        self, geometry: ConeBeam, grid: Grid, backend: Backend, window: Window = np.ones_like, extend: bool = True
    ) -> None:
        orbit = Orbit.of(geometry)
        self.grid, self.backend, self.sideways = grid, backend, orbit.is_sideways
        orbit = orbit.upright()
        geometry, (rows, columns) = orbit.geometry, orbit.geometry.detector_shape

        # The ramp filter spreads beyond the detector, and voxels that look past its edge need those values.
        places = geometry.locate(grid.corners_mm())[1]
        self.before, after = (
            math.ceil(np.clip(reach, 0, columns)) for reach in (-places.min(), places.max() - columns + 1)
        )
        self.width = self.before + columns + after
        length = 2 * next_fast_len(columns + max(self.before, after), real=True)
        reach = round(EXTENSION * columns) * extend
        self.fade: Array = backend.asarray(np.cos(np.linspace(0, np.pi / 2, reach + 2)[1:-1]) ** 2) if reach else None
        lag = np.abs(np.fft.fftfreq(length, 1 / length).round())
        ramp = np.fft.rfft(np.where(lag == 0, 0.25, -(lag % 2) / (np.pi * np.maximum(lag, 1)) ** 2)).real
        self.response = backend.asarray(ramp * window(np.fft.rfftfreq(length)))
        self.upright = geometry

        # A ray r weighs share (inward . r) / |r| / (distance x pitch), and |r|^2 splits into a term for each axis.
        pitch = np.linalg.norm(geometry.column_steps, axis=1)
        distance = 1 / np.linalg.norm(geometry.cameras()[:, 9:12], axis=1)
        gain = (
            orbit.ray_shares()
            * geometry.along_middle_row(orbit.inward, np.arange(columns))
            / (distance * pitch)[:, None]
        )
        central = geometry.centres - geometry.sources

        def growth(steps: np.ndarray, count: int) -> np.ndarray:
            k = np.arange(count) - (count - 1) / 2
            return k * (2 * (central * steps).sum(axis=1)[:, None] + k * (steps**2).sum(axis=1)[:, None])

        self.gain = backend.asarray(gain[:, None])
        self.by_column = backend.asarray(
            ((central**2).sum(axis=1)[:, None] + growth(geometry.column_steps, columns))[:, None]
        )
        self.by_row = backend.asarray(growth(geometry.row_steps, rows)[..., None])

        # On a helix or a free path a voxel is in only some of the views, which then count for more.
        self.boost, self.boost_grid = None, grid.coarsened(-(-max(grid.shape) // 96))
        if not orbit.is_planar:
            seen = backend.xp.zeros(self.boost_grid.shape[::-1], backend.dtype)
            cameras = backend.asarray(geometry.binned(-(-columns // 256)).in_voxels(self.boost_grid).cameras())
            ones = backend.asarray(np.ones((8, *geometry.binned(-(-columns // 256)).detector_shape)))
            for start in range(0, len(geometry), 8):
                backend.backproject(ones[: len(geometry) - start], cameras[start : start + 8], seen)
            everywhere = float(np.sum((distance / np.linalg.norm(geometry.sources - orbit.centre, axis=1)) ** 2))
            self.boost = (everywhere / backend.xp.maximum(seen, 0.5 * float(seen.max()) + 1e-30)).T

    def __call__(self, read: Callable[[slice], Array], first: int = 0, stride: int = 1) -> Array:
        """The volume, from the line integrals that `read` gives for a slice of the views.

        With `first` and `stride`, only the share of it that comes from those views.
        """
        runs = batches(self.upright[first::stride], self.backend.batch_pixels)
        return self._sum(
            self.grid,
            lambda views, _: read(views).transpose(0, 2, 1) if self.sideways else read(views),
            [slice(first + run.start * stride, first + run.stop * stride, stride) for run in runs],
            slice(0, self.upright.detector_shape[0]),
        )

    def block(self, grid: Grid, read: Callable[[slice, slice], Array], pixels: float) -> Array:
        """A part of the volume. `read` gives a run of rows of a run of upright views, of about so many `pixels`."""
        rows = self.rows_of(grid)
        step = int(np.clip(pixels / ((rows.stop - rows.start) * self.upright.detector_shape[1]), 1, 32))
        return self._sum(grid, read, [slice(start, start + step) for start in range(0, len(self.upright), step)], rows)

    def rows_of(self, grid: Grid) -> slice:
        """The rows of the upright views that a grid's voxels read."""
        places, last = self.upright.locate(grid.corners_mm())[0], self.upright.detector_shape[0] - 1
        top, bottom = (int(np.clip(edge, 0, last)) for edge in (places.min() - 1, places.max() + 2))
        return slice(top, bottom + 1)

    def _sum(self, grid: Grid, read: Callable[[slice, slice], Array], runs: list[slice], rows: slice) -> Array:
        backend, xp = self.backend, self.backend.xp
        band = self.upright.window((rows.start, -self.before), (rows.stop - rows.start, self.width))
        cameras, volume = backend.asarray(band.in_voxels(grid).cameras()), xp.zeros(grid.shape[::-1], backend.dtype)
        for views in runs:
            images = read(views, rows)
            weighted = xp.zeros((*images.shape[:2], 2 * (len(self.response) - 1)), backend.dtype)
            weights = self.gain[views] / xp.sqrt(self.by_column[views] + self.by_row[views, rows])
            xp.multiply(images, weights, out=weighted[..., self.before : self.before + images.shape[2]])
            if self.fade is not None:
                self._extend(weighted, images)
            filtered = backend.convolve_rows(weighted, self.response)
            backend.backproject(filtered[..., : self.width], cameras[views], volume)
        volume = xp.ascontiguousarray(volume.T)
        return volume if self.boost is None else volume * resampled(self.boost, self.boost_grid, grid)

    def _extend(self, weighted: Array, images: Array) -> None:
        """The padded rows are circular, so what comes before their start goes to their end."""
        reach, stop = len(self.fade), self.before + images.shape[2]
        weighted[..., stop : stop + reach] = weighted[..., stop - 1, None] * (images[..., -1:] > AIR) * self.fade
        lead, near = (
            weighted[..., self.before, None] * (images[..., :1] > AIR) * self.fade[::-1],
            min(reach, self.before),
        )
        weighted[..., self.before - near : self.before] = lead[..., reach - near :]
        weighted[..., weighted.shape[2] - reach + near :] = lead[..., : reach - near]
