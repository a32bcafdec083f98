"""One Adam step in each Gaussian's own frame, 16 Gaussians at a time. The reference back end has the equations."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from cbct_splat.backends.cpu import lanes
from cbct_splat.backends.cpu.lanes import WIDTH, Lanes, load, store
from cbct_splat.jit import inline, kernel, threaded


@inline
def _nine(array: np.ndarray, i: int) -> Any:
    return (
        load(array, (0, i)), load(array, (1, i)), load(array, (2, i)), load(array, (3, i)), load(array, (4, i)),
        load(array, (5, i)), load(array, (6, i)), load(array, (7, i)), load(array, (8, i)),
    )  # fmt: skip


@inline
def _grow(step: Lanes) -> Lanes:
    return lanes.exp2(step * np.log2(np.e))


@kernel
def _step_share(
    table: np.ndarray, gradient: np.ndarray, state: np.ndarray, rule: np.ndarray, first: int, stop: int
) -> None:
    centre_rate, shape_rate, mass_rate, beta1, beta2, epsilon, smallest, largest = rule
    moves = np.empty((10, WIDTH), np.float32)
    for i in range(first, stop, WIDTH):
        x, y, z, a, b, c, d, e, f = _nine(table, i)
        gx, gy, gz, ga, gb, gc, gd, ge, gf = _nine(gradient, i)
        by_mass, per_mass = lanes.spread(0), 1 / load(table, (9, i))
        for row in range(9, len(table)):
            by_mass += load(table, (row, i)) * load(gradient, (row, i))
        local = (
            a * gx + b * gy + d * gz, c * gy + e * gz, f * gz,
            a * ga + b * gb + d * gd, c * gb + e * gd, c * gc + e * ge, f * gd, f * ge, f * gf, by_mass,
        )  # fmt: skip
        for row, value in enumerate(local):
            value *= per_mass
            mean = beta1 * load(state, (row, i)) + (1 - beta1) * value
            square = beta2 * load(state, (10 + row, i)) + (1 - beta2) * value * value
            store(state, (row, i), mean)
            store(state, (10 + row, i), square)
            rate = centre_rate if row < 3 else shape_rate if row < 9 else mass_rate
            lanes.poke(moves, (row, 0), -rate * mean / (lanes.sqrt(square) + epsilon))
        dx, dy, dz, ea, eb, ec, ed, ee, ef = _nine(moves, 0)
        x, y, z = x + a * dx, y + b * dx + c * dy, z + d * dx + e * dy + f * dz
        ea, ec, ef = _grow(ea), _grow(ec), _grow(ef)
        a, b, c, d, e, f = a * ea, b * ea + c * eb, c * ec, d * ea + e * eb + f * ed, e * ec + f * ee, f * ef
        a, c, f = lanes.maximum(a, smallest), lanes.maximum(c, smallest), lanes.maximum(f, smallest)
        sx = lanes.minimum(largest / a, 1)
        sy = lanes.minimum(largest / lanes.sqrt(b * b + c * c), 1)
        sz = lanes.minimum(largest / lanes.sqrt(d * d + e * e + f * f), 1)
        for row, value in enumerate((x, y, z, sx * a, sy * b, sy * c, sz * d, sz * e, sz * f)):
            store(table, (row, i), value)
        growth = _grow(load(moves, (9, 0)))
        for row in range(9, len(table)):
            store(table, (row, i), growth * load(table, (row, i)))


@threaded
def step(table: np.ndarray, gradient: np.ndarray, state: np.ndarray, rule: np.ndarray, shares: int) -> None:
    count = table.shape[1]
    length = (count // (shares * WIDTH) + 1) * WIDTH
    for share in prange(shares):
        _step_share(table, gradient, state, rule, np.int64(share) * length, min((np.int64(share) + 1) * length, count))
