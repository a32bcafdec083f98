"""The whole method, stage by stage: stats, first Gaussians, calibration, the fit, the voxel refinement."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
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
from cbct_splat.recon.calibration.contents import Contents
from cbct_splat.recon.calibration.voltage import voltage_doubt
from cbct_splat.recon.gaussians.fit import GaussianFit
from cbct_splat.recon.gaussians.initialise import automatic_count, draw_gaussians
from cbct_splat.recon.gaussians.material import material_rule
from cbct_splat.recon.gaussians.opaque import OpaqueParts
from cbct_splat.recon.starvation import LostRays, warn_of_guesses
from cbct_splat.recon.statistics import scan_statistics
from cbct_splat.recon.voxels.refinement import VoxelRefinement, dense_share
from cbct_splat.result import Result
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scan import Scan
from cbct_splat.scanner.scatter import Scatter
from cbct_splat.settings import Settings

FIT_SHARE = 0.6  # of the time, for the progress bar
MOST_ROUNDS = 4  # of calibration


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
        fit, calibration = self._fitted(calibration, known)
        table, found, materials = fit.table, fit.stats, fit.materials
        grid = found.grid if whole_object else self.grid

        kept = dense_share(table, found, backend) if settings.detail_passes else backend.xp.ones_like(table[9])
        if settings.detail_passes:
            detail = VoxelRefinement(found, table, kept, materials, settings, backend)
            detail.restore(self.checkpoint.restore("detail"))
            for done in detail.run():
                self.checkpoint.keep("detail", detail.state)
                self.progress(FIT_SHARE + done * (1 - FIT_SHARE))
            self.checkpoint.withdraw()
            rest = resampled(detail.finished(), found.grid, grid)
            del detail
        volume = voxel_means(portion(table, kept)[:10], grid, backend)[0]
        volume = backend.xp.maximum(volume + rest, 0) if settings.detail_passes else volume

        gaussians = Gaussians.from_table(to_host(table), materials.u())
        model = Model(gaussians, materials.curve, materials.tie(), to_host(kept), settings.material != "free")
        estimates = {"noise_in_air": found.noise, "bulk_per_mm": found.bulk_per_mm, "dense_per_mm": found.dense_per_mm}
        lost = LostRays.of(self.scan, calibration.scatter, found.ceiling, backend)
        filled_mm3 = fit.opaque.filled_mm3 if fit.opaque else 0.0
        estimates |= warn_of_guesses(lost, volume, grid, found.bulk_per_mm, filled_mm3, backend)
        info: dict[str, Any] = {"estimates": estimates, "calibration": calibration.summary()}
        contents = Contents.of(table, found, materials.prior, backend) if settings.calibrates else None
        if contents and (doubt := voltage_doubt(calibration, contents, self.named)):
            warn(doubt)
            info["doubt"] = doubt
        energy, spectrum = (None, None) if calibration.blind else (calibration.energy_kev, calibration.stated)
        volume = to_host(volume).astype(np.float32)
        return Result(volume, grid, energy, spectrum, model, fit.history, info, calibration=calibration)

    def _started(self, calibration: Calibration) -> GaussianFit:
        settings, backend = self.settings, self.backend
        found, first = scan_statistics(self.scan, self.grid, calibration, backend)
        count = settings.gaussians or automatic_count(found, settings.effort)
        table = draw_gaussians(first, found, count, np.random.default_rng(settings.seed), backend)
        materials = material_rule(self.named, calibration, count, found, settings, backend)
        table = backend.xp.concatenate([table, backend.xp.zeros((len(materials.channels), count), backend.dtype)])
        levels = [float(each.per_mm(calibration.energy_kev)) for each in self.named]
        return GaussianFit(table, materials, OpaqueParts.of(first, found, levels, backend), found, settings, backend)

    def _fitted(self, calibration: Calibration, known: bool) -> tuple[GaussianFit, Calibration]:
        """The Gaussians and the beam are fitted in turns. A new beam starts the Gaussians afresh."""
        saved, rounds = self.checkpoint.restore("fit"), MOST_ROUNDS * self.settings.calibrates
        if saved:
            filter_mm, tilt, stretch, *scatter = saved["beam"].tolist()
            calibration = replace(
                calibration, filter_mm=filter_mm, tilt=tilt, stretch=stretch, scatter=Scatter(*scatter)
            )
            rounds = saved["rounds"]
        fit = self._started(calibration)
        fit.restore(saved)

        def state() -> State:
            beam = [calibration.filter_mm, calibration.tilt, calibration.stretch, *astuple(calibration.scatter)]
            return fit.state() | {"beam": beam, "rounds": rounds}

        while True:
            for done in fit.run(hot_only=rounds > 0):
                self.checkpoint.keep("fit", state)
                self.progress(done * (FIT_SHARE if self.settings.detail_passes else 1))
            if not rounds:
                return fit, calibration
            better = refined(calibration, known, self.scan, fit, self.named)
            rounds = 0 if better is calibration else rounds - 1
            if better is not calibration:
                del fit
                calibration, fit = better, self._started(better)
