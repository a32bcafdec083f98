"""The fit of the Gaussians to the rays."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np

from cbct_splat.arrays import Array
from cbct_splat.fit.adam import GaussianAdam, Schedule
from cbct_splat.fit.densify import densify
from cbct_splat.fit.material import FreeMaterial
from cbct_splat.fit.objective import Objective

REPORT_EVERY = 40  # steps between reads of the loss, which are the only times that the host waits for the device
PRUNED_SHARE = 0.04  # of the Gaussians at each densification
DENSIFY_UNTIL, TIE_UNTIL = 0.6, 0.8  # shares of the steps
NARROWEST_PIXELS = 0.09
WIDEST_OF_DISTANCE = 0.025  # from the source, which keeps the linearised footprint within 2% of the exact one


def fit_gaussians(
    table: Array, materials: FreeMaterial, objective: Objective, rng: np.random.Generator, progress: Callable[[float], None]
) -> tuple[Array, dict[str, np.ndarray]]:
    """The fitted table, and the history of the fit: step, mean loss of a pixel, Gaussians and seconds."""
    settings, backend, geometry, grid = objective.settings, objective.backend, objective.rays.geometry, objective.grid
    narrowest = NARROWEST_PIXELS * float(geometry.pixel_at(grid.centre_mm).min())
    distance = float(np.linalg.norm(geometry.sources - grid.centre_mm, axis=1).min())
    widest = max(min(WIDEST_OF_DISTANCE * distance, 0.1 * float(grid.size_mm.max())), 4 * narrowest)
    adam, schedule = GaussianAdam(table.shape[1], (narrowest, widest), settings, backend), Schedule(settings)
    batches = max(len(geometry) // settings.views_per_step, 1)
    first_count, polychromatic = table.shape[1], len(table) > 10
    history, losses, by_channel, start, step = [], [], 0, time.perf_counter(), 0

    while step < schedule.steps:
        views = slice(step % batches * len(geometry) // batches, (step % batches + 1) * len(geometry) // batches)
        loss, gradient = objective(table, views, rng)
        pace = schedule.pace(step)
        adam.step(table, gradient, pace)
        losses.append(loss)
        step += 1

        if polychromatic and step > REPORT_EVERY:  # the material waits until the Gaussians are roughly in place
            by_channel = by_channel + gradient[10:]
            if step % materials.update_every == 0:
                materials.update(table, by_channel, settings.material_rate * pace**0.5)
                by_channel = 0
        if settings.densify_every and step % settings.densify_every == 0 and step < DENSIFY_UNTIL * schedule.steps:
            grown = min((step + settings.densify_every) / (DENSIFY_UNTIL * schedule.steps), 1)
            count, target = table.shape[1], round(first_count * ((settings.final_gaussians or first_count) / first_count) ** grown)
            prune = max(int(PRUNED_SHARE * count), count - target)
            table, origins = densify(table, adam.strain(table), prune, max(target - count + prune, 0))
            adam.follow(origins)
            materials.follow(origins)
            by_channel = 0
        if step % REPORT_EVERY == 0 or step == schedule.steps:
            mean = float(backend.xp.concatenate(losses).mean()) / math.prod(geometry.detector_shape)
            history.append((step, mean, table.shape[1], time.perf_counter() - start))
            schedule.report(step, mean)
            losses.clear()
            if polychromatic and step < TIE_UNTIL * schedule.steps:
                materials.refresh(table)
        progress(step / schedule.steps)

    if not polychromatic:
        materials.refresh(table)
    return table, {name: np.array(column) for name, column in zip(("step", "loss", "gaussians", "seconds"), zip(*history, strict=True), strict=True)}
