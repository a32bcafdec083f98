"""Gaussians onto the detector, and the adjoint.

Footprints and the chain rule take 16 Gaussians at a time; the pixels of one footprint go 16 at a time.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from cbct_splat.backends.cpu import lanes
from cbct_splat.backends.cpu.lanes import WIDTH, load, peek, poke, store
from cbct_splat.backends.cpu.patches import HALF_LOG2E, channel_pair, gather, scatter
from cbct_splat.jit import inline, kernel, threaded

BLOCK = 8 * WIDTH  # Gaussians whose footprints are worked out together


@inline
def _dot(a: Any, b: Any) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def _mix(s: Any, a: Any, t: Any, b: Any) -> Any:
    return s * a[0] + t * b[0], s * a[1] + t * b[1], s * a[2] + t * b[2]


@inline
def _times_factor(v: Any, f: Any) -> Any:
    return v[0] * f[0] + v[1] * f[1] + v[2] * f[3], v[1] * f[2] + v[2] * f[4], v[2] * f[5]


@inline
def _footprint(table: np.ndarray, i: int, camera: np.ndarray, blur: float, norm: float) -> Any:
    """Linearise the camera at each centre. The names are those of the reference back end."""
    p = load(table, (0, i)), load(table, (1, i)), load(table, (2, i))
    d = p[0] - camera[0], p[1] - camera[1], p[2] - camera[2]
    f = (
        load(table, (3, i)), load(table, (4, i)), load(table, (5, i)),
        load(table, (6, i)), load(table, (7, i)), load(table, (8, i)),
    )  # fmt: skip
    m0, m1 = (camera[3], camera[4], camera[5]), (camera[6], camera[7], camera[8])
    m2 = camera[9], camera[10], camera[11]
    near = 1 / (_dot(m2, p) + camera[15])
    x, y = (_dot(m0, p) + camera[13]) * near, (_dot(m1, p) + camera[14]) * near
    j0, j1 = _mix(near, m0, 0 - x * near, m2), _mix(near, m1, 0 - y * near, m2)
    a0, a1 = _times_factor(j0, f), _times_factor(j1, f)
    xx, xy, yy = _dot(a0, a0) + blur, _dot(a0, a1), _dot(a1, a1) + blur
    inverse = 1 / lanes.maximum(xx * yy - xy * xy, 1e-6 * xx * yy)
    amplitude = norm * camera[12] * near * near * near * lanes.sqrt(_dot(d, d) * inverse)
    return x, y, (xx, xy, yy), inverse, amplitude, (d, f, m2, near, j0, j1, a0, a1)


@kernel
def _lay_out(
    patches: np.ndarray, table: np.ndarray, start: int, stop: int, camera: np.ndarray, shape: Any, form: Any
) -> None:
    """Fill the columns of `patches` with the patch and the amplitude of each Gaussian from `start` to `stop`."""
    blur, cut, norm = form
    for i in range(start, stop, WIDTH):
        x, y, (xx, xy, yy), inverse, amplitude, _ = _footprint(table, i, camera, blur, norm)
        wide, high, scale, k = lanes.sqrt(cut * xx), lanes.sqrt(cut * yy), -HALF_LOG2E * inverse, i - start
        left = lanes.minimum(lanes.maximum(lanes.ceil(x - wide), 0), shape[1])
        right = lanes.minimum(lanes.maximum(lanes.floor(x + wide), -1), shape[1] - 1)
        top = lanes.minimum(lanes.maximum(lanes.ceil(y - high), 0), shape[0])
        bottom = lanes.minimum(lanes.maximum(lanes.floor(y + high), -1), shape[0] - 1)
        right = lanes.if_above(amplitude, 0, right, -1)  # nothing behind the source is seen
        for row, value in enumerate(
            (x, y, scale * yy, -2 * scale * xy, scale * xx, left, right, top, bottom, amplitude)
        ):
            poke(patches, (row, k), value)


@inline
def _patch(p: np.ndarray, k: int) -> Any:
    return p[0, k], p[1, k], p[2, k], p[3, k], p[4, k], np.float32(0), p[5, k], p[6, k], p[7, k], p[8, k]


@kernel
def _project_part(table: np.ndarray, first: int, last: int, camera: np.ndarray, form: Any, out: np.ndarray) -> None:
    channels, rows, columns = out.shape
    images = np.zeros((channels, rows, columns + WIDTH), np.float32)
    patches, edge = np.empty((10, BLOCK), np.float32), -HALF_LOG2E * form[1]
    for start in range(first, last, BLOCK):
        stop = min(start + BLOCK, last)
        _lay_out(patches, table, start, stop, camera, (rows, columns), form)
        for channel in range(0, channels, 2):
            for k in range(stop - start):
                other, w0, w1 = channel_pair(table, start + k, channel, patches[9, k])
                if w0 != 0 or w1 != 0:
                    scatter(images, channel, other, _patch(patches, k), edge, w0, w1)
    for channel in range(channels):
        for row in range(rows):
            for column in range(0, columns, WIDTH):
                store(out, (channel, row, column), peek(images, (channel, row, column)))


@threaded
def project(table: np.ndarray, cameras: np.ndarray, form: Any, out: np.ndarray) -> None:
    """`out` is (part, view, channel, row, column): each part takes a share of the Gaussians."""
    parts, count = len(out), table.shape[1]
    for task in prange(parts * len(cameras)):
        part, view = np.int64(task) % parts, np.int64(task) // parts
        _project_part(table, count * part // parts, count * (part + 1) // parts, cameras[view], form, out[part, view])


@kernel
def _chain(
    sums: np.ndarray, moments: np.ndarray, table: np.ndarray, start: int, stop: int, camera: np.ndarray, form: Any
) -> None:
    """Add one view's gradient, from its moments, to the first nine rows of `sums`."""
    for i in range(start, stop, WIDTH):
        k = i - start
        _, _, (xx, xy, yy), inverse, _, (d, f, m2, near, j0, j1, a0, a1) = _footprint(
            table, i, camera, form[0], form[2]
        )
        a, b, c = yy * inverse, 0 - xy * inverse, xx * inverse
        m, mx, my = peek(moments, (0, k)), peek(moments, (1, k)), peek(moments, (2, k))
        mxx, mxy, myy = peek(moments, (3, k)), peek(moments, (4, k)), peek(moments, (5, k))
        # Twice the gradient of the 2D covariance, then those of A = J L and of the centre.
        gxx = a * a * mxx + 2 * a * b * mxy + b * b * myy - a * m
        gxy = a * b * mxx + (a * c + b * b) * mxy + b * c * myy - b * m
        gyy = b * b * mxx + 2 * b * c * mxy + c * c * myy - c * m
        g0, g1 = _mix(gxx, a0, gxy, a1), _mix(gxy, a0, gyy, a1)
        depth = _times_factor(m2, f)
        shift = _mix(a * mx + b * my - near * _dot(g0, depth), j0, b * mx + c * my - near * _dot(g1, depth), j1)
        zoom = _mix(m / _dot(d, d), d, 0 - near * (3 * m + _dot(g0, a0) + _dot(g1, a1)), m2)
        gradient = (
            shift[0] + zoom[0], shift[1] + zoom[1], shift[2] + zoom[2],
            j0[0] * g0[0] + j1[0] * g1[0],
            j0[1] * g0[0] + j1[1] * g1[0], j0[1] * g0[1] + j1[1] * g1[1],
            j0[2] * g0[0] + j1[2] * g1[0], j0[2] * g0[1] + j1[2] * g1[1], j0[2] * g0[2] + j1[2] * g1[2],
        )  # fmt: skip
        for row, value in enumerate(gradient):
            poke(sums, (row, k), peek(sums, (row, k)) + value)


