"""The detail pass: voxels take over from the light Gaussians, and explain what the fit left in the rays.

The Gaussians have told how each ray hardens, so the rays can be made monochromatic. The dense Gaussians keep the
metal, whose edges are sharper than a voxel. What remains is a linear problem on the grid. It is solved by repeated
FDK of the misfit, each ray counting as far as it can be trusted, with total variation set by the scan's noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.fit.rays import squared_steps
from cbct_splat.gaussians import SAMPLE_BLUR, values_under
from cbct_splat.grid import Grid
from cbct_splat.projectors import FilteredBackprojector, VoxelProjector
from cbct_splat.scan import Scan, batches
from cbct_splat.settings import Settings

DENSE = 4.0  # times the bulk's attenuation: around here Gaussians change from being handed over to being kept
EDGE_ERROR, PATH_ERROR = 0.07, 0.015  # of a ray's model, for each unit of step and of path through dense Gaussians
FULL_TRUST = 4.0  # up to this multiple of the typical variance
STRENGTH, EDGE = 0.5, 10.0  # of the total variation, in units of the voxels' noise
CUTOFF = 0.55
MOMENTUM = 0.7
GAIN = 1.2
VIEWS_PER_VOXEL = 1.3


def dense_share(table: Array, grid: Grid, bulk: float, backend: Backend) -> Array:
    """How much of each Gaussian stays a Gaussian, from 0 to 1."""
    around = values_under(table, backend.voxelise(table[:10], grid, SAMPLE_BLUR)[0], grid, backend).mean(axis=0)
    return backend.xp.clip((around / (DENSE * bulk) - 0.7) / 0.6, 0, 1)


def portion(table: Array, share: Array) -> Array:
    """The one-channel table of that share of each Gaussian."""
    part = table[:10, share > 0]
    part[9] *= share[share > 0]
    return part


class DetailPass:
    def __init__(self, scan: Scan, grid: Grid, noise: float, settings: Settings, backend: Backend) -> None:
        self.scan, self.grid, self.noise, self.settings, self.backend = scan, grid, noise, settings, backend
        self.subsets = int(np.clip(len(scan.geometry) / (VIEWS_PER_VOXEL * max(grid.shape[1:])), 1, 8))

    def _linear_rays(self, table: Array, dense: Array, beam: Array) -> tuple[Array, Array, float]:
        """The line integrals of all but the dense Gaussians, the trust in each from 0 to 1, and their typical noise."""
        backend, xp, geometry = self.backend, self.backend.xp, self.scan.geometry
        cameras = backend.asarray(geometry.cameras())
        integrals, variance = (xp.empty(self.scan.projections.shape, backend.dtype) for _ in range(2))
        samples = []
        for views in batches(geometry, backend.batch_pixels):
            measured = backend.asarray(self.scan.projections[views])
            paths = backend.project(table, cameras[views], geometry.detector_shape)
            predicted, slopes = backend.attenuate(paths, beam)
            metal = backend.project(dense, cameras[views], geometry.detector_shape)[:, 0]
            integrals[views] = paths[:, 0] - metal + (measured - predicted) / slopes[:, 0]
            photons = self.noise**2 * xp.exp(measured) / slopes[:, 0] ** 2
            variance[views] = photons + EDGE_ERROR**2 * squared_steps(metal) + (PATH_ERROR * metal) ** 2
            samples.append(xp.stack([photons.ravel()[::101], predicted.ravel()[::101]]))
        photons, predicted = to_host(xp.concatenate(samples, axis=1))
        typical = float(np.median(photons[predicted >= 0.05 * predicted.max()]))
        xp.divide(FULL_TRUST * typical, variance, out=variance)
        return integrals, xp.minimum(variance, 1, out=variance), typical**0.5

    def _window(self, pitch: float) -> Callable[[np.ndarray], np.ndarray]:
        """Pass what the grid can hold, and no more of each frequency than one subset of the views can correct."""
        views, width = len(self.scan.geometry) / self.subsets, max(self.grid.shape[1:])

        def window(per_pixel: np.ndarray) -> np.ndarray:
            per_voxel = per_pixel / pitch
            overlap = np.pi * per_voxel * width / views * (np.sinc(np.minimum(per_voxel, 0.6)) * np.sinc(per_pixel)) ** 2
            return 1 / (1 + (per_voxel / CUTOFF) ** 8) / np.maximum(overlap / GAIN, 1)

        return window

    def __call__(self, table: Array, share: Array, beam: Array, progress: Callable[[float], None]) -> Array:
        """The volume of everything but the `share` of each Gaussian that stays one."""
        backend, xp, geometry, grid = self.backend, self.backend.xp, self.scan.geometry, self.grid
        dense = portion(table, share)
        integrals, trust, ray_noise = self._linear_rays(table, dense, beam)
        pitch = float(geometry.pixel_at(grid.centre_mm).mean()) / grid.voxel_mm
        voxel_noise = ray_noise * math.pi * math.sqrt(pitch / (12 * len(geometry))) / grid.voxel_mm
        projector, backprojector = VoxelProjector(geometry, grid, backend), FilteredBackprojector(geometry, grid, backend, self._window(pitch))

        volume = ahead = backend.voxelise(portion(table, 1 - share), grid, SAMPLE_BLUR / 2)[0]
        floor = -backend.voxelise(dense, grid, SAMPLE_BLUR)[0]
        flux = xp.zeros((3, *(length + 1 for length in grid.shape)), backend.dtype)
        steps = math.ceil(self.settings.detail_passes * self.subsets)
        for step in range(steps):
            correction, first = xp.zeros_like(volume), step % self.subsets
            for run in batches(geometry[first :: self.subsets], backend.batch_pixels):
                views = slice(first + run.start * self.subsets, first + run.stop * self.subsets, self.subsets)
                backprojector.add(correction, trust[views] * (integrals[views] - projector(ahead, views)), views)
            strength = max(STRENGTH * self.settings.smoothing, 1e-6) * voxel_noise
            better = backend.denoise(ahead + self.subsets * correction, floor, flux, strength, EDGE * voxel_noise, 4)
            volume, ahead = better, better + min(step / (step + 3), MOMENTUM) * (better - volume)
            progress((step + 1) / steps)
        return volume
