"""The whole method, stage by stage: FDK, first Gaussians, the fit, the detail pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbct_splat.analytic.fdk import fdk_volume
from cbct_splat.arrays import to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.errors import InputError
from cbct_splat.fit.detail import DetailPass, dense_share, portion
from cbct_splat.fit.domain import matched_to, resampled, working_grid
from cbct_splat.fit.initialise import automatic_count, draw_gaussians, typical_attenuation
from cbct_splat.fit.loop import fit_gaussians
from cbct_splat.fit.material import FreeMaterial, TiedMaterial, curve_for
from cbct_splat.fit.objective import Objective
from cbct_splat.fit.rays import Rays, estimate_noise
from cbct_splat.gaussians import Gaussians, voxel_means
from cbct_splat.grid import Grid
from cbct_splat.model import Model
from cbct_splat.physics.materials import Material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.scan import Scan
from cbct_splat.settings import MAX_GAUSSIANS, Settings

FIT_SHARE = 0.55  # of the time, for the progress bar


@dataclass(frozen=True)
class Fitted:
    volume: np.ndarray
    model: Model
    history: dict[str, np.ndarray]
    estimates: dict[str, Any]


def splat(
    scan: Scan, spectrum: Spectrum, grid: Grid, named: Sequence[Material], settings: Settings, backend: Backend,
    progress: Callable[[float], None],
) -> Fitted:  # fmt: skip
    xp, rng = backend.xp, np.random.default_rng(settings.seed)
    scan = matched_to(scan, grid)
    noise = estimate_noise(scan)
    work = working_grid(scan, grid, noise, backend)
    pitch = float(scan.geometry.pixel_at(grid.centre_mm).min()) / work.voxel_mm
    first = fdk_volume(scan, work, backend, lambda frequency: np.exp(-2 * (np.pi * 0.7 * frequency / pitch) ** 2))
    first = backend.ndimage.gaussian_filter1d(first, 0.6, axis=0, mode="nearest")
    bulk = typical_attenuation(first)
    if not bulk:
        raise InputError("the scan shows no object: the projections must be -log(I / I0), above zero behind the sample")

    curve = curve_for(named, bulk, spectrum.mean_kev, settings.material)
    lines = curve.lines(spectrum, settings.energies, settings.uniform_energies)
    channels, beam = curve.channels(lines, settings.channel_tolerance)
    count = settings.gaussians or min(max(round(automatic_count(first, bulk) * settings.effort), 50), MAX_GAUSSIANS)
    table = draw_gaussians(first, bulk, work, count, rng, backend)
    table = xp.concatenate([table, xp.zeros((channels.shape[1] - 1, count), backend.dtype)])
    if settings.material == "free":
        materials = FreeMaterial(curve, channels, count, backend)
    else:
        materials = TiedMaterial(curve, channels, bool(named), settings.material == "fitted", work, backend)
    materials.refresh(table)

    share_of_time = FIT_SHARE if settings.detail_passes else 1.0
    objective = Objective(Rays.of(scan, noise, settings.ray_weights, backend), backend.asarray(beam), work, settings, backend)
    table, history = fit_gaussians(table, materials, objective, rng, lambda done: progress(done * share_of_time))
    del objective, first  # the detail pass needs their memory

    kept = dense_share(table, work, bulk, backend) if settings.detail_passes else xp.ones_like(table[9])
    volume = voxel_means(portion(table, kept), grid, backend)[0]
    if settings.detail_passes:
        detail = DetailPass(scan, work, noise, settings, backend)
        rest = detail(table, kept, backend.asarray(beam), lambda done: progress(FIT_SHARE + done * (1 - FIT_SHARE)))
        volume = xp.maximum(volume + resampled(rest, work, grid, backend), 0)

    model = Model(Gaussians.from_table(to_host(table), materials.u()), curve, to_host(kept))
    estimates = {"noise": noise, "bulk_per_mm": bulk}
    if isinstance(materials, TiedMaterial): estimates["knots"] = to_host(materials.knots).round(2).tolist()
    return Fitted(to_host(volume).astype(np.float32), model, history, estimates)
