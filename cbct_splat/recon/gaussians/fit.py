"""The fit of the Gaussians to the rays."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.disk.checkpoint import State
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.operators.forward import Beam, ForwardModel, subrays_for
from cbct_splat.operators.gaussians import SAMPLE_BLUR, values_under
from cbct_splat.physics.curve import relative_attenuation
from cbct_splat.recon.gaussians.adam import GaussianAdam, Schedule
from cbct_splat.recon.gaussians.densify import densify
from cbct_splat.recon.gaussians.initialise import automatic_count
from cbct_splat.recon.gaussians.material import FreeMaterial
from cbct_splat.recon.gaussians.objective import Objective
from cbct_splat.recon.gaussians.opaque import OpaqueParts
from cbct_splat.recon.gaussians.rays import Rays
from cbct_splat.recon.statistics import ScanStatistics
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.settings import Settings

HISTORY = ("step", "loss", "gaussians", "seconds")
REPORT_EVERY = 40  # steps between reads of the loss
PRUNED_SHARE = 0.04  # of the Gaussians at each densification
DENSIFY_UNTIL, TIE_UNTIL = 0.6, 0.8  # shares of the steps
NARROWEST_PIXELS = 0.25
WIDEST_OF_DISTANCE = 0.025  # from the source, which keeps the linearised footprint within 2% of the exact one


def _width_bounds(stats: ScanStatistics, count: int) -> tuple[float, float]:
    """A Gaussian costs its area, and gains little by being wider than the mean distance between two of them."""
    geometry, grid = stats.scan.geometry, stats.grid
    narrowest = NARROWEST_PIXELS * float(geometry.pixel_at(grid.centre_mm).min())
    distance = float(np.linalg.norm(geometry.sources - grid.centre_mm, axis=1).min())
    spacing = (stats.occupied_voxels / min(count, automatic_count(stats, 1))) ** (1 / stats.dimensions)
    return narrowest, max(min(WIDEST_OF_DISTANCE * distance, max(spacing, 1.5) * grid.voxel_mm), 4 * narrowest)


def dense_share(table: Array, stats: ScanStatistics, backend: Backend) -> Array:
    """How much of each Gaussian stays a Gaussian, from 0 to 1."""
    volume = backend.voxelise(table[:10], stats.grid, SAMPLE_BLUR)[0]
    around = values_under(table, volume, stats.grid, backend).mean(axis=0)
    return backend.xp.clip((around / stats.dense_per_mm - 0.7) / 0.6, 0, 1)


class GaussianFit:
    """`rows` holds the `HISTORY`. Each loss is the mean for a pixel since the row before."""

    def __init__(
        self,
        table: Array,
        materials: FreeMaterial,
        opaque: OpaqueParts | None,
        stats: ScanStatistics,
        calibration: Calibration,
        settings: Settings,
        backend: Backend,
    ) -> None:
        self.table, self.materials, self.opaque = table, materials, opaque
        self.stats, self.settings, self.backend = stats, settings, backend
        self.calibration = calibration
        self.subrays = subrays_for(stats.scan.geometry, stats.grid)
        self.first_count = table.shape[1]
        self.adam = GaussianAdam(self.first_count, _width_bounds(stats, self.first_count), settings, backend)
        effort = settings.effort if settings.gaussians is None else self.first_count / automatic_count(stats, 1)
        self.schedule, self.step, self.coarse = Schedule(settings.steps, effort), 0, settings.coarse_to_fine
        self.rows = np.zeros((0, len(HISTORY)))
        self.by_channel: Array = 0
        self._objective: Objective | None = None
        self.dense = backend.xp.zeros(self.first_count, bool)
        if not self.coarse:
            self.dense = dense_share(table, stats, backend) > 0
        materials.refresh(table)

    @property
    def history(self) -> dict[str, np.ndarray]:
        return {
            name: column.astype(float if k % 2 else int)
            for k, (name, column) in enumerate(zip(HISTORY, self.rows.T, strict=True))
        }

    def _stateful(self) -> dict[str, tuple[object, tuple[str, ...]]]:
        return {
            "fit": (self, ("table", "step", "coarse", "dense", "rows", "by_channel")),
            "adam": (self.adam, ("moments", "steps")),
            "schedule": (self.schedule, ("steps", "settled", "losses", "delay")),
            "material": (self.materials, self.materials.state),
            "material_adam": (self.materials.adam, ("moments", "steps")),
        }

    def state(self) -> State:
        return {
            f"{key}.{name}": getattr(owner, name) for key, (owner, names) in self._stateful().items() for name in names
        }

    def restore(self, state: State) -> None:
        for key, (owner, names) in self._stateful().items() if state else ():
            for name in names:
                value = state[f"{key}.{name}"]
                on_device = isinstance(value, np.ndarray) and name not in ("rows", "losses")
                setattr(owner, name, self.backend.xp.asarray(value) if on_device else value)

    def run(self, hot_only: bool = False) -> Iterator[float]:
        """Go on to the end, or while the pace is hot. Where it yields how far it is, `state` may be taken."""
        schedule, views = self.schedule, len(self.stats.scan.geometry)
        batches, losses = max(views // self.settings.views_per_step, 1), []
        start = time.perf_counter() - (self.rows[-1, 3] if len(self.rows) else 0)
        while self.step < schedule.steps and (schedule.is_hot(self.step) or not hot_only):
            if self.coarse and not schedule.is_hot(self.step):
                self._objective, self.coarse = None, False
                self.dense = dense_share(self.table, self.stats, self.backend) > 0
                self.adam.restart()
            objective, batch = self.objective, self.step % batches
            loss = self._take_step(objective, slice(batch * views // batches, (batch + 1) * views // batches))
            losses.append((loss, math.prod(objective.rays.geometry.detector_shape)))
            if self.step % REPORT_EVERY == 0 or self.step == schedule.steps:
                mean = float(self.backend.xp.concatenate([loss / pixels for loss, pixels in losses]).mean())
                self.rows = np.vstack([self.rows, (self.step, mean, self.table.shape[1], time.perf_counter() - start)])
                schedule.report(self.step, mean)
                losses.clear()
                if self.step < TIE_UNTIL * schedule.steps if len(self.table) > 10 else self.step == schedule.steps:
                    self.materials.refresh(self.table)
                yield self.step / schedule.steps

    def beam(self, calibration: Calibration) -> Beam:
        """The table of the Gaussians' channels, in any spectrum."""
        curve, settings = self.materials.curve, self.settings
        lines = curve.lines(calibration.spectrum, settings.energies, settings.uniform_energies)
        curves = relative_attenuation(curve.basis, lines.energies_kev, curve.energy_kev)
        others = np.linalg.pinv(to_host(self.materials.channels).T) @ (curve.shares @ curves - curves[0])
        return Beam(lines.energies_kev, np.column_stack([np.log(lines.weights), curves[0], others.T]))

    def forward_model(self, geometry: ConeBeam, subrays: int) -> ForwardModel:
        return ForwardModel(geometry, self.calibration, self.beam(self.calibration), self.backend, subrays)

    def recalibrate(self, calibration: Calibration) -> None:
        """Go on with other numbers for the scanner."""
        self.calibration = calibration
        if objective := self._objective:
            objective.model = self.forward_model(objective.rays.geometry, max(objective.model.factors))

    @property
    def objective(self) -> Objective:
        self._objective = self._objective or self._new_objective()
        return self._objective

    def _new_objective(self) -> Objective:
        stats, settings, backend = self.stats, self.settings, self.backend
        binning, subrays = (2 // self.subrays, 1) if self.coarse else (1, self.subrays if self.dense.any() else 1)
        rays = Rays.of(
            stats.scan.binned(binning),
            stats.noise.binned(binning).pixel,
            stats.ceiling,
            settings.ray_weights,
            subrays == 1 and not self.calibration.blur_mm,
            backend,
        )
        return Objective(rays, self.forward_model(rays.geometry, subrays), stats.grid, settings, backend, self.opaque)

    def _take_step(self, objective: Objective, views: slice) -> Array:
        settings, materials, pace = self.settings, self.materials, self.schedule.pace(self.step)
        loss, gradient = objective(self.table, self.dense, views, self.step)
        self.adam.step(self.table, gradient, pace)
        self.step += 1
        if len(self.table) > 10 and self.step > REPORT_EVERY:  # the material waits until the Gaussians are in place
            self.by_channel = self.by_channel + gradient[10:]
            if self.step % materials.update_every == 0:
                materials.update(self.table, self.by_channel, settings.material_rate * pace**0.5)
                self.by_channel = 0
        every, until = settings.densify_every, DENSIFY_UNTIL * self.schedule.steps
        if every and self.step % every == 0 and self.step < until:
            growth = (settings.final_gaussians or self.first_count) / self.first_count
            count, target = self.table.shape[1], round(self.first_count * growth ** min((self.step + every) / until, 1))
            prune = max(int(PRUNED_SHARE * count), count - target)
            self.table, origins = densify(self.table, self.adam.strain(self.table), prune, target - count + prune)
            self.adam.follow(origins)
            materials.follow(origins)
            self.dense = self.dense[origins]
            self.by_channel = 0
        return loss
