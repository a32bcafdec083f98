"""Gaussians onto a grid, and the adjoint. Each slice through a Gaussian is a 2D patch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import prange

from cbct_splat.backends.cpu.lanes import WIDTH
from cbct_splat.backends.cpu.patches import HALF_LOG2E, channel_pair, gather, scatter
from cbct_splat.jit import inline, kernel, threaded


@inline
def _in_voxels(table: np.ndarray, i: int, frame: np.ndarray, blur: float) -> Any:
    """Gaussian i's centre, factor, covariance and its inverse in voxel indices, and 1 / sqrt(determinant)."""
    scale = 1 / np.float64(frame[3])
    centre = (table[0, i] - frame[0]) * scale, (table[1, i] - frame[1]) * scale, (table[2, i] - frame[2]) * scale
    a, b, c = table[3, i] * scale, table[4, i] * scale, table[5, i] * scale
    d, e, f = table[6, i] * scale, table[7, i] * scale, table[8, i] * scale
    xx, xy, yy = a * a + blur, a * b, b * b + c * c + blur
    xz, yz, zz = a * d, b * d + c * e, d * d + e * e + f * f + blur
    pxx, pxy, pxz = yy * zz - yz * yz, xz * yz - xy * zz, xy * yz - xz * yy
    k = 1 / (xx * pxx + xy * pxy + xz * pxz)
    inverse = k * pxx, k * pxy, k * (xx * zz - xz * xz), k * pxz, k * (xy * xz - xx * yz), k * (xx * yy - xy * xy)
    return centre, (a, b, c, d, e, f), (xx, xy, yy, xz, yz, zz), inverse, math.sqrt(k)


@inline
def _span(middle: float, reach: float, first: int, stop: int) -> Any:
    return math.ceil(min(max(middle - reach, first), stop)), math.floor(max(min(middle + reach, stop - 1), first - 1))


@inline
def _slice(centre: Any, covariance: Any, inverse: Any, dz: float, cut: float, rows: int, columns: int) -> Any:
    xx, _, yy, xz, yz, zz = covariance
    x, y, used = centre[0] + dz * xz / zz, centre[1] + dz * yz / zz, dz * dz / zz
    left, right = _span(x, math.sqrt(max((cut - used) * (xx - xz * xz / zz), 0)), 0, columns)
    top, bottom = _span(y, math.sqrt(max((cut - used) * (yy - yz * yz / zz), 0)), 0, rows)
    f32, k = np.float32, -HALF_LOG2E
    a, b, c = f32(k * inverse[0]), f32(2 * k * inverse[1]), f32(k * inverse[2])
    return f32(x), f32(y), a, b, c, f32(k * used), f32(left), f32(right), f32(top), f32(bottom)


@kernel
def _voxelise_slab(table: np.ndarray, frame: np.ndarray, form: Any, first: int, stop: int, padded: np.ndarray) -> None:
    blur, cut, norm = form
    channels, depth, rows, columns = padded.shape
    slices, edge = padded.reshape(channels * depth, rows, columns), -HALF_LOG2E * cut
    for i in range(table.shape[1]):
        centre, _, covariance, inverse, density = _in_voxels(table, i, frame, blur)
        low, high = _span(centre[2], math.sqrt(cut * covariance[5]), first, stop)
        for z in range(low, high + 1):
            patch = _slice(centre, covariance, inverse, z - centre[2], cut, rows, columns - WIDTH)
            for channel in range(0, channels, 2):
                other, w0, w1 = channel_pair(table, i, channel, np.float32(norm * density))
                scatter(slices, channel * depth + z, other * depth + z, patch, edge, w0, w1)


@threaded
def voxelise(table: np.ndarray, frame: np.ndarray, form: Any, slabs: int, padded: np.ndarray) -> None:
    """Add to `padded`, (channel, z, y, x + WIDTH). `frame` is the first voxel's centre and the voxel's size."""
    depth = padded.shape[1]
    for slab in prange(slabs):
        _voxelise_slab(
            table, frame, form, depth * np.int64(slab) // slabs, depth * (np.int64(slab) + 1) // slabs, padded
        )


@kernel
def _adjoint_share(
    table: np.ndarray, frame: np.ndarray, form: Any, padded: np.ndarray, first: int, stop: int, out: np.ndarray
) -> None:
    blur, cut, norm = form
    channels, depth, rows, columns = padded.shape
    slices, edge = padded.reshape(channels * depth, rows, columns), -HALF_LOG2E * cut
    for i in range(first, stop):
        centre, f, covariance, p, density = _in_voxels(table, i, frame, blur)
        amplitude = np.float32(norm * density)
        value = mx = my = mz = mxx = mxy = myy = mxz = myz = mzz = 0.0
        low, high = _span(centre[2], math.sqrt(cut * covariance[5]), 0, depth)
        for z in range(low, high + 1):
            dz = z - centre[2]
            patch = _slice(centre, covariance, p, dz, cut, rows, columns - WIDTH)
            ox, oy = patch[0] - centre[0], patch[1] - centre[1]
            for channel in range(0, channels, 2):
                other, w0, w1 = channel_pair(table, i, channel, amplitude)
                p0, p1, (s, sx, sy, sxx, sxy, syy) = gather(
                    slices, channel * depth + z, other * depth + z, patch, edge, w0, w1
                )
                out[9 + channel, i] += amplitude * p0
                if other != channel:
                    out[9 + other, i] += amplitude * p1
                tx, ty = sx + ox * s, sy + oy * s  # about the Gaussian's centre, not the patch's
                value += w0 * p0 + w1 * p1
                mx, my, mz = mx + tx, my + ty, mz + dz * s
                mxx, mxy, myy = mxx + sxx + ox * (sx + tx), mxy + sxy + ox * sy + oy * tx, myy + syy + oy * (sy + ty)
                mxz, myz, mzz = mxz + dz * tx, myz + dz * ty, mzz + dz * dz * s
        # With P the inverse covariance: the centre's gradient is P m, the factor's P (M P L - value L).
        moment, scale = (mxx, mxy, myy, mxz, myz, mzz), 1 / frame[3]
        shift = _symmetric_times(p, (mx, my, mz))
        g0 = _factor_gradient(p, moment, value, (f[0], f[1], f[3]))
        g1 = _factor_gradient(p, moment, value, (0.0, f[2], f[4]))
        g2 = _factor_gradient(p, moment, value, (0.0, 0.0, f[5]))
        for row, gradient in enumerate((shift[0], shift[1], shift[2], g0[0], g0[1], g1[1], g0[2], g1[2], g2[2])):
            out[row, i] = scale * gradient


@inline
def _symmetric_times(m: Any, v: Any) -> Any:
    x, y, z = v
    return m[0] * x + m[1] * y + m[3] * z, m[1] * x + m[2] * y + m[4] * z, m[3] * x + m[4] * y + m[5] * z


@inline
def _factor_gradient(inverse: Any, moment: Any, value: float, column: Any) -> Any:
    x, y, z = _symmetric_times(moment, _symmetric_times(inverse, column))
    return _symmetric_times(inverse, (x - value * column[0], y - value * column[1], z - value * column[2]))


@threaded
def voxelise_adjoint(
    table: np.ndarray, frame: np.ndarray, form: Any, padded: np.ndarray, shares: int, out: np.ndarray
) -> None:
    """`padded` is the cotangent with WIDTH more columns of zeros, and `out` starts at zero."""
    count = table.shape[1]
    for share in prange(shares):
        _adjoint_share(
            table, frame, form, padded, count * np.int64(share) // shares, count * (np.int64(share) + 1) // shares, out
        )
