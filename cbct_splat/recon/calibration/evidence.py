"""A sample of the scan, and how badly a trial beam explains it.

Each ray is made monochromatic with the trial beam and with the mix of materials that the Gaussians put on it. The
result should pass three tests: views agree with each other, air is even, and a solid of one material is uniform.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import ndimage

from cbct_splat.arrays import Array, to_host
from cbct_splat.backends.protocol import PIXEL_BLUR
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.operators.forward import Attenuation, Beam
from cbct_splat.operators.voxels import VoxelProjector
from cbct_splat.physics.curve import relative_attenuation
from cbct_splat.physics.materials import SOFTEST, material
from cbct_splat.recon.calibration.consistency import consistency_conditions
from cbct_splat.recon.calibration.contents import Contents
from cbct_splat.recon.gaussians.fit import GaussianFit
from cbct_splat.recon.gaussians.rays import squared_steps
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scan import bin_means
from cbct_splat.scanner.scatter import Scatter

VIEW_PIXELS = 128**2  # a sampled view is binned to about this
EDGE_ERROR, SUM_ERROR, AIR_ERROR = 0.03, 3e-4, 2e-4  # of a pixel for each unit of step; of a sum, relative; of air
SOLID_ERROR = 0.005  # of a ray through a uniform solid, relative
UNBLURRING = 1.5  # times what the Gaussians tell, as their edges are softer than the object's
AIR_BLOCK = 4  # cells a side


class Evidence:
    """`uniform` says that the bulk of the object is one solid material."""

    def __init__(self, fit: GaussianFit, contents: Contents, uniform: bool, views: int) -> None:
        scan, stats, backend = fit.stats.scan, fit.stats, fit.backend
        curve, tie = fit.materials.curve, fit.materials.prior
        orbit, rng = Orbit.of(scan.geometry), np.random.default_rng(0)
        planes, views = 80 * views, views * (3 if min(scan.geometry.detector_shape) < 8 else 1)
        scan = scan[np.argsort(orbit.angles)[np.unique(np.arange(views) * len(orbit.angles) // views)]]
        factor = max(round((scan.projections[0].size / VIEW_PIXELS) ** 0.5), 1)
        scan, noise = scan.binned(factor), stats.noise.binned(factor).broad
        self.backend, self.curve, self.geometry = backend, curve, scan.geometry
        self.measured, self.sideways = backend.asarray(scan.projections), orbit.is_sideways
        self._primary: tuple[object, Array] = None, None
        self.shares = curve.shares_at(np.interp(tie.hardness[contents.knots], curve.hardness(), curve.u))

        cameras, shape = backend.asarray(scan.geometry.cameras()), scan.geometry.detector_shape
        blur = PIXEL_BLUR + (fit.calibration.blur_mm / float(np.mean(scan.geometry.pitch_mm))) ** 2
        self.unblurring: Array = 0  # views agree on blurred line integrals, but the scanner blurs intensities
        if fit.calibration.blur_mm:
            model = fit.forward_model(scan.geometry, 1).with_calibration(replace(fit.calibration, scatter=Scatter()))
            self.unblurring = model.attenuate(backend.project(fit.table, cameras, shape, blur))[0]
            self.unblurring -= model(backend.project(fit.table, cameras, shape)).pixels

        paths = backend.project(contents.table, cameras, shape, blur)
        paths, dense = paths[:, :-1], self._cells(paths[:, -1])
        paths[:, 0] += 1e-3
        self.integrals = paths.sum(axis=1)
        self.mix = paths / self.integrals[:, None]
        self.variance = (
            noise**2 * backend.xp.exp(backend.xp.minimum(self.measured, 20))
            + EDGE_ERROR**2 * squared_steps(self.measured)
            + (self.measured >= stats.ceiling)
        )

        level = ndimage.uniform_filter(self._cells(self.measured), (1, 3, 3))
        self.darkest = float(np.exp(-np.quantile(level, 0.99)))
        cells = scan.geometry.binned(2).transposed() if self.sideways else scan.geometry.binned(2)
        self.shadow = level > np.quantile(level, 0.02).clip(None, 0.02) + max(0.02, 2 * noise)
        points = to_host(contents.table[:3, rng.integers(contents.table.shape[1], size=planes)]).T
        self.pairs = consistency_conditions(cells, self.shadow, points, rng)
        self.squares, self.lengths = self.pairs.power(2), abs(self.pairs) @ self.shadow.ravel() / 2
        self.crosses_metal = abs(self.pairs) @ (dense > 0.03).ravel() > 0
        self.air = ~ndimage.maximum_filter(self.shadow, (1, 3, 3))
        shares = bin_means(self.air * 1.0, AIR_BLOCK)
        self.air_blocks = shares >= 0.5
        shares = shares[self.air_blocks]
        self.air_error = shares * np.hypot(noise / 2 / AIR_BLOCK / shares**0.5, AIR_ERROR)

        self.solids, self.first_errors = np.zeros((0, 3)), dict[str, tuple[np.ndarray, float]]()
        self.skin = 0.0  # the share of the solid that lies within a voxel of its surface
        if uniform:  # the projections of the solid, of the skin by which its surface may be off, and of denser parts
            relative = contents.volume / stats.bulk_per_mm
            dense, solid = (backend.xp.clip(each, 0, 1) for each in (relative - 2, (relative - 0.35) / 0.3))
            smooth = backend.ndimage.uniform_filter(solid, 3, mode="nearest")
            parts = (1 - dense) * solid, 4 * smooth * (1 - smooth), dense * contents.volume
            self.skin = float(parts[1].sum()) / (float(solid.sum()) + 1e-9)
            project = VoxelProjector(scan.geometry, stats.grid, backend).of
            self.solids = np.column_stack([self._cells(project(part)(slice(None)))[self.shadow] for part in parts])

    def _cells(self, images: Array) -> np.ndarray:
        """Means of 2 x 2 pixels, upright, and blurred along the axis so that planes can be read between rows."""
        cells = to_host(bin_means(images, 2))
        return ndimage.correlate1d(cells.transpose(0, 2, 1) if self.sideways else cells, [0.25, 0.5, 0.25], 1)

    def linearised(self, trial: Calibration, factors: np.ndarray, steps: int) -> tuple[Array, Array, Array]:
        """Each line integral after Newton `steps`, its variance, and -log T without scatter.

        The first of the `factors` is on the unblurring. By the others, each material is so many times as far from the
        softest solid as its knot is.
        """
        unblurring, hardening = factors[0], factors[1:]
        backend, lines = self.backend, self.curve.lines(trial.spectrum, 7)
        curves = relative_attenuation([*self.curve.basis, material(SOFTEST)], lines.energies_kev, self.curve.energy_kev)
        curves = np.maximum(
            curves[-1] + hardening[:, None] * (self.shares @ curves[:-1] - curves[-1]), 0.1 * curves[-1]
        )
        beam = Beam(lines.energies_kev, np.column_stack([np.log(lines.weights), curves.T]))
        attenuate, integrals = Attenuation(self.geometry.detector_shape, trial, beam, backend), self.integrals
        if self._primary[0] != (key := (trial.scatter, trial.heel_down_mm, trial.heel_across_mm, trial.bowtie_mm)):
            self._primary = key, trial.without_scatter(self.measured, self.geometry)
        primary = self._primary[1]
        wanted = primary + float(UNBLURRING * unblurring) * self.unblurring
        for _ in range(steps):
            predicted, slopes = attenuate(self.mix * integrals[:, None])
            slope = (slopes * self.mix).sum(axis=1)
            integrals = backend.xp.clip(integrals + (wanted - predicted) / slope, -100, 1e4)
        if trial.scatter:
            slope *= backend.xp.exp(backend.xp.minimum(self.measured - primary, 5))
        return integrals, self.variance / slope**2, primary

    def air_level(self, images: Array) -> float:
        return float(self._cells(images)[self.air].mean()) if self.air.any() else 0.0

    def misfits(self, integrals: Array, variance: Array, primary: Array) -> tuple[list[np.ndarray], float]:
        """The residuals over their expected errors, and the uniform solid's attenuation.

        They are those of planes that cross metal, of the other planes, of air and of the solid.
        """
        cells, light, variance = self._cells(integrals), self._cells(primary), self._cells(variance) / 10
        for each in (cells, light):
            each -= ((each * self.air).sum(axis=(1, 2)) / (self.air.sum(axis=(1, 2)) + 3))[:, None, None]
        typical = float(cells[self.shadow].mean()) if self.shadow.any() else 1.0
        air = bin_means(light * self.air, AIR_BLOCK)[self.air_blocks] / self.air_error
        cells, variance = cells / typical, variance / typical**2
        errors = np.sqrt(self.squares @ variance.ravel() + (SUM_ERROR * self.lengths) ** 2)
        sums, uneven, level = self._weighed("sums", self.pairs @ cells.ravel(), errors), np.zeros(0), 0.0
        if len(self.solids) > 30:
            values, errors = cells[self.shadow], np.sqrt(variance[self.shadow] + SOLID_ERROR**2)
            weighted = self.solids.T / self.first_errors.get("solid", [errors])[0] ** 2
            levels = np.linalg.lstsq(weighted @ self.solids, weighted @ values)[0]
            model, views, left = self.solids @ levels, np.nonzero(self.shadow)[0], np.zeros_like(cells)
            model *= (np.bincount(views, model * values) / (np.bincount(views, model**2) + 1e-30))[views]  # drift
            left[self.shadow] = values - model
            left = ndimage.uniform_filter(left, (1, 3, left.shape[2] // 20 | 1))  # pores and noise are no evidence
            uneven, level = self._weighed("solid", left[self.shadow], errors / 10), float(levels[0]) * typical
        return [sums[self.crosses_metal], sums[~self.crosses_metal], air, uneven[:: len(uneven) // 3000 | 1]], level

    def _weighed(self, test: str, residuals: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """The errors follow a trial's noise only as far as noise explained the first trial's residuals.

        If they never did, a trial would gain by correcting too little. If they always did, it would gain by too much.
        """
        if test not in self.first_errors:
            size = float(np.median(np.abs(residuals) / errors)) if len(errors) else 0.0
            self.first_errors[test] = errors, 1 / max(1.5 * size, 1) ** 2
        first, share = self.first_errors[test]
        return residuals / (first * (errors / first) ** share)