@kernel
def _adjoint_blocks(
    table: np.ndarray, first: int, step: int, cameras: np.ndarray, form: Any, padded: np.ndarray, out: np.ndarray
) -> None:
    views, channels, rows, columns = padded.shape
    patches, moments = np.empty((10, BLOCK), np.float32), np.empty((6, BLOCK), np.float32)
    sums, edge = np.empty((len(table), BLOCK), np.float32), -HALF_LOG2E * form[1]
    for start in range(first * BLOCK, table.shape[1], step * BLOCK):
        stop = min(start + BLOCK, table.shape[1])
        sums.fill(0)
        for view in range(views):
            images = padded[view]
            _lay_out(patches, table, start, stop, cameras[view], (rows, columns - WIDTH), form)
            moments.fill(0)
            for channel in range(0, channels, 2):
                for k in range(stop - start):
                    amplitude = patches[9, k]
                    other, w0, w1 = channel_pair(table, start + k, channel, amplitude)
                    p0, p1, found = gather(images, channel, other, _patch(patches, k), edge, w0, w1)
                    sums[9 + channel, k] += amplitude * p0
                    if other != channel:
                        sums[9 + other, k] += amplitude * p1
                    moments[0, k] += w0 * p0 + w1 * p1
                    moments[1, k] += found[1]
                    moments[2, k] += found[2]
                    moments[3, k] += found[3]
                    moments[4, k] += found[4]
                    moments[5, k] += found[5]
            _chain(sums, moments, table, start, stop, cameras[view], form)
        for row in range(len(table)):
            for i in range(start, stop, WIDTH):
                store(out, (row, i), peek(sums, (row, i - start)))


@threaded
def project_adjoint(
    table: np.ndarray, cameras: np.ndarray, form: Any, padded: np.ndarray, threads: int, out: np.ndarray
) -> None:
    """`padded` is the cotangent with WIDTH more columns of zeros. Threads take turns at the blocks."""
    for thread in prange(threads):
        _adjoint_blocks(table, np.int64(thread), threads, cameras, form, padded, out)
