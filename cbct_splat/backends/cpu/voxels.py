"""The voxel projector and the back-projector of FDK. Both work in voxel indices."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from cbct_splat.backends.cpu import lanes
from cbct_splat.backends.cpu.lanes import WIDTH, Lanes, count_from, gather_pairs, if_above, inline, kernel, load, store, threaded

LINES = 16  # rows of a slice that stay in the cache while all views are added to them


@inline
def _clamp(position: Lanes, size: int) -> Lanes:
    """A position on an axis of `size` samples, as an index into it once padded by one zero before and two after."""
    return lanes.minimum(lanes.maximum(position + 1, 0), size + 1)


@inline
def _bilinear(array: np.ndarray, line: Lanes, step: Any, across: Lanes, pitch: int, along: Lanes) -> Lanes:
    """Interpolate at `along` in two lines of `pitch` elements: `line + step * floor(across)` and `step` further."""
    i, j = lanes.floor(across), lanes.floor(along)
    a, b = gather_pairs(array, line + step * i, pitch, j)
    c, d = gather_pairs(array, line + step * i + step, pitch, j)
    a, c = a + (along - j) * (b - a), c + (along - j) * (d - c)
    return a + (across - i) * (c - a)


@kernel
def _backproject_lines(padded: np.ndarray, cameras: np.ndarray, z: int, first: int, out: np.ndarray) -> None:
    views, rows, columns = padded.shape
    for view in range(views):
        image, m = padded[view], cameras[view]
        for y in range(first, min(first + LINES, out.shape[1])):
            dy, dz = np.float32(y) - m[1], np.float32(z) - m[2]
            h0, h1, h2 = m[4] * dy + m[5] * dz, m[7] * dy + m[8] * dz, m[10] * dy + m[11] * dz
            for x in range(0, out.shape[2], WIDTH):
                dx = count_from(np.float32(x) - m[0])
                near = 1 / (m[9] * dx + h2)
                column, row = _clamp((m[3] * dx + h0) * near, columns - 3), _clamp((m[6] * dx + h1) * near, rows - 3)
                value = _bilinear(image, lanes.spread(0), 1, row, columns, column)
                store(out, (z, y, x), load(out, (z, y, x)) + if_above(near, 0, near * near * value, 0))


@threaded
def backproject(padded: np.ndarray, cameras: np.ndarray, out: np.ndarray) -> None:
    """Add to `out`. `padded` is (view, 1 + rows + 2, 1 + columns + 2), with a border of zeros."""
    blocks = (out.shape[1] + LINES - 1) // LINES
    for task in prange(len(out) * blocks):
        _backproject_lines(padded, cameras, np.int64(task) // blocks, np.int64(task) % blocks * LINES, out)


@inline
def _steps_within(start: Lanes, slope: Lanes, size: Lanes) -> Any:
    """The range of k over which start + k slope lies between -1 and `size`."""
    inverse = 1 / if_above(lanes.absolute(slope), 1e-9, slope, 1e-9)
    a, b = (-1 - start) * inverse, (size - start) * inverse
    return lanes.minimum(a, b), lanes.maximum(a, b)


@kernel
def _project_view(padded: np.ndarray, ray: np.ndarray, out: np.ndarray) -> None:
    na, nb, nc = padded.shape[0] - 3, padded.shape[1] - 3, padded.shape[2] - 3
    for column in range(len(out)):
        for row in range(0, out.shape[1], WIDTH):
            v = count_from(row)
            da, db = ray[3] + column * ray[6] + v * ray[9], ray[4] + column * ray[7] + v * ray[10]
            dc = ray[5] + column * ray[8] + v * ray[11]
            # Each ray steps through the planes of whichever of the first two axes it runs along most.
            first = lanes.absolute(da) - lanes.absolute(db)
            inverse, source = 1 / if_above(first, 0, da, db), if_above(first, 0, ray[0], ray[1])
            planes, side = if_above(first, 0, na, nb), if_above(first, 0, nb, na)
            plane_step, side_step = if_above(first, 0, nb + 3, 1), if_above(first, 0, 1, nb + 3)
            slope, rise = if_above(first, 0, db, da) * inverse, dc * inverse
            start, height = if_above(first, 0, ray[1], ray[0]) - source * slope, ray[2] - source * rise
            enter, leave = _steps_within(start, slope, side)
            above, below = _steps_within(height, rise, lanes.spread(nc))
            enter = lanes.minimum(lanes.ceil(lanes.maximum(lanes.maximum(enter, above), 0)), planes)
            leave = lanes.maximum(lanes.floor(lanes.minimum(lanes.minimum(leave, below), planes - 1)), -1)
            value = lanes.spread(0)
            for k in range(lanes.lowest(if_above(enter, leave, na + nb, enter)), lanes.highest(leave) + 1):
                line = (lanes.minimum(k, planes) + 1) * plane_step
                value += _bilinear(padded, line, side_step, _clamp(start + k * slope, side), nc + 3, _clamp(height + k * rise, nc))
            store(out, (column, row), value * lanes.sqrt(1 + slope * slope + rise * rise))


@threaded
def project_volume(padded: np.ndarray, rays: np.ndarray, out: np.ndarray) -> None:
    """`padded` has the border of `backproject`, and `rays` the same order of axes. `out` is (view, column, row)."""
    for view in prange(len(rays)):
        _project_view(padded, rays[view], out[view])
