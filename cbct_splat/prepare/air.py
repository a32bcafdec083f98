"""What air reads. A wrong level adds a constant to every ray, which a polychromatic model takes for matter."""

from __future__ import annotations

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.errors import InputError

BLOCK = 4  # pixels a side that are averaged
LARGEST_LEVEL = 0.7  # half the light: a plateau darker than this is the object


def _brighter_at_the_sides(image: Array) -> bool:
    return float(image[:, 0].mean()) + float(image[:, -1].mean()) > 2.04 * float(image.mean())


def air_levels(projections: Array, noise: float) -> np.ndarray:
    """The -log T of air in each view: zeros where no air is in sight, or it reads zero already.

    Air is a plateau at the bright end of the values. An object that covers the detector thins out instead.
    """
    views, rows, columns = projections.shape
    high, wide = min(BLOCK, rows), min(BLOCK, columns)
    step = BLOCK * max(round((rows * columns / 2**14) ** 0.5), 1)
    corners = projections[:, : rows - high + 1 : step, : columns - wide + 1 : step].shape
    parts = (projections[:, y::step, x::step][:, : corners[1], : corners[2]] for y in range(high) for x in range(wide))
    blocks = np.sort(to_host(sum(part.astype(np.float32) for part in parts)).reshape(views, -1), axis=1) / (high * wide)
    scatter = noise / (high * wide) ** 0.5
    width = max(5 * scatter, 0.01)

    highest = blocks[:, -1 - int(0.01 * blocks.shape[1])]
    if (
        (blocks > highest[:, None] - 0.03).mean() > 0.05
        and np.abs(highest - 1).max() < 0.03
        and blocks.min() >= 0
        and _brighter_at_the_sides(projections[0])
    ):
        raise InputError("air reads 1 and the object less, so these are transmissions I / I0: give -log(I / I0)")

    lowest = blocks[:, int(0.01 * blocks.shape[1])]
    plateau, next_band = ((blocks < lowest[:, None] + k * width).sum(axis=1) for k in (1, 2))
    seen = (plateau > 0.03 * blocks.shape[1]) & (plateau > 2 * (next_band - plateau)) & (np.abs(lowest) < LARGEST_LEVEL)
    if seen.mean() < 0.5:
        return np.zeros(views)
    levels = blocks[np.arange(views), plateau // 2].astype(float)
    levels = np.interp(np.arange(views), np.flatnonzero(seen), levels[seen])
    error = max(1.25 * scatter / np.median(plateau[seen]) ** 0.5, 2e-4)
    if levels.std() > 3 * error:
        return levels
    typical = float(np.median(levels))
    spread = float(np.median(levels - blocks[np.arange(views), plateau // 4]))
    return np.full(views, typical if abs(typical) > max(2 * spread, 1e-3) else 0.0)
