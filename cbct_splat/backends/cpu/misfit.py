"""The weighted Huber loss on projections and its gradient. The reference back end has the equations."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from cbct_splat.backends.cpu import lanes
from cbct_splat.backends.cpu.lanes import WIDTH, Lanes, if_above, load, peek, poke, store
from cbct_splat.jit import inline, kernel, threaded


@inline
def _huber(value: Lanes, knee: float) -> Any:
    slope = lanes.minimum(lanes.maximum(value * (1 / knee), -1), 1)
    return slope * (value - 0.5 * knee * slope), slope


@inline
def _weight(predicted: np.ndarray, measured: np.ndarray, weights: np.ndarray, at: Any, ceiling: float) -> Any:
    value, excess = load(measured, at), load(predicted, at) - load(measured, at)
    return if_above(ceiling, value, load(weights, at), if_above(excess, 0, 0, load(weights, at))), excess


@kernel
def _misfit_view(
    predicted: np.ndarray, measured: np.ndarray, weights: np.ndarray, rule: np.ndarray, gradient: np.ndarray
) -> float:
    knee, sharpness, ceiling = rule
    rows, columns = predicted.shape
    residual = np.empty((rows, columns + WIDTH + 2), np.float32)  # each row repeats its ends
    for row in range(rows):
        for column in range(0, columns, WIDTH):
            weight, excess = _weight(predicted, measured, weights, (row, column), ceiling)
            poke(residual, (row, column + 1), weight * excess)
        residual[row, 0] = residual[row, 1]
        for column in range(columns + 1, residual.shape[1]):
            residual[row, column] = residual[row, columns]
    loss = lanes.spread(0)
    for row in range(rows):
        for column in range(0, columns, WIDTH):
            here = peek(residual, (row, column + 1))
            value, slope = _huber(here, knee)
            for at in (
                (row, column),
                (row, column + 2),
                (max(row - 1, 0), column + 1),
                (min(row + 1, rows - 1), column + 1),
            ):
                step_value, step_slope = _huber(here - peek(residual, at), knee)
                value += 0.5 * sharpness * step_value
                slope += sharpness * step_slope
            loss += if_above(columns, lanes.count_from(column), value, 0)
            store(gradient, (row, column), slope * _weight(predicted, measured, weights, (row, column), ceiling)[0])
    return lanes.total(loss)


@threaded
def misfit(
    predicted: np.ndarray,
    measured: np.ndarray,
    weights: np.ndarray,
    rule: np.ndarray,
    loss: np.ndarray,
    gradient: np.ndarray,
) -> None:
    for view in prange(len(predicted)):
        loss[view] = _misfit_view(predicted[view], measured[view], weights[view], rule, gradient[view])
