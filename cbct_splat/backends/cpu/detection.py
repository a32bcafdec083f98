"""Blur and binning of intensities, and the adjoint. The reference back end has the equations.

Each pass is a weighted sum of shifted lines. Only the rows under the taps are kept, in a ring that stays in the cache.
Along a row that is binned by 2, the even and the odd samples lie apart, so that the lanes read neighbours.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from cbct_splat.backends.cpu import lanes
from cbct_splat.backends.cpu.lanes import WIDTH, Lanes, count_from, if_above, load, peek, poke, shuffled, store
from cbct_splat.backends.cpu.spectral import LOG2E
from cbct_splat.backends.protocol import DEEPEST
from cbct_splat.jit import inline, kernel, threaded

RUN = 4 * WIDTH  # four sums at once hide the latency of an addition
GAIN = np.float32(2.0**60)  # faint light times small taps would be subnormal, which is a hundred times slower


@inline
def _transmission(depth: Lanes) -> Lanes:
    return lanes.exp2(lanes.minimum(DEEPEST, depth) * -LOG2E)


@inline
def _sum_lines(lines: np.ndarray, starts: np.ndarray, weights: np.ndarray, out: np.ndarray, at: int, size: int) -> None:
    """out[at + j] = sum_k weights[k] lines[starts[k] + j], for j up to `size` rounded up to a whole RUN."""
    for j in range(0, size, RUN):
        a = b = c = d = lanes.spread(0)
        for k in range(len(weights)):
            weight, start = weights[np.uint64(k)], starts[np.uint64(k)] + j
            a += weight * peek(lines, start)
            b += weight * peek(lines, start + WIDTH)
            c += weight * peek(lines, start + 2 * WIDTH)
            d += weight * peek(lines, start + 3 * WIDTH)
        for number, value in enumerate((a, b, c, d)):
            poke(out, at + j + number * WIDTH, value)


@inline
def _either(first: Lanes, second: Lanes, places: Lanes) -> Lanes:
    """The lanes at `places` among the 32 of `first` and `second`."""
    return if_above(WIDTH, places, shuffled(first, places), shuffled(second, places))


@inline
def _unzip(line: np.ndarray, phases: np.ndarray, pitch: int, size: int) -> None:
    """The even samples go to the start of `phases` and the odd ones `pitch` further on, `size` of each."""
    for j in range(0, size, WIDTH):
        first, second = peek(line, 2 * j), peek(line, 2 * j + WIDTH)
        poke(phases, j, _either(first, second, 2 * count_from(0)))
        poke(phases, pitch + j, _either(first, second, 2 * count_from(0) + 1))


@inline
def _zip(phases: np.ndarray, line: np.ndarray, pitch: int, size: int) -> None:
    """The inverse of `_unzip`."""
    for j in range(0, size, WIDTH):
        even, odd, half = peek(phases, j), peek(phases, pitch + j), lanes.floor(0.5 * count_from(0))
        places = half + WIDTH * (count_from(0) - 2 * half)
        poke(line, 2 * j, _either(even, odd, places))
        poke(line, 2 * j + WIDTH, _either(even, odd, places + WIDTH // 2))


@inline
def _layout(fine: np.ndarray, coarse: np.ndarray, taps: np.ndarray, axis: int) -> Any:
    """The binning along an axis, and how far the taps reach beyond a bin."""
    factor = fine.shape[axis] // coarse.shape[axis]
    return factor, (len(taps) - factor) // 2


@kernel
def _detect_view(depths: np.ndarray, taps_rows: np.ndarray, taps_columns: np.ndarray, out: np.ndarray) -> None:
    (height, width), columns, slots = depths.shape, out.shape[1], len(taps_rows)
    (down, above), (across, reach) = _layout(depths, out, taps_rows, 0), _layout(depths, out, taps_columns, 1)
    pitch = width + 2 * reach + RUN
    ring, line = np.zeros(slots * pitch, np.float32), np.zeros(pitch, np.float32)
    phases, sums = np.zeros(2 * pitch, np.float32) if across == 2 else line, np.empty(pitch, np.float32)
    starts, shifts = np.empty(slots, np.int64), np.empty(len(taps_columns), np.int64)
    for b in range(len(shifts)):
        shifts[b] = b % across * pitch + b // across
    for row in range(-above, height + above):
        slot, source = (row + above) % slots, min(max(row, 0), height - 1)
        for j in range(0, width, WIDTH):
            poke(ring, slot * pitch + j, GAIN * _transmission(load(depths, (source, j))))
        top = row + above + 1 - slots  # the first row under the taps that end on this one
        if top < 0 or top % down:
            continue
        for a in range(slots):
            slot = slot + 1 if slot + 1 < slots else 0
            starts[a] = slot * pitch
        _sum_lines(ring, starts, taps_rows, line, reach, width)
        for j in range(reach):
            line[j], line[reach + width + j] = line[reach], line[reach + width - 1]
        if across == 2:
            _unzip(line, phases, pitch, columns + reach)
        _sum_lines(phases, shifts, taps_columns, sums, 0, columns)
        for j in range(0, columns, WIDTH):
            store(out, (top // down, j), peek(sums, j) * (np.float32(1) / GAIN))


@threaded
def detect(depths: np.ndarray, taps_rows: np.ndarray, taps_columns: np.ndarray, out: np.ndarray) -> None:
    for view in prange(len(depths)):
        _detect_view(depths[view], taps_rows, taps_columns, out[view])


@kernel
def _adjoint_view(
    depths: np.ndarray, taps_rows: np.ndarray, taps_columns: np.ndarray, cotangent: np.ndarray, out: np.ndarray
) -> None:
    (height, width), (rows, columns), slots = depths.shape, cotangent.shape, len(taps_rows)
    (down, above), (across, reach) = _layout(out, cotangent, taps_rows, 0), _layout(out, cotangent, taps_columns, 1)
    pitch, count = width + 2 * reach + RUN, len(taps_columns) // across
    ring, phases = np.zeros(slots * pitch, np.float32), np.empty(2 * pitch, np.float32)
    given, sums = np.zeros(pitch + count, np.float32), np.empty(pitch, np.float32)  # `given` has zeros at both ends
    starts, weights = np.empty(slots, np.int64), np.empty(slots, np.float32)
    shifts, by_phase = np.empty(count, np.int64), np.empty((across, count), np.float32)
    for b in range(len(taps_columns)):
        shifts[b // across], by_phase[b % across, b // across] = count - b // across, taps_columns[b]
    ready = 0  # how many rows of the cotangent have been spread along the row, into the ring
    for row in range(height):
        first, stop = max((row - above) // down, 0), min((row + above) // down + 1, rows)
        for i in range(ready, stop):
            line = ring[i % slots * pitch :]
            for j in range(0, columns, WIDTH):
                poke(given, count + j, if_above(columns, count_from(j), load(cotangent, (i, j)), 0))
            for phase in range(across):
                target = phases if across == 2 else line
                _sum_lines(given, shifts, by_phase[phase], target, phase * pitch, columns + count - 1)
            if across == 2:
                _zip(phases, line, pitch, columns + reach)
            for j in range(reach):
                line[reach] += line[j]
                line[reach + width - 1] += line[reach + width + j]
        ready, slot = stop, first % slots
        for i in range(first, stop):
            tap, weight = row + above - down * i, np.float32(0)
            for a in range(tap if row > 0 else 0, tap + 1 if row < height - 1 else slots):  # an edge row is repeated
                weight += taps_rows[a]
            starts[i - first], weights[i - first] = slot * pitch + reach, weight
            slot = slot + 1 if slot + 1 < slots else 0
        _sum_lines(ring, starts, weights[: stop - first], sums, 0, width)
        for j in range(0, width, WIDTH):
            depth = load(depths, (row, j))
            store(out, (row, j), peek(sums, j) * if_above(depth, DEEPEST, 0, 0 - _transmission(depth)))


@threaded
def detect_adjoint(
    depths: np.ndarray, taps_rows: np.ndarray, taps_columns: np.ndarray, cotangent: np.ndarray, out: np.ndarray
) -> None:
    for view in prange(len(depths)):
        _adjoint_view(depths[view], taps_rows, taps_columns, cotangent[view], out[view])
