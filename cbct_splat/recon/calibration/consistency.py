"""Sums that two views must agree on, if their values are true line integrals.

Take a plane through two source positions. Each sees it as a line on its detector. Weight each ray on that line by the
angle it covers, over the sine of its angle to the line between the sources: both sums are then the same integral over
the object's section, whatever the object is. Beam hardening and scatter break that. The condition is John's, in its
fan-beam form; it holds on any trajectory, but only where both views see the whole section.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

from cbct_splat.geometry.cone_beam import ConeBeam

LEAST_SINE = 0.15  # rays nearer than this to the line between the sources would outweigh the rest
STEEPEST = 0.7  # rows for each column


def consistency_conditions(
    geometry: ConeBeam, shadow: np.ndarray, points_mm: np.ndarray, rng: np.random.Generator
) -> sparse.csr_array:
    """A matrix, (condition, pixel of any view), whose product with consistent projections is zero.

    Each of `points_mm` picks a plane for one random pair of views. Planes are dropped unless they leave both
    detectors outside `shadow`. The axis of rotation must run down the images. Each side's weights add up to about 1.
    """
    rows, columns = geometry.detector_shape
    first = rng.integers(len(geometry), size=len(points_mm))
    views = np.stack([first, (first + rng.integers(1, len(geometry), size=len(first))) % len(geometry)])
    sources = geometry.sources[views]
    base = sources[1] - sources[0]
    base /= np.linalg.norm(base, axis=1, keepdims=True) + 1e-30
    corner, along, down = geometry.ray_table().reshape(-1, 4, 3)[views][:, :, 1:].transpose(2, 0, 1, 3)
    if rows == 1:  # a fan beam has one plane
        start, slope = np.zeros((2, *views.shape))
    else:
        normal = np.cross(base, points_mm - sources[0])
        rise = (normal * down).sum(axis=2)
        start, slope = (
            (-(normal * each).sum(axis=2) / np.where(rise, rise, 1e-30)).clip(-1e4, 1e4) for each in (corner, along)
        )

    # A ray is a + k b at column k. Its weight is |a x b| / (|ray| |ray x base|), and ray x base is linear in k.
    a, b = corner + start[..., None] * down, along + slope[..., None] * down
    k = np.arange(columns, dtype=np.float32)
    normal = np.cross(a, b)
    area = np.linalg.norm(normal, axis=2)

    def product(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        return (u * v).sum(axis=2, keepdims=True).astype(np.float32)

    inward = np.cross(normal / area[..., None], base)
    length = np.sqrt(product(a, a) + k * (2 * product(a, b) + k * product(b, b)))
    sine = np.abs(product(a, inward) + k * product(b, inward)) / length
    place = np.clip(start[..., None] + slope[..., None] * k, -1, rows).astype(np.float32)
    seen = (place > -1e-3) & (place < rows - 1 + 1e-3)
    low = np.clip(place, 0, max(rows - 2, 0)).astype(np.int32)
    index = (views[..., None].astype(np.int32) * rows + low) * columns + np.arange(columns, dtype=np.int32)
    step = columns * (rows > 1)
    dark = (shadow.ravel()[index] | shadow.ravel()[index + step]) & seen
    inner = np.zeros_like(seen)
    inner[..., 1:-1] = seen[..., :-2] & seen[..., 2:]
    unfit = (dark & (~inner | (sine < LEAST_SINE))).any(axis=2) | ~dark.any(axis=2) | (np.abs(slope) > STEEPEST)
    kept = ~unfit.any(axis=0)

    weights = (area[..., None] * seen / (length**2 * np.maximum(sine, LEAST_SINE)))[:, kept].astype(np.float32)
    weights *= np.array([1, -1], np.float32)[:, None, None] / weights.sum(axis=2, keepdims=True).mean(axis=0)
    upper, index = np.clip(place - low, 0, 1)[:, kept].astype(np.float32), index[:, kept]
    values, indices = np.hstack([*(weights * (1 - upper)), *(weights * upper)]), np.hstack([*index, *(index + step)])
    pairs = sparse.csr_array(
        (values.ravel(), indices.ravel(), np.arange(len(values) + 1) * 4 * columns), (len(values), shadow.size)
    )
    pairs.eliminate_zeros()
    return pairs
