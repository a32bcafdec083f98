"""Faults that stay with a pixel while the object turns: dead and hot pixels, and the uneven gains that make rings."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
from scipy import ndimage
from scipy.sparse.linalg import LinearOperator, cg

from cbct_splat.arrays import Array, namespace, to_host

MOST_BAD = 0.05  # of the pixels: more than this is a feature of the image, such as clipped air
DOWN = 0.55  # the weight of curvature along the axis, where much of an object also stays put
RING_VIEWS = 200
DOUBT = 0.42  # how far the object moves the shared curvature, for each unit of its spread over the quiet views


def _median_of_three(image: np.ndarray, axis: int, reach: int = 1) -> np.ndarray:
    index = np.arange(image.shape[axis])
    last = len(index) - 1
    before, after = (
        image.take(np.clip(last - np.abs(last - np.abs(index + step)), 0, last), axis) for step in (-reach, reach)
    )
    return np.clip(image, np.minimum(before, after), np.maximum(before, after))


def _runs(views: Array) -> Iterator[Array]:
    """A few float32 images at a time. Those on a card stay there."""
    step = getattr(views, "readers", 16)
    return (namespace(views).asarray(views[start : start + step], np.float32) for start in range(0, len(views), step))


def _each(views: Array) -> Iterator[np.ndarray]:
    """One float32 image at a time, on the host."""
    return (view for run in _runs(views) for view in to_host(run))


def _mean_and_range(views: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    xp = namespace(views)
    total, low, high = (xp.full(views.shape[1:], value, np.float32) for value in (0, np.inf, -np.inf))
    for view in chain.from_iterable(_runs(views)):
        total += view
        xp.minimum(low, view, out=low)
        xp.maximum(high, view, out=high)
    return to_host(total) / len(views), to_host(low), to_host(high)


def bad_pixels(projections: Array, noise: float) -> np.ndarray:
    """Pixels that are stuck, or that stand alone far from their neighbours in every view, (row, column).

    A wire on the axis of rotation also stays put, but it makes a line, and its values are not stuck.
    """
    if len(projections) < 8:
        return np.zeros(projections.shape[1:], bool)
    few = projections[:: max(len(projections) // 12, 1)]
    mean, low, high = _mean_and_range(few)
    axes = [axis for axis in (0, 1) if mean.shape[axis] > 2]
    if not axes:
        return np.zeros(mean.shape, bool)
    limit = 0.1 + 8 * noise * np.exp(np.minimum(ndimage.grey_opening(mean, 3), 20) / 2) / len(few) ** 0.5
    off = [np.maximum(*(np.abs(mean - _median_of_three(mean, axis, reach)) for reach in (1, 2))) for axis in axes]
    stuck = (low == high) & (np.max(off, axis=0) > limit) & (ndimage.uniform_filter((low < high) * 1.0, 5) > 0.3)
    alone = np.min([np.abs(mean - _median_of_three(mean, axis)) for axis in axes], axis=0) > limit
    alone &= ~ndimage.binary_dilation(stuck)
    if alone.any():  # in every view, and not only on average
        rows, columns = np.nonzero(alone)
        beside = np.clip(columns + np.array([[-1], [0], [1]]), 0, mean.shape[1] - 1)
        excess = np.array([[-0.5, 1, -0.5] @ view[rows, beside] for view in _each(few)])
        alone[rows, columns] = np.abs(np.median(excess, axis=0)) > np.maximum(
            0.75 * limit[rows, columns], 2 * excess.std(axis=0)
        )
    bad = stuck | alone
    return bad if bad.mean() <= MOST_BAD else np.zeros_like(bad)


def mender(bad: np.ndarray) -> Callable[[Array], Array]:
    """A function that replaces, in place, the `bad` pixels of every image by a mean of the nearest good ones."""
    rows, columns = np.nonzero(bad)
    nearest = ndimage.distance_transform_edt(bad, return_distances=False, return_indices=True)
    down, along = np.array([[-1, 1, 0, 0], [0, 0, -1, 1]])[..., None]
    at = np.clip(rows + down, 0, bad.shape[0] - 1), np.clip(columns + along, 0, bad.shape[1] - 1)
    good, weights = (nearest[0][at], nearest[1][at]), np.where(bad[at], 1e-3, 1)
    weights /= weights.sum(axis=0)

    def mend(images: Array) -> Array:
        shares = namespace(images).asarray(weights, np.float32)
        images[:, rows, columns] = (images[:, good[0], good[1]] * shares).sum(axis=1)
        return images

    return mend


def ring_pattern(projections: Array, noise: float) -> np.ndarray:
    """Each pixel's own offset, (row, column): zeros unless the mean view is rough all over, beyond its noise."""
    views = projections[:: max(len(projections) // RING_VIEWS, 1)]
    mean = to_host(sum(run.sum(axis=0) for run in _runs(views))) / len(views)
    if len(projections) < 8 or mean.shape[1] < 16:
        return np.zeros_like(mean)
    expected = noise * np.exp(np.minimum(mean[:, 2:-2], 20) / 2) / len(views) ** 0.5
    rough = np.abs(np.diff(mean, 4)) / 70**0.5  # a fourth difference, to which a smooth object adds almost nothing
    air = mean[:, 2:-2] < np.quantile(mean, 0.02) + 0.1
    if air.sum() > 100:  # the thinnest part of the object adds the least of its own
        rough, expected = rough[air], expected[air]
    spread = 1.4826 * float(np.median(rough))
    if 1.4826 * np.median(rough / expected) < 2.5 or spread < 5e-4:
        return np.zeros_like(mean)
    return _solve_pattern(views, spread)


def _curvature(images: np.ndarray) -> np.ndarray:
    down, along = (ndimage.correlate1d(images, [1.0, -2.0, 1.0], axis, np.float32) for axis in (-2, -1))
    return DOWN * down + along


def _solve_pattern(views: Array, spread: float) -> np.ndarray:
    """The white pattern of that `spread` which best explains the curvature that all views share.

    The object's edges move from view to view, so each pixel is judged by the views in which it is quiet. It counts
    for less where there are none, and not at all where the curvature is too large for the pattern: there the object
    is round about the axis.
    """
    some = views[:: max(len(views) // 15, 1)][:17]
    usual = np.fromiter(map(_curvature, _each(some)), (np.float32, views.shape[1:]), len(some))
    usual = np.median(usual, axis=0, overwrite_input=True)
    shared, quiet = np.zeros_like(usual), np.zeros_like(usual)
    for view in _each(views):
        own = _curvature(view)
        weight = 1 / (ndimage.uniform_filter((own - usual) ** 2, 5) + (0.1 * spread) ** 2)
        shared, quiet = shared + weight * own, quiet + weight
    shared /= quiet
    ordinary = ~ndimage.maximum_filter(np.abs(shared) > 4.5 * 1.4826 * np.median(np.abs(shared)), 3)
    weights = (spread / DOUBT) ** 2 * quiet / len(views) * ordinary

    def normal(pattern: np.ndarray) -> np.ndarray:
        return pattern + _curvature(weights * _curvature(pattern.reshape(shared.shape))).ravel()

    operator = LinearOperator((shared.size, shared.size), normal, dtype=np.float32)
    return cg(operator, _curvature(weights * shared).ravel(), rtol=1e-3, maxiter=100)[0].reshape(shared.shape)
