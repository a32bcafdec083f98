"""The whole method, stage by stage: survey, first Gaussians, the fit, the detail pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from cbct_splat.arrays import to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.fit.detail import DetailPass, dense_share
from cbct_splat.fit.domain import resampled
from cbct_splat.fit.initialise import automatic_count, draw_gaussians
from cbct_splat.fit.loop import fit_gaussians
from cbct_splat.fit.material import material_rule
from cbct_splat.fit.survey import survey
from cbct_splat.gaussians import Gaussians, portion, voxel_means
from cbct_splat.grid import Grid
from cbct_splat.model import Model
from cbct_splat.physics.materials import Material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.result import Result
from cbct_splat.scan import Scan
from cbct_splat.settings import Settings

FIT_SHARE = 0.6  # of the time, for the progress bar


def splat(
    scan: Scan,
    spectrum: Spectrum,
    grid: Grid,
    named: Sequence[Material],
    settings: Settings,
    backend: Backend,
    progress: Callable[[float], object],
) -> Result:
    xp, rng = backend.xp, np.random.default_rng(settings.seed)
    found, first = survey(scan, grid, spectrum.mean_kev if len(spectrum.weights) > 1 else None, backend)
    count = settings.gaussians or automatic_count(found, settings.effort)
    table = draw_gaussians(first, found, count, rng, backend)
    del first
    materials = material_rule(named, spectrum, count, found, settings, backend)
    table = xp.concatenate([table, xp.zeros((len(materials.channels), count), backend.dtype)])

    share = FIT_SHARE if settings.detail_passes else 1.0
    table, history = fit_gaussians(table, materials, found, settings, rng, backend, lambda done: progress(done * share))

    kept = dense_share(table, found, backend) if settings.detail_passes else xp.ones_like(table[9])
    volume = voxel_means(portion(table, kept)[:10], grid, backend)[0]
    if settings.detail_passes:
        detail = DetailPass(found, table, kept, materials.beam, backend)
        rest = detail.run(settings, materials.voxel_weights, lambda done: progress(share + done * (1 - share)))
        volume = xp.maximum(volume + resampled(rest, found.grid, grid, backend), 0)

    gaussians = Gaussians.from_table(to_host(table), materials.u())
    model = Model(gaussians, materials.curve, materials.tie(), to_host(kept), settings.material != "free")
    estimates = {"noise_in_air": found.noise, "bulk_per_mm": found.bulk_per_mm}
    return Result(
        to_host(volume).astype(np.float32), grid, spectrum.mean_kev, spectrum, model, history, {"estimates": estimates}
    )
