"""One 2D Gaussian on a padded image, 16 pixels at a time: the inner loops of projection and voxelisation.

A patch is (x, y, a, b, c, peak, left, right, top, bottom). Its value at (x + dx, y + dy) is
max(2^(a dx^2 + b dx dy + c dy^2 + peak) - 2^edge, 0), and the last four are its bounds in pixels, inclusive.
Images are (channel, row, column) with at least WIDTH - 1 spare columns.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cbct_splat.backends.cpu.lanes import WIDTH, count_from, exp2, if_above, maximum, peek, poke, spread, total
from cbct_splat.jit import inline

HALF_LOG2E = np.float32(0.5 * np.log2(np.e))


@inline
def scatter(images: np.ndarray, first: int, second: int, patch: Any, edge: float, w0: float, w1: float) -> None:
    """Add w0 times the patch to images[first], and w1 times to images[second]."""
    x, y, a, b, c, peak, left, right, top, bottom = patch
    low = exp2(edge)
    for column in range(int(left), int(right) + 1, WIDTH):
        dx, dy = count_from(np.float32(column) - x), spread(top - y)
        constant, linear = a * dx * dx + peak, b * dx
        for row in range(int(top), int(bottom) + 1):
            value = exp2(maximum((c * dy + linear) * dy + constant, edge)) - low
            poke(images, (first, row, column), peek(images, (first, row, column)) + w0 * value)
            if w1 != 0:
                poke(images, (second, row, column), peek(images, (second, row, column)) + w1 * value)
            dy += 1


@inline
def gather(images: np.ndarray, first: int, second: int, patch: Any, edge: float, w0: float, w1: float) -> Any:
    """The patch's products with images[first] and images[second], then the moments (1, x, y, xx, xy, yy) of the
    uncut Gaussian times w0 images[first] + w1 images[second], inside the cut."""
    x, y, a, b, c, peak, left, right, top, bottom = patch
    low = exp2(edge)
    p0 = p1 = m = mx = my = mxx = mxy = myy = spread(0)
    for column in range(int(left), int(right) + 1, WIDTH):
        dx, dy = count_from(np.float32(column) - x), spread(top - y)
        constant, linear = a * dx * dx + peak, b * dx
        s = sy = spread(0)
        for row in range(int(top), int(bottom) + 1):
            exponent = (c * dy + linear) * dy + constant
            full = exp2(maximum(exponent, edge))
            g0, g1 = peek(images, (first, row, column)), peek(images, (second, row, column))
            p0 += (full - low) * g0
            p1 += (full - low) * g1
            pull = if_above(exponent, edge, full, 0) * (w0 * g0 + w1 * g1)
            s += pull
            sy += pull * dy
            myy += pull * dy * dy
            dy += 1
        m += s
        mx += s * dx
        my += sy
        mxx += s * dx * dx
        mxy += sy * dx
    return total(p0), total(p1), (total(m), total(mx), total(my), total(mxx), total(mxy), total(myy))


@inline
def channel_pair(table: np.ndarray, index: int, first: int, scale: float) -> Any:
    """The channel that shares a pass with `first`, and both weights. A last, odd channel pairs with itself at zero."""
    if 10 + first < len(table):
        return first + 1, scale * table[9 + first, index], scale * table[10 + first, index]
    return first, scale * table[9 + first, index], np.float32(0)
