"""The voxel refinement: voxels take over from the light Gaussians, and explain what the fit left in the rays.

The forward model is linearised about the Gaussians. The dense ones keep the metal, whose edges are sharper than a
voxel. What remains is a linear problem on the grid. It is solved by repeated FDK of the residual, each ray counting by
its weight, with total variation set by the scan's noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import PIXEL_BLUR
from cbct_splat.disk.checkpoint import State
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.operators.filtered import FilteredBackprojector, Window
from cbct_splat.operators.forward import gaussian_taps
from cbct_splat.operators.gaussians import SAMPLE_BLUR, portion, voxel_means
from cbct_splat.operators.voxels import VoxelProjector
from cbct_splat.recon.gaussians.fit import GaussianFit
from cbct_splat.recon.voxels.edges import gaussians_share, sharpness, without_ringing
from cbct_splat.recon.voxels.weights import VolumeNoise, ray_variances, sharpened, undone_at_once
from cbct_splat.scanner.scan import batches

# In units of FDK's noise: the strength of the total variation, the step at which it relents, the pull to zero in air.
STRENGTH, EDGE, AIR = 0.5, 10.0, 1.2
# Where rays weigh little, only the prior clears the Gaussians' streaks. So it starts stronger: by this much for each
# unit of `_streaks`, and at most by this.
ANNEALING, MOST_ANNEALING = 35.0, 12.0
VIEWS_PER_VOXEL = 1.3  # in each subset, for each voxel across the grid
LARGEST_GAIN = 0.55  # of one subset at any frequency: opposite views may double it, and 1.45 is unstable
MOMENTUM = 0.6  # the most that the subsets bear
DUAL_STEPS = 4  # of the denoiser in each step, which goes on from its last
REHARDEN_AT, REHARDEN_BY = 0.4, 0.7  # when, and how far, the voxels replace the Gaussians as the source of hardening
SAMPLE_PIXELS, FEWER = 400_000, 4  # for the statistics of the rays, and so many times fewer for those of each step
# What no step explains, such as phase contrast or a drifting flat field, counts as noise: the prior grows with the
# residual's variance over the noise's, beyond what sharp edges usually leave, and up to a bound.
USUAL_EXCESS, LARGEST_EXCESS = 1.7, 4.0
HALF_WEIGHT = 0.5  # divides the rays that count from the doubtful ones
MEDIAN_OF_SQUARES = 0.455  # of standard normal values
VOXEL_BLUR = 1 / 12  # voxels squared, of a mean over a voxel


class VoxelRefinement:
    """`kept` is the share of each Gaussian of the `fit` that stays one."""

    def __init__(self, fit: GaussianFit, kept: Array) -> None:
        stats, backend, table = self.stats, self.backend, self.table = fit.stats, fit.backend, fit.table
        self.materials, self.settings, geometry, grid = fit.materials, fit.settings, stats.scan.geometry, stats.grid
        self.model, self.projector = fit.forward_model(geometry, fit.subrays), VoxelProjector(geometry, grid, backend)
        self.cameras, self.fine_cameras = (backend.asarray(each.cameras()) for each in (geometry, self.model.rays))
        self.dense, self.light = portion(table, kept), portion(table, 1 - kept)
        self.metal = voxel_means(self.dense[:10], grid, backend)[0]
        self.start = backend.voxelise(self.light[:10], grid, SAMPLE_BLUR / 2)[0]

        # A voxel is a mean over its volume, so that much of the scanner's blur stays in it, and it does not ring.
        self.blur = (fit.calibration.blur_mm / float(np.mean(geometry.pitch_mm))) ** 2
        self.voxel_blur = max(self.blur - VOXEL_BLUR / stats.pixel_voxels**2, 0)
        self.taps = backend.asarray(gaussian_taps(self.voxel_blur))

        some = int(np.clip(SAMPLE_PIXELS / math.prod(geometry.detector_shape), 4, len(geometry) + 4))
        self.sample = slice(0, len(geometry), -(-len(geometry) // some))
        integrals, self.sample_photons, variance, predicted = self._linearise(self.sample)
        self.sample_residual = integrals - self._splat(self.light[:10], self.sample)[:, 0]
        rays, across = (predicted, self.sample_photons, variance), stats.width_voxels * grid.voxel_mm
        self.noise = VolumeNoise.of([rays], stats.bulk_per_mm, stats.noise, across, geometry, grid)
        self.sample_shadow = predicted >= self.noise.shadow_from

        self.integrals, self.weights = (backend.xp.empty(stats.scan.projections.shape, backend.dtype) for _ in range(2))
        for views in batches(geometry, backend.batch_pixels):
            self.integrals[views], _, variance, _ = self._linearise(views)
            self.weights[views] = self.noise.weights(variance)

        self.volume = self.ahead = self.start
        self.dual = backend.xp.zeros((3, *(length + 1 for length in grid.shape)), backend.dtype)
        self.step, self.pace, self.least, self.excess = 0, 1.0, math.inf, LARGEST_EXCESS
        self.hardened: Array = 0  # the volume that the rays were last made monochromatic with

    def state(self) -> State:
        names = "volume", "ahead", "dual", "step", "pace", "least", "excess", "hardened"
        return {name: getattr(self, name) for name in names}

    def restore(self, state: State) -> None:
        for name, value in state.items():
            setattr(self, name, self.backend.asarray(value) if isinstance(value, np.ndarray) else value)
        if not isinstance(self.hardened, int):
            self._reharden()

    def _splat(self, table: Array, views: slice) -> Array:
        """Line integrals with the scanner's blur."""
        shape = self.stats.scan.geometry.detector_shape
        return self.backend.project(table, self.cameras[views], shape, PIXEL_BLUR + self.blur)

    def _projection(self, volume: Array) -> Callable[[slice], Array]:
        """The same of voxels."""
        project = self.projector.of(volume)

        def blurred(views: slice) -> Array:
            images = project(views)
            for axis in (1, 2) if self.voxel_blur else ():
                images = self.backend.ndimage.correlate1d(images, self.taps, axis, mode="nearest")
            return images

        return blurred

    def _linearise(self, views: slice, hardening: Sequence[Callable[[slice], Array]] = ()) -> tuple[Array, ...]:
        """The line integrals of all but the dense Gaussians, their variance from photons and in all, and the model.

        `hardening` gives the channels after the first, to stand in for those of the light Gaussians.
        """
        stats, measured = self.stats, self.backend.asarray(self.stats.scan.projections[views])
        expected = self.model(
            self.backend.project(self.table, self.fine_cameras[views], self.model.rays.detector_shape)
        )
        light, slopes = self._splat(self.light[: 10 + len(hardening)], views), expected.slopes()
        residual = measured - expected.pixels
        for channel, project in enumerate(hardening, 1):
            residual -= REHARDEN_BY * slopes[:, channel] * (project(views) - light[:, channel])
        metal = self._splat(self.dense[:10], views)[:, 0]
        variances = ray_variances(measured, slopes[:, 0], metal, stats.noise, stats.ceiling)
        return light[:, 0] + residual / slopes[:, 0], *variances, expected.pixels

    def _reharden(self) -> None:
        """Make the rays monochromatic again, with the voxels of `hardened` in the place of the light Gaussians."""
        weights = self.materials.voxel_weights(self.hardened + self.metal)
        hardening = [self._projection(self.hardened * weight) for weight in weights]
        for views in batches(self.stats.scan.geometry, self.backend.batch_pixels):
            self.integrals[views] = self._linearise(views, hardening)[0]

    def _window(self, views: float) -> Window:
        """The noise's window, with no more of any frequency than `views` can correct."""

        def window(per_pixel: np.ndarray) -> np.ndarray:
            per_voxel = per_pixel / self.noise.pitch
            response = (np.sinc(np.minimum(per_voxel, 0.6)) * np.sinc(per_pixel)) ** 2
            gain = np.pi * per_voxel * self.stats.width_voxels / views * response
            return self.noise.window(per_pixel) / np.maximum(gain / LARGEST_GAIN, 1)

        return window

    def _streaks(self) -> float:
        """The share of the shadow's rays that weigh little, times the Gaussians' squared residual there over noise."""
        weights = self.weights[self.sample]
        doubtful = self.sample_shadow & (weights > 0) & (weights < HALF_WEIGHT)
        squares = (self.sample_residual**2 / self.sample_photons)[doubtful]
        return (
            len(squares) / int(self.sample_shadow.sum()) * float(self.backend.xp.median(squares)) if len(squares) else 0
        )

    def _excess(self, project: Callable[[slice], Array]) -> float:
        """The variance of the residual over that of the noise, in a few of the sampled views."""
        few, noise = slice(0, self.sample.stop, FEWER * self.sample.step), self.stats.noise
        believed = self.sample_shadow[::FEWER] & (self.weights[few] > HALF_WEIGHT)
        squares = ((self.integrals[few] - project(few)) ** 2 / self.sample_photons[::FEWER])[believed]
        typical = float(self.backend.xp.median(squares)) / MEDIAN_OF_SQUARES if len(squares) else 1.0
        return typical * (noise.broad / noise.pixel) ** 2

    def _residual(self, project: Callable[[slice], Array]) -> Callable[[slice], Array]:
        blur = undone_at_once(self.voxel_blur, self.stats.noise)
        return lambda views: sharpened(self.weights[views] * (self.integrals[views] - project(views)), blur)

    def run(self) -> Iterator[float]:
        """Go on to the end. After each step it yields how far it is, and `state` may be taken."""
        backend, stats, settings, noise = self.backend, self.stats, self.settings, self.noise.of_fdk
        geometry, grid = stats.scan.geometry, stats.grid
        views = Orbit.of(geometry).views_of_a_point()
        subsets = int(np.clip(views / (VIEWS_PER_VOXEL * stats.width_voxels), 1, 8))
        backproject = FilteredBackprojector(geometry, grid, backend, self._window(views / subsets), extend=False)
        passed = min(views / (0.9 * stats.width_voxels), 1) ** 0.5  # with few views, the window holds noise back too
        strength = max(STRENGTH * settings.smoothing, 1e-6) * noise * passed
        edge = EDGE * noise * (stats.noise.broad / stats.noise.pixel) ** 2  # deblurring raises the steps of noise
        annealing = min(ANNEALING * self._streaks(), MOST_ANNEALING)
        steps = math.ceil(settings.detail_passes * max(subsets, 2))
        air = AIR * settings.smoothing * noise / (1 + ((self.start + self.metal) / noise) ** 2)

        for step in range(self.step, steps):
            if len(self.dense) > 10 and settings.detail_passes >= 3 and step == round(REHARDEN_AT * steps):
                self.hardened, self.least = self.volume, math.inf
                self._reharden()
            project = self._projection(self.ahead)
            self.excess = min(self.excess, self._excess(project) / USUAL_EXCESS)
            correction = subsets * backproject(self._residual(project), step % subsets, subsets)
            size = float((correction * correction).sum())
            if size > 2 * self.least:  # on an unusual trajectory FDK can overshoot
                self.pace, self.least = self.pace / 2, math.inf
            self.least = min(self.least, size)
            rate = self.pace * max(1 + annealing * (1 - (step + 1) / steps) ** 3, self.excess)
            noisy = self.ahead + self.metal + self.pace * correction - rate * air
            better = backend.denoise(noisy, self.dual, rate * strength, edge, DUAL_STEPS) - self.metal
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
        model, weights = self._projection(volume)(self.sample), self.weights[self.sample]
        residual, believed = self.integrals[self.sample] - model, (weights > HALF_WEIGHT) & self.sample_shadow
        sharp = sharpness(residual, model, self.sample_photons, believed)
        volume = without_ringing(volume, sharp, self.backend)
        if share := gaussians_share(residual, self.sample_residual, weights):
            means = voxel_means(self.light[:10], self.stats.grid, self.backend)[0] if sharp else self.start
            volume += share * (self.start + sharp * (means - self.start) - volume)
        return volume
