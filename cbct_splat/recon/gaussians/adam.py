"""Adam (Kingma and Ba 2015), for the Gaussians' tables and for plain arrays, and the schedule of its rate."""

from __future__ import annotations

import math

import numpy as np

from cbct_splat.arrays import Array, namespace
from cbct_splat.backends.protocol import AdamRule, Backend
from cbct_splat.settings import Settings

BETA1, BETA2, EPSILON = 0.8, 0.99, 1e-15


def _unbiased(step: int) -> float:
    return math.sqrt(1 - BETA2**step) / (1 - BETA1**step)


class Adam:
    """For one array of plain numbers."""

    def __init__(self, like: Array) -> None:
        self.moments, self.steps = namespace(like).zeros((2, *like.shape), like.dtype), 0

    def move(self, gradient: Array, rate: float) -> Array:
        self.steps += 1
        self.moments[0] = BETA1 * self.moments[0] + (1 - BETA1) * gradient
        self.moments[1] = BETA2 * self.moments[1] + (1 - BETA2) * gradient**2
        return -rate * _unbiased(self.steps) * self.moments[0] / (self.moments[1] ** 0.5 + EPSILON)


class GaussianAdam:
    """For a table, in each Gaussian's own frame, so that one set of rates serves every size and every unit."""

    def __init__(self, count: int, widths_mm: tuple[float, float], settings: Settings, backend: Backend) -> None:
        self.moments, self.steps = backend.xp.zeros((20, count), backend.dtype), 0
        self.rates = settings.centre_rate, settings.shape_rate, settings.mass_rate
        self.widths_mm, self.backend = widths_mm, backend

    def step(self, table: Array, gradient: Array, pace: float) -> None:
        self.steps += 1
        centre, shape, mass = (rate * pace * _unbiased(self.steps) for rate in self.rates)
        self.backend.adam_step(
            table, gradient, self.moments, AdamRule(centre, shape, mass, BETA1, BETA2, EPSILON, *self.widths_mm)
        )

    def strain(self, table: Array) -> Array:
        """How hard the views have lately pulled each Gaussian, whether or not they agreed on where."""
        return self.moments[10:13].sum(axis=0) ** 0.5 * table[9]

    def restart(self) -> None:
        self.moments[:], self.steps = 0, 0

    def follow(self, origins: Array) -> None:
        self.moments = self.backend.xp.ascontiguousarray(self.moments[:, origins])


class Schedule:
    """Warm up, keep the pace while the loss still falls, then cool down for about twice as long.

    With a set number of steps, the cooling starts at a set point instead.
    """

    WARM_UP, HOT_SHARE, COLDEST = 10, 0.35, 0.03

    def __init__(self, steps: int | None, effort: float) -> None:
        self.settled, effort = steps is not None, float(min(max(effort, 0.1), 30))
        self.steps = steps or round(600 * effort**0.5)
        self.least_gain = 0.06 / effort
        self.losses, self.delay = np.full(2, math.inf), 0

    def report(self, step: int, loss: float) -> None:
        """Take the mean loss of the steps since the last report. It has settled if two reports gained little."""
        if not self.settled and loss > (1 - self.least_gain) * self.losses[-2] and self.is_hot(step):
            self.steps, self.settled = self.delay + round((step - self.delay) / self.HOT_SHARE), True
        self.losses = np.array([self.losses[-1], loss])

    def prolong(self, steps: int) -> None:
        """Keep the pace for so many more steps."""
        self.steps, self.delay = self.steps + steps, self.delay + steps

    def share(self, step: int) -> float:
        """Of the steps, without those that `prolong` has added."""
        return (step - self.delay) / (self.steps - self.delay)

    def is_hot(self, step: int) -> bool:
        return self.share(step) < self.HOT_SHARE

    def pace(self, step: int) -> float:
        cooled = max(self.share(step) - self.HOT_SHARE, 0) / (1 - self.HOT_SHARE)
        return min((step + 1) / self.WARM_UP, 1) * self.COLDEST**cooled
