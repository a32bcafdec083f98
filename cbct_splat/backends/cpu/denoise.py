"""The two halves of a total-variation denoising step. The reference back end has the equations."""

from __future__ import annotations

import numpy as np
from numba import prange

from cbct_splat.backends.cpu import lanes
from cbct_splat.backends.cpu.lanes import WIDTH, load, store
from cbct_splat.jit import kernel, threaded


@kernel
def _primal_slice(noisy: np.ndarray, flux: np.ndarray, z: int, out: np.ndarray) -> None:
    for y in range(out.shape[1]):
        for x in range(0, out.shape[2], WIDTH):
            value = load(noisy, (z, y, x)) + load(flux, (0, z + 1, y + 1, x + 1)) - load(flux, (0, z, y + 1, x + 1))
            value += load(flux, (1, z + 1, y + 1, x + 1)) - load(flux, (1, z + 1, y, x + 1))
            value += load(flux, (2, z + 1, y + 1, x + 1)) - load(flux, (2, z + 1, y + 1, x))
            store(out, (z, y, x), lanes.maximum(value, 0))


@kernel
def _dual_slice(volume: np.ndarray, flux: np.ndarray, strength: float, edge: float, z: int) -> None:
    depth, rows, columns = volume.shape
    for y in range(rows):
        for x in range(0, columns, WIDTH):
            here = load(volume, (z, y, x))
            dz, dy = (
                load(volume, (min(z + 1, depth - 1), y, x)) - here,
                load(volume, (z, min(y + 1, rows - 1), x)) - here,
            )
            dx = load(volume, (z, y, x + 1)) - here
            fz, fy = (
                load(flux, (0, z + 1, y + 1, x + 1)) + dz * 0.125,
                load(flux, (1, z + 1, y + 1, x + 1)) + dy * 0.125,
            )
            fx = load(flux, (2, z + 1, y + 1, x + 1)) + dx * 0.125
            size = lanes.sqrt(fz * fz + fy * fy + fx * fx) * (edge + lanes.sqrt(dz * dz + dy * dy + dx * dx))
            shrink = lanes.minimum(strength * edge / size, 1)
            for axis, value in enumerate((fz, fy, fx)):
                store(flux, (axis, z + 1, y + 1, x + 1), shrink * value)


@threaded
def denoise(noisy: np.ndarray, flux: np.ndarray, strength: float, edge: float, steps: int, out: np.ndarray) -> None:
    for half in range(2 * steps + 1):
        for z in prange(len(out)):
            if half % 2:
                _dual_slice(out, flux, strength, edge, np.int64(z))
            else:
                _primal_slice(noisy, flux, np.int64(z), out)
