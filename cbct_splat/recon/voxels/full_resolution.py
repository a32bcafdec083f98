"""What a fit on binned data leaves for the full resolution: the FDK of its misfit, in one pass.

Away from dense parts, rays count as far as the voxel refinement would trust them, so that no streaks come back. Inside
dense parts every ray that has photons counts, so that their edges and pores become sharp too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cbct_splat.arrays import Array, bounding_box
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.grid import Grid, resampled
from cbct_splat.operators.filtered import Window
from cbct_splat.recon.voxels.refinement import EDGE
from cbct_splat.recon.voxels.weights import VolumeNoise, ray_variances, sharpened, undone_at_once
from cbct_splat.result import Result
from cbct_splat.scanner.noise import Noise, estimate_ceiling
from cbct_splat.scanner.scan import Scan

STRENGTH = 1.3  # of the total variation, in units of FDK's noise
BLUR = 1 / 12 + 1 / 6  # pixels squared: of the pixel's area, and of the back-projector's interpolation
STARVING = 0.2  # the noise of a line integral at which a ray counts half for the dense parts
EDGE_SHARE = 0.06  # of the densest value nearby: from here a voxel counts as inside a dense part
LARGEST_MISFIT = 100.0


class FullResolutionPass:
    """A `stream.Source`. `coarse` is the result on a grid that holds the whole object."""

    dtype: Any = np.float16
    extend = False

    def __init__(self, coarse: Result, scan: Scan, grid: Grid, smoothing: float, backend: Backend) -> None:
        assert coarse.model and coarse.calibration
        self.backend, self.coarse_grid = backend, coarse.grid
        self.rays_of = coarse.model.rays(coarse.volume, coarse.grid, scan.geometry, coarse.calibration, backend, 0.02)
        self.dense, self.rest = self.rays_of.table, self.rays_of.rest
        self.parts, self.coarsening = 1 + bool(self.dense.shape[1]), coarse.grid.voxel_mm / grid.voxel_mm
        if self.parts > 1:
            self.hardening = (self.dense[9:].sum(axis=1) / self.dense[9].sum())[:, None, None]
            peak = backend.ndimage.maximum_filter(backend.asarray(coarse.volume), 5)
            self.inside = backend.xp.maximum(EDGE_SHARE * peak, coarse.info["estimates"]["dense_per_mm"] / 2)
        self.noise = Noise.of(scan)
        self.blur = BLUR + undone_at_once((coarse.calibration.blur_mm / scan.geometry.pitch_mm[1]) ** 2, self.noise)
        self.ceiling, views = estimate_ceiling(scan, self.noise), len(scan.geometry)

        def sample(views: slice) -> list[Array]:
            predicted, _, *variances = self._compared(backend.asarray(scan.projections[views]), views)
            return [predicted, *variances]

        samples = (sample(slice(view, view + 1)) for view in range(0, views, -(-views // 6)))
        bulk, across = coarse.info["estimates"]["bulk_per_mm"], float(np.median(coarse.grid.size_mm))
        self.level = VolumeNoise.of(samples, bulk, self.noise, across, scan.geometry, grid)
        self.window: Window = self.level.window
        self.smoothing: tuple[float, float] | None = (
            max(STRENGTH * smoothing, 1e-6) * self.level.of_fdk,
            EDGE * self.level.of_fdk,
        )

    def _compared(self, measured: Array, views: slice) -> tuple[Array, Array, Array, Array]:
        """The model's -log T and its slopes, and the variance of the line integrals from photons and in all."""
        paths, metal = self.rays_of.paths(views)
        expected = self.rays_of.forward(paths)
        predicted, slopes = expected.pixels, expected.slopes()
        return (
            predicted,
            slopes,
            *ray_variances(measured, slopes[:, 0], metal, self.noise, self.ceiling, self.coarsening),
        )

    def rays(self, measured: Array, views: slice) -> list[Array]:
        xp = self.backend.xp
        predicted, slopes, photons, variance = self._compared(measured, views)
        misfit = measured - predicted
        images = [sharpened(misfit / slopes[:, 0] * self.level.weights(variance), self.blur)]
        if self.parts > 1:
            weights = (measured < self.ceiling) / (1 + photons / STARVING**2)
            images.append(misfit / (slopes * self.hardening).sum(axis=1) * weights)
        return [xp.clip(each, -LARGEST_MISFIT, LARGEST_MISFIT) for each in images]

    def block(self, grid: Grid, backproject: Callable[[int, Grid], Array]) -> Array:
        volume = backproject(0, grid)
        if self.parts > 1:
            metal = self.backend.voxelise(self.dense[:10], grid, 1 / 12)[0]
            inside = resampled(self.inside, self.coarse_grid, grid)
            if box := bounding_box(metal > inside / 2):
                share = self.backend.xp.clip(2 * metal[box] / inside[box] - 1, 0, 1)
                del inside
                volume[box] += share * (backproject(1, grid.part(*box)) - volume[box])
            volume += metal
        volume += resampled(self.rest, self.coarse_grid, grid)
        return volume
