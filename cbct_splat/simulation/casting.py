"""Exact rays and voxel averages through a phantom's shapes.

A shape is a row of 15 numbers in mm: its centre, its frame, whether it is a cylinder, its reach, and its fill.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import prange

from cbct_splat.jit import kernel, threaded


@kernel
def _local(shapes: np.ndarray, i: int, x: float, y: float, z: float) -> Any:
    return (
        shapes[i, 3] * x + shapes[i, 4] * y + shapes[i, 5] * z,
        shapes[i, 6] * x + shapes[i, 7] * y + shapes[i, 8] * z,
        shapes[i, 9] * x + shapes[i, 10] * y + shapes[i, 11] * z,
    )


@kernel
def _chord(shapes: np.ndarray, i: int, origin: Any, heading: Any) -> Any:
    """Where a ray enters and leaves shape i, from its origin on. It misses if the second is not the larger."""
    px, py, pz = _local(shapes, i, origin[0] - shapes[i, 0], origin[1] - shapes[i, 1], origin[2] - shapes[i, 2])
    dx, dy, dz = _local(shapes, i, heading[0], heading[1], heading[2])
    round_ends = 1.0 - shapes[i, 12]
    a = dx * dx + dy * dy + round_ends * dz * dz + 1e-30
    middle = -(px * dx + py * dy + round_ends * pz * dz) / a
    room = 1 - (px + middle * dx) ** 2 - (py + middle * dy) ** 2 - round_ends * (pz + middle * dz) ** 2
    half = math.sqrt(max(room, 0.0) / a)
    one, other = (-1 - pz) / (dz + 1e-30), (1 - pz) / (dz + 1e-30)
    return max(middle - half, min(one, other), 0.0), min(middle + half, max(one, other))


@kernel
def _cast_view(shapes: np.ndarray, kinds: np.ndarray, boxes: np.ndarray, ray: np.ndarray, out: np.ndarray) -> None:
    hits, origin = np.empty((len(shapes), 3)), (ray[0], ray[1], ray[2])
    for row in range(out.shape[1]):
        near = np.flatnonzero((boxes[:, 0] <= row) & (row <= boxes[:, 1]))
        for column in range(out.shape[2]):
            x = ray[3] + column * ray[6] + row * ray[9]
            y = ray[4] + column * ray[7] + row * ray[10]
            z = ray[5] + column * ray[8] + row * ray[11]
            count, here, length = 0, np.inf, math.sqrt(x * x + y * y + z * z)
            for i in near:
                if boxes[i, 2] <= column <= boxes[i, 3]:
                    enter, leave = _chord(shapes, i, origin, (x, y, z))
                    if leave > enter:
                        hits[count, 0], hits[count, 1], hits[count, 2] = enter, leave, i
                        count, here = count + 1, min(here, enter)
            while here < np.inf:  # from surface to surface; each stretch goes to the last shape that holds it
                top, ahead = -1, np.inf
                for k in range(count):
                    if hits[k, 0] > here:
                        ahead = min(ahead, hits[k, 0])
                    elif hits[k, 1] > here:
                        top, ahead = int(hits[k, 2]), min(ahead, hits[k, 1])
                if top >= 0:
                    out[kinds[top], row, column] += (ahead - here) * length * shapes[top, 14]
                here = ahead


@threaded
def cast(shapes: np.ndarray, kinds: np.ndarray, boxes: np.ndarray, rays: np.ndarray, out: np.ndarray) -> None:
    """Add to `out`, (view, kind, row, column), the length of each pixel's central ray in each kind of material.

    `boxes` bounds each shape's shadow in each view: its first and last row, then its first and last column.
    """
    for view in prange(len(out)):
        _cast_view(shapes, kinds, boxes[view], rays[view], out[view])


@kernel
def _paint_slice(shapes: np.ndarray, values: np.ndarray, corner: Any, voxel: float, sub: int, out: np.ndarray) -> None:
    near = np.empty(len(shapes), np.int64)
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            x, y, z, count = corner[0] + column * voxel, corner[1] + row * voxel, corner[2], 0
            for i in range(len(shapes) - 1, -1, -1):
                if (x - shapes[i, 0]) ** 2 + (y - shapes[i, 1]) ** 2 + (z - shapes[i, 2]) ** 2 < (
                    shapes[i, 13] + voxel
                ) ** 2:
                    near[count], count = i, count + 1
            for part in range(sub**3 if count else 0):
                dx, dy, dz = (
                    (part % sub + 0.5) / sub - 0.5,
                    (part // sub % sub + 0.5) / sub - 0.5,
                    (part // sub**2 + 0.5) / sub - 0.5,
                )
                for k in range(count):
                    i = near[k]
                    a, b, c = _local(
                        shapes,
                        i,
                        x + dx * voxel - shapes[i, 0],
                        y + dy * voxel - shapes[i, 1],
                        z + dz * voxel - shapes[i, 2],
                    )
                    if a * a + b * b + (1 - shapes[i, 12]) * c * c <= 1 and c * c <= 1:
                        out[row, column, 0] += values[i, 0] / sub**3
                        out[row, column, 1] += values[i, 1] / sub**3
                        break


@threaded
def paint(shapes: np.ndarray, values: np.ndarray, origin: np.ndarray, voxel: float, sub: int, out: np.ndarray) -> None:
    """Add to `out`, (z, y, x, 2), the mean of the shapes' two `values` over sub^3 points of each voxel."""
    for z in prange(len(out)):
        _paint_slice(shapes, values, (origin[0], origin[1], origin[2] + z * voxel), voxel, sub, out[z])
