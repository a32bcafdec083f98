"""The voxel projector and the back-projector of FDK, in voxel indices.

Lanes run along z in the volume and down the detector's columns. On an upright detector all 16 then read from the same
two lines of memory, which takes a load and a shuffle in place of a gather. Arrays that are read have a border of
zeros: one before each axis, and two after it, or 2 + WIDTH after the last.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from cbct_splat.backends.cpu import lanes
from cbct_splat.backends.cpu.lanes import (
    WIDTH,
    Lanes,
    count_from,
    gather_pairs,
    if_above,
    lane,
    load,
    peek,
    poke,
    store,
)
from cbct_splat.jit import inline, kernel, threaded

SPAN = WIDTH - 1  # the intervals that one load covers
MOST_LOADS = 4  # beyond this a gather is faster
TILE = 8  # voxels along x and y that share the images in the cache
COLUMNS = 16  # of the detector in one task; neighbouring views of them cross nearly the same voxels


@inline
def _clamp(position: Lanes, size: Any) -> Lanes:
    """A position on an axis of `size` samples, as an index into the bordered axis."""
    return lanes.minimum(lanes.maximum(position + 1, 0), size + 1)


@inline
def _gathered(lines: np.ndarray, line: Lanes, step: Any, across: Lanes, along: Lanes) -> Lanes:
    """The bilinear value of `lines` at (line + step * across, along), with `across` running over every step-th line."""
    i, j = lanes.floor(across), lanes.floor(along)
    a, b = gather_pairs(lines, line + step * i, lines.shape[1], j)
    c, d = gather_pairs(lines, line + step * i + step, lines.shape[1], j)
    a, c = a + (along - j) * (b - a), c + (along - j) * (d - c)
    return a + (across - i) * (c - a)


@inline
def _shuffled(lines: np.ndarray, line: int, step: int, across: float, along: Lanes, loads: int) -> Lanes:
    """The same where `across` is one number, and `along` is monotonic and spans at most `loads` x SPAN - 1."""
    i, j = np.int64(np.int32(across)), lanes.floor(along)
    first, value = np.int64(np.int32(min(lane(j, 0), lane(j, SPAN)))), lanes.spread(0)
    for _ in range(loads):
        near, far = peek(lines, (line + step * i, first)), peek(lines, (line + step * i + step, first))
        blend, place = near + (across - np.float32(i)) * (far - near), j - first
        a, b = lanes.shuffled(blend, place), lanes.shuffled(blend, place + 1)
        value = if_above(place, -1, a + (along - j) * (b - a), value)
        first = min(first + SPAN, lines.shape[1] - WIDTH)
    return value


@inline
def _loads(stride: float) -> int:
    """How many loads cover 16 samples that lie `stride` apart."""
    return int(min(abs(stride) + np.float32(1.01 / SPAN), np.float32(MOST_LOADS))) + 1


@kernel
def _backproject_tile(padded: np.ndarray, cameras: np.ndarray, left: int, front: int, out: np.ndarray) -> None:
    columns, rows = padded.shape[1] - 3, padded.shape[2] - 3 - WIDTH
    for view in range(len(padded)):
        image, m = padded[view], cameras[view]
        upright = (abs(m[5]) + abs(m[11]) * columns) * out.shape[2] < 1e-4
        for x in range(left, min(left + TILE, out.shape[0])):
            for y in range(front, min(front + TILE, out.shape[1])):
                dx, dy = np.float32(x), np.float32(y)
                h0, h1, h2 = (
                    m[3] * dx + m[4] * dy + m[13],
                    m[6] * dx + m[7] * dy + m[14],
                    m[9] * dx + m[10] * dy + m[15],
                )
                closeness = np.float32(1) / h2
                loads = _loads(m[8] * closeness) if upright and h2 > 0 else MOST_LOADS + 1
                column = lane(_clamp(lanes.spread(h0 * closeness), columns), 0)
                for z in range(0, out.shape[2], WIDTH):
                    dz = count_from(z)
                    if loads <= MOST_LOADS:
                        value = (
                            closeness
                            * closeness
                            * _shuffled(image, 0, 1, column, _clamp((m[8] * dz + h1) * closeness, rows), loads)
                        )
                    else:
                        near = 1 / (m[11] * dz + h2)
                        across, along = _clamp((m[5] * dz + h0) * near, columns), _clamp((m[8] * dz + h1) * near, rows)
                        value = if_above(near, 0, near * near * _gathered(image, lanes.spread(0), 1, across, along), 0)
                    store(out, (x, y, z), load(out, (x, y, z)) + value)


@threaded
def backproject(padded: np.ndarray, cameras: np.ndarray, out: np.ndarray) -> None:
    """Add to `out`, (x, y, z). `padded` is (view, column, row) with a border."""
    across, down = -(-out.shape[0] // TILE), -(-out.shape[1] // TILE)
    for task in prange(across * down):
        _backproject_tile(padded, cameras, np.int64(task) // down * TILE, np.int64(task) % down * TILE, out)


@inline
def _steps_within(start: Lanes, slope: Lanes, size: Lanes) -> Any:
    """The range of k over which start + k slope lies between -1 and `size`."""
    inverse = 1 / if_above(lanes.absolute(slope), 1e-9, slope, 1e-9)
    a, b = (-1 - start) * inverse, (size - start) * inverse
    return lanes.minimum(a, b), lanes.maximum(a, b)


@inline
def _course(ray: np.ndarray, column: int, row: Lanes, nx: int, ny: int, nz: int) -> Any:
    """Each ray steps through the planes of x or of y, whichever it runs along more.

    In plane k it is at start + k slope along the other of the two, and at height + k rise along z.
    """
    across = np.float32(column)
    ox, oy, oz = across * ray[6] + row * ray[9], across * ray[7] + row * ray[10], across * ray[8] + row * ray[11]
    (px, py, pz), (dx, dy, dz) = (ray[0] + ox, ray[1] + oy, ray[2] + oz), (ray[3] + ox, ray[4] + oy, ray[5] + oz)
    by_x = lanes.absolute(dx) - lanes.absolute(dy)
    inverse, pixel = 1 / if_above(by_x, 0, dx, dy), if_above(by_x, 0, px, py)
    planes, side = if_above(by_x, 0, nx, ny), if_above(by_x, 0, ny, nx)
    slope, rise = if_above(by_x, 0, dy, dx) * inverse, dz * inverse
    start, height = if_above(by_x, 0, py, px) - pixel * slope, pz - pixel * rise
    steps = if_above(by_x, 0, ny + 3, 1), if_above(by_x, 0, 1, ny + 3)
    return (planes, side), steps, (start, slope), (height, rise), (pixel, inverse)


@inline
def _planes_between(enter: Lanes, leave: Lanes, planes: Lanes) -> Any:
    enter, leave = lanes.ceil(lanes.maximum(enter, 0)), lanes.floor(lanes.minimum(leave, planes - 1))
    return lanes.lowest(if_above(enter, leave, 2**24, enter)), lanes.highest(if_above(enter, leave, -1, leave)) + 1


@kernel
def _project_columns(padded: np.ndarray, ray: np.ndarray, left: int, out: np.ndarray) -> None:
    nx, ny, nz, rows = padded.shape[0] - 3, padded.shape[1] - 3, padded.shape[2] - 3 - WIDTH, out.shape[1]
    lines, sums = padded.reshape(-1, padded.shape[2]), np.empty(rows + WIDTH, np.float32)
    upright = (abs(ray[9]) + abs(ray[10])) * rows < 1e-4
    for column in range(left, min(left + COLUMNS, len(out))):
        sums.fill(0)
        (planes, side), (plane_step, side_step), (start, slope), (height, rise), (pixel, inverse) = _course(
            ray, column, lanes.spread(0), nx, ny, nz
        )
        enter, leave = _steps_within(start, slope, side)
        first, stop = _planes_between(enter, leave, planes)
        fan = ray[11] * lane(inverse, 0)
        apart = ray[11] - fan * lane(pixel, 0)  # neighbouring rows cross plane k with a stride of apart + k fan
        loads = _loads(max(abs(apart + np.float32(first) * fan), abs(apart + np.float32(stop) * fan)))
        shared = upright and loads <= MOST_LOADS
        for k in range(first, stop if shared else first):
            line, across = (k + 1) * int(lane(plane_step, 0)), lane(_clamp(start + k * slope, side), 0)
            top, stride, step = height + k * rise, apart + np.float32(k) * fan, int(lane(side_step, 0))
            for row in range(0, rows, WIDTH):
                along = _clamp(top + count_from(row) * stride, nz)
                poke(sums, row, peek(sums, row) + _shuffled(lines, line, step, across, along, loads))

        for row in range(0, rows, WIDTH):
            (planes, side), (plane_step, side_step), (start, slope), (height, rise), _ = _course(
                ray, column, count_from(row), nx, ny, nz
            )
            value = peek(sums, row)
            if not shared:
                (enter, leave), (above, below) = (
                    _steps_within(start, slope, side),
                    _steps_within(height, rise, lanes.spread(nz)),
                )
                first, stop = _planes_between(lanes.maximum(enter, above), lanes.minimum(leave, below), planes)
                for k in range(first, stop):
                    lines_in = (lanes.minimum(k, planes) + 1) * plane_step
                    value += _gathered(
                        lines, lines_in, side_step, _clamp(start + k * slope, side), _clamp(height + k * rise, nz)
                    )
            store(out, (column, row), value * lanes.sqrt(1 + slope * slope + rise * rise))


@threaded
def project_volume(padded: np.ndarray, rays: np.ndarray, out: np.ndarray) -> None:
    """`padded` is (x, y, z) with a border, and `out` is (view, column, row)."""
    views = len(rays)
    for task in prange(views * -(-out.shape[1] // COLUMNS)):
        view = np.int64(task) % views
        _project_columns(padded, rays[view], np.int64(task) // views * COLUMNS, out[view])
