"""The whole method, stage by stage: statistics, first Gaussians, the fit with calibration, the voxel refinement."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbct_splat.arrays import to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.disk.checkpoint import Checkpoint, State
from cbct_splat.geometry.grid import Grid, resampled
from cbct_splat.messages import warn
from cbct_splat.model import Model
from cbct_splat.operators.gaussians import Gaussians, portion, voxel_means
from cbct_splat.physics.materials import Material
from cbct_splat.recon.calibration import refined
from cbct_splat.recon.calibration.blur import BlurSearch
from cbct_splat.recon.calibration.contents import Contents
from cbct_splat.recon.calibration.first import as_noise_shows, as_stated
from cbct_splat.recon.calibration.voltage import voltage_doubt
from cbct_splat.recon.gaussians.fit import GaussianFit, dense_share
from cbct_splat.recon.gaussians.initialise import automatic_count, draw_gaussians
from cbct_splat.recon.gaussians.material import material_rule
from cbct_splat.recon.gaussians.opaque import OpaqueParts
from cbct_splat.recon.starvation import LostRays, warn_of_guesses
from cbct_splat.recon.statistics import scan_statistics
from cbct_splat.recon.voxels.refinement import VoxelRefinement
from cbct_splat.result import Result
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.noise import Noise
from cbct_splat.scanner.scan import Scan
from cbct_splat.settings import Settings

FIT_SHARE = 0.6  # of the time, for the progress bar
MOST_ROUNDS = 4  # of calibration
FRESH_START = 0.1  # a calibration that changes the line integrals by more outdates the statistics and the first FDK
CATCHING_UP = 40  # steps, in which the Gaussians follow a smaller change
BLUR_UNTIL = 0.75  # of the steps: after this the Gaussians are too cold to follow


@dataclass(frozen=True)
class Splat:
    """The method, for one scan and grid."""

    scan: Scan
    grid: Grid
    named: Sequence[Material]
    settings: Settings
    backend: Backend
    checkpoint: Checkpoint
    progress: Callable[[float], object]

    def run(self, calibration: Calibration, known: bool, whole_object: bool) -> Result:
        """A `known` calibration is kept. With `whole_object`, the grid grows to hold all that the rays cross."""
        settings, backend = self.settings, self.backend
        fit = self._fitted(calibration, known, Noise.of(self.scan))
        table, stats, materials, calibration = fit.table, fit.stats, fit.materials, fit.calibration
        grid = stats.grid if whole_object else self.grid

        kept = dense_share(table, stats, backend) if settings.detail_passes else backend.xp.ones_like(table[9])
        if settings.detail_passes:
            detail = VoxelRefinement(fit, kept)
            detail.restore(self.checkpoint.restore("detail"))
            for done in detail.run():
                self.checkpoint.keep("detail", detail.state)
                self.progress(FIT_SHARE + done * (1 - FIT_SHARE))
            self.checkpoint.withdraw()
            rest = resampled(detail.finished(), stats.grid, grid)
            del detail
        volume = voxel_means(portion(table, kept)[:10], grid, backend)[0]
        volume = backend.xp.maximum(volume + rest, 0) if settings.detail_passes else volume

        gaussians = Gaussians.from_table(to_host(table), materials.u())
        model = Model(gaussians, materials.curve, materials.tie(), to_host(kept), settings.material != "free")
        estimates = {
            "noise_in_air": stats.noise.pixel,
            "bulk_per_mm": stats.bulk_per_mm,
            "dense_per_mm": stats.dense_per_mm,
        }
        lost = LostRays.of(self.scan, calibration, stats.ceiling, backend)
        filled_mm3 = fit.opaque.filled_mm3 if fit.opaque else 0.0
        estimates |= warn_of_guesses(lost, volume, grid, stats.bulk_per_mm, filled_mm3, backend)
        info: dict[str, Any] = {"estimates": estimates, "calibration": calibration.summary()}
        contents = Contents.of(fit) if settings.calibrates else None
        if contents and (doubt := voltage_doubt(calibration, contents, self.named)):
            warn(doubt)
            info["doubt"] = doubt
        energy, spectrum = (None, None) if calibration.blind else (calibration.energy_kev, calibration.stated)
        volume = to_host(volume).astype(np.float32)
        return Result(volume, grid, energy, spectrum, model, fit.history, info, calibration=calibration)

    def _started(self, calibration: Calibration, noise: Noise) -> GaussianFit:
        settings, backend = self.settings, self.backend
        stats, first = scan_statistics(self.scan, self.grid, noise, calibration, backend)
        count = settings.gaussians or automatic_count(stats, settings.effort)
        table = draw_gaussians(first, stats, count, np.random.default_rng(settings.seed), backend)
        materials = material_rule(self.named, calibration, count, stats, settings, backend)
        table = backend.xp.concatenate([table, backend.xp.zeros((len(materials.channels), count), backend.dtype)])
        levels = [float(each.per_mm(calibration.energy_kev)) for each in self.named]
        opaque = OpaqueParts.of(first, stats, calibration, levels, backend)
        return GaussianFit(table, materials, opaque, stats, calibration, settings, backend)

    def _fitted(self, given: Calibration, known: bool, noise: Noise) -> GaussianFit:
        """The Gaussians and the scanner's numbers are fitted in turns, while the pace is hot."""
        searches, saved = self.settings.calibrates and not known, self.checkpoint.restore("fit")
        start = as_stated(as_noise_shows(given, self.scan, noise) if searches else given, self.scan)
        start = given.with_numbers(saved["start"].tolist()) if saved else start
        rounds, blur = saved.get("rounds", MOST_ROUNDS * self.settings.calibrates), BlurSearch(saved.get("pace", 0.0))
        fit = self._started(start, noise)
        if saved:
            fit.restore(saved)
            fit.recalibrate(given.with_numbers(saved["now"].tolist()))

        def state() -> State:
            own = {"start": start.numbers(), "now": fit.calibration.numbers(), "rounds": rounds, "pace": blur.pace}
            return fit.state() | own

        while True:
            for done in fit.run(hot_only=rounds > 0):
                if searches and self.scan.detector.blur_mm is None and done < BLUR_UNTIL:
                    blur.step(fit)
                self.checkpoint.keep("fit", state)
                self.progress(done * (FIT_SHARE if self.settings.detail_passes else 1))
            if not rounds:
                return fit
            better, change = refined(fit, known, self.named)
            rounds = rounds - 1 if change else 0
            if change > FRESH_START:
                del fit
                start, fit = better, self._started(better, noise)
            else:
                fit.recalibrate(better)
                fit.schedule.prolong(CATCHING_UP if change else 0)
