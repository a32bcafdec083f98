"""The fit of the Gaussians to the rays."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend
from cbct_splat.fit.adam import GaussianAdam, Schedule
from cbct_splat.fit.densify import densify
from cbct_splat.fit.initialise import automatic_count
from cbct_splat.fit.material import FreeMaterial
from cbct_splat.fit.objective import Objective
from cbct_splat.fit.rays import Rays
from cbct_splat.fit.survey import Survey
from cbct_splat.settings import Settings

HISTORY = ("step", "loss", "gaussians", "seconds")
REPORT_EVERY = 40  # steps between reads of the loss
PRUNED_SHARE = 0.04  # of the Gaussians at each densification
DENSIFY_UNTIL, TIE_UNTIL = 0.6, 0.8  # shares of the steps
NARROWEST_PIXELS = 0.25
WIDEST_OF_DISTANCE = 0.025  # from the source, which keeps the linearised footprint within 2% of the exact one


def _width_bounds(survey: Survey, count: int) -> tuple[float, float]:
    """A Gaussian costs its area, and gains little by being wider than the mean distance between two of them."""
    geometry, grid = survey.scan.geometry, survey.grid
    narrowest = NARROWEST_PIXELS * float(geometry.pixel_at(grid.centre_mm).min())
    distance = float(np.linalg.norm(geometry.sources - grid.centre_mm, axis=1).min())
    spacing = (
        max((survey.occupied_voxels / min(count, automatic_count(survey, 1))) ** (1 / survey.dimensions), 1.5)
        * grid.voxel_mm
    )
    return narrowest, max(min(WIDEST_OF_DISTANCE * distance, spacing), 4 * narrowest)


def fit_gaussians(
    table: Array,
    materials: FreeMaterial,
    survey: Survey,
    settings: Settings,
    rng: np.random.Generator,
    backend: Backend,
    progress: Callable[[float], object],
) -> tuple[Array, dict[str, np.ndarray]]:
    """The fitted table, and the `HISTORY` of the fit. The loss is the mean for a pixel since the entry before."""

    def binned_objective(factor: int) -> Objective:
        rays = Rays.of(survey.scan.binned(factor), survey.noise / factor, survey.ceiling, settings.ray_weights, backend)
        return Objective(rays, materials.beam, survey.grid, settings, backend)

    first_count, views, polychromatic = table.shape[1], len(survey.scan.geometry), len(table) > 10
    adam = GaussianAdam(first_count, _width_bounds(survey, first_count), settings, backend)
    effort = settings.effort if settings.gaussians is None else first_count / automatic_count(survey, 1)
    schedule = Schedule(settings.steps, effort)
    batches, coarse = max(views // settings.views_per_step, 1), settings.coarse_to_fine
    objective = binned_objective(2 if coarse else 1)
    history, losses, by_channel, start, step = [], [], 0, time.perf_counter(), 0
    materials.refresh(table)

    while step < schedule.steps:
        if coarse and not schedule.is_hot(step):
            objective, coarse = binned_objective(1), False
            adam.restart()
        loss, gradient = objective(
            table, slice(step % batches * views // batches, (step % batches + 1) * views // batches), rng
        )
        pace = schedule.pace(step)
        adam.step(table, gradient, pace)
        losses.append((loss, math.prod(objective.rays.geometry.detector_shape)))
        step += 1

        if polychromatic and step > REPORT_EVERY:  # the material waits until the Gaussians are roughly in place
            by_channel = by_channel + gradient[10:]
            if step % materials.update_every == 0:
                materials.update(table, by_channel, settings.material_rate * pace**0.5)
                by_channel = 0
        if settings.densify_every and step % settings.densify_every == 0 and step < DENSIFY_UNTIL * schedule.steps:
            grown = min((step + settings.densify_every) / (DENSIFY_UNTIL * schedule.steps), 1)
            count, target = (
                table.shape[1],
                round(first_count * ((settings.final_gaussians or first_count) / first_count) ** grown),
            )
            prune = max(int(PRUNED_SHARE * count), count - target)
            table, origins = densify(table, adam.strain(table), prune, target - count + prune)
            adam.follow(origins)
            materials.follow(origins)
            by_channel = 0
        if step % REPORT_EVERY == 0 or step == schedule.steps:
            mean = float(backend.xp.concatenate([loss / pixels for loss, pixels in losses]).mean())
            history.append((step, mean, table.shape[1], time.perf_counter() - start))
            schedule.report(step, mean)
            losses.clear()
            if polychromatic and step < TIE_UNTIL * schedule.steps:
                materials.refresh(table)
        progress(step / schedule.steps)

    if not polychromatic:
        materials.refresh(table)
    return table, {name: np.array([entry[k] for entry in history]) for k, name in enumerate(HISTORY)}
