"""The voxel refinement: voxels take over from the light Gaussians, and explain what the fit left in the rays.

The Gaussians have told how each ray hardens, so the rays can be made monochromatic. The dense Gaussians keep the
metal, whose edges are sharper than a voxel. What remains is a linear problem on the grid. It is solved by repeated
FDK of the misfit, each ray counting as far as it can be trusted, with total variation set by the scan's noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend
from cbct_splat.disk.checkpoint import State
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.operators.filtered import FilteredBackprojector, Window
from cbct_splat.operators.gaussians import SAMPLE_BLUR, portion, values_under, voxel_means
from cbct_splat.operators.voxels import VoxelProjector
from cbct_splat.recon.gaussians.material import FreeMaterial
from cbct_splat.recon.statistics import ScanStatistics
from cbct_splat.recon.voxels.edges import gaussians_share, sharpness, without_ringing
from cbct_splat.recon.voxels.weights import Noise, ray_variances
from cbct_splat.scanner.scan import batches
from cbct_splat.settings import Settings

# In units of FDK's noise: the strength of the total variation, the step at which it relents, the pull to zero in air.
STRENGTH, EDGE, AIR = 0.57, 10.0, 0.2
VIEWS_PER_VOXEL = 1.3  # in each subset, for each voxel across the grid
LARGEST_GAIN = 0.55  # of one subset at any frequency: opposite views may double it, and 1.45 is unstable
MOMENTUM = 0.6
REHARDEN_AT, REHARDEN_BY = 0.4, 0.7  # when, and how far, the voxels replace the Gaussians as the source of hardening
SAMPLE_PIXELS = 400_000  # for the statistics of the rays


def dense_share(table: Array, stats: ScanStatistics, backend: Backend) -> Array:
    """How much of each Gaussian stays a Gaussian, from 0 to 1."""
    volume = backend.voxelise(table[:10], stats.grid, SAMPLE_BLUR)[0]
    around = values_under(table, volume, stats.grid, backend).mean(axis=0)
    return backend.xp.clip((around / stats.dense_per_mm - 0.7) / 0.6, 0, 1)


class VoxelRefinement:
    """`kept` is the share of each Gaussian of `table` that stays one."""

    def __init__(
        self,
        stats: ScanStatistics,
        table: Array,
        kept: Array,
        materials: FreeMaterial,
        settings: Settings,
        backend: Backend,
    ) -> None:
        self.stats, self.materials, self.settings, self.backend = stats, materials, settings, backend
        geometry, grid = stats.scan.geometry, stats.grid
        self.cameras, self.projector = backend.asarray(geometry.cameras()), VoxelProjector(geometry, grid, backend)
        self.dense, self.light = portion(table, kept), portion(table, 1 - kept)[:10]
        self.metal = voxel_means(self.dense[:10], grid, backend)[0]
        self.start = backend.voxelise(self.light, grid, SAMPLE_BLUR / 2)[0]

        some = int(np.clip(SAMPLE_PIXELS / math.prod(geometry.detector_shape), 4, len(geometry) + 4))
        self.sample = slice(0, len(geometry), -(-len(geometry) // some))
        integrals, self.sample_photons, variance, predicted = self._linearise(table, self.sample)
        self.sample_misfit = integrals - self._splat(self.light, self.sample)[:, 0]
        rays, across = (predicted, self.sample_photons, variance), stats.width_voxels * grid.voxel_mm
        self.noise = Noise.of([rays], stats.bulk_per_mm, across, geometry, grid)
        self.sample_shadow = predicted >= self.noise.shadow_from

        self.integrals, self.trust = (backend.xp.empty(stats.scan.projections.shape, backend.dtype) for _ in range(2))
        for views in batches(geometry, backend.batch_pixels):
            self.integrals[views], _, variance, _ = self._linearise(table, views)
            self.trust[views] = backend.xp.minimum(self.noise.trusted / variance, 1)

        self.volume = self.ahead = self.start
        self.dual = backend.xp.zeros((3, *(length + 1 for length in grid.shape)), backend.dtype)
        self.step, self.pace, self.least = 0, 1.0, math.inf
        self.hardened: Array = 0  # the volume that the rays were last made monochromatic with

    def state(self) -> State:
        return {name: getattr(self, name) for name in ("volume", "ahead", "dual", "step", "pace", "least", "hardened")}

    def restore(self, state: State) -> None:
        for name, value in state.items():
            setattr(self, name, self.backend.asarray(value) if isinstance(value, np.ndarray) else value)
        if not isinstance(self.hardened, int):
            self._reharden()

    def _splat(self, table: Array, views: slice) -> Array:
        return self.backend.project(table, self.cameras[views], self.stats.scan.geometry.detector_shape)

    def _linearise(self, table: Array, views: slice) -> tuple[Array, ...]:
        """The line integrals of all but the dense Gaussians, their variance from photons and in all, and the model."""
        stats, backend = self.stats, self.backend
        measured, paths = backend.asarray(stats.scan.projections[views]), self._splat(table, views)
        predicted, slopes = backend.attenuate(paths, self.materials.beam)
        metal = self._splat(self.dense[:10], views)[:, 0]
        photons, variance = ray_variances(measured, slopes[:, 0], metal, stats.noise, stats.ceiling)
        return paths[:, 0] - metal + (measured - predicted) / slopes[:, 0], photons, variance, predicted

    def _reharden(self) -> None:
        """Make the rays monochromatic again, with the voxels of `hardened` in the place of the light Gaussians."""
        scan, weights = self.stats.scan, self.materials.voxel_weights(self.hardened + self.metal)
        projections = [self.projector.of(self.hardened * weight) for weight in weights]
        for views in batches(scan.geometry, self.backend.batch_pixels):
            paths = self._splat(self.dense, views)
            paths[:, 0] += self.integrals[views]
            for channel, project in enumerate(projections, 1):
                paths[:, channel] += project(views)
            predicted, slopes = self.backend.attenuate(paths, self.materials.beam)
            self.integrals[views] += (
                REHARDEN_BY * (self.backend.asarray(scan.projections[views]) - predicted) / slopes[:, 0]
            )

    def _window(self, views: float) -> Window:
        """The noise's window, with no more of any frequency than `views` can correct."""

        def window(per_pixel: np.ndarray) -> np.ndarray:
            per_voxel = per_pixel / self.noise.pitch
            response = (np.sinc(np.minimum(per_voxel, 0.6)) * np.sinc(per_pixel)) ** 2
            gain = np.pi * per_voxel * self.stats.width_voxels / views * response
            return self.noise.window(per_pixel) / np.maximum(gain / LARGEST_GAIN, 1)

        return window

    def _misfit(self, volume: Array) -> Callable[[slice], Array]:
        project = self.projector.of(volume)
        return lambda views: self.trust[views] * (self.integrals[views] - project(views))

    def run(self) -> Iterator[float]:
        """Go on to the end. After each step it yields how far it is, and `state` may be taken."""
        backend, stats, settings, noise = self.backend, self.stats, self.settings, self.noise.of_fdk
        geometry, grid = stats.scan.geometry, stats.grid
        views = Orbit.of(geometry).views_of_a_point()
        subsets = int(np.clip(views / (VIEWS_PER_VOXEL * stats.width_voxels), 1, 8))
        backproject = FilteredBackprojector(geometry, grid, backend, self._window(views / subsets), extend=False)
        passed = min(views / (0.9 * stats.width_voxels), 1) ** 0.5  # with few views, the window holds noise back too
        strength = max(STRENGTH * settings.smoothing, 1e-6) * noise * passed
        steps = math.ceil(settings.detail_passes * max(subsets, 2))
        air = AIR * settings.smoothing * noise / (1 + (self.start / noise) ** 2)

        for step in range(self.step, steps):
            if len(self.dense) > 10 and settings.detail_passes >= 3 and step == round(REHARDEN_AT * steps):
                self.hardened, self.least = self.volume, math.inf
                self._reharden()
            correction = subsets * backproject(self._misfit(self.ahead), step % subsets, subsets)
            size = float((correction * correction).sum())
            if size > 2 * self.least:  # on an unusual trajectory FDK can overshoot
                self.pace, self.least = self.pace / 2, math.inf
            self.least = min(self.least, size)
            noisy = self.ahead + self.metal + self.pace * (correction - air)
            better = backend.denoise(noisy, self.dual, self.pace * strength, EDGE * noise, 4) - self.metal
            change = better - self.volume
            self.volume, self.ahead, self.step = better, better + min(step / (step + 3), MOMENTUM) * change, step + 1
            if self.step == steps and subsets > 1 and steps > 3 * subsets:
                self.volume -= change / 2  # by now it only swings between the subsets
            yield self.step / steps

    def finished(self) -> Array:
        """The volume of all but the dense Gaussians, without ringing.

        It is blended with the light Gaussians as far as they explain the rays better.
        """
        volume = self.volume
        model, trust = self.projector.of(volume)(self.sample), self.trust[self.sample]
        misfit, believed = self.integrals[self.sample] - model, (trust > 0.5) & self.sample_shadow
        sharp = sharpness(misfit, model, self.sample_photons, believed)
        volume = without_ringing(volume, sharp, self.backend)
        if share := gaussians_share(misfit, self.sample_misfit, trust):
            means = voxel_means(self.light, self.stats.grid, self.backend)[0] if sharp else self.start
            volume += share * (self.start + sharp * (means - self.start) - volume)
        return volume
