"""Filling in pixels that measure nothing."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from cbct_splat.arrays import Array, namespace

MOST_BAD = 0.05  # of the pixels: more scattered ones than this are a feature of the image
ONE_SIDED = 1e-3  # the weight of a direction with a good pixel on one side only, against one that interpolates


def _sources_along_rows(bad: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns of the good pixels before and after each of these, and their weights, which favour short gaps."""
    width = bad.shape[1]
    index = np.arange(width, dtype=np.int32)
    before = np.maximum.accumulate(np.where(bad, -1, index), axis=1)[rows, columns]
    after = np.minimum.accumulate(np.where(bad, width, index)[:, ::-1], axis=1)[:, ::-1][rows, columns]
    ends = np.stack([before, after])
    exists = (ends >= 0) & (ends < width)
    weights = exists / np.abs(ends - columns) / (after - before) * np.where(exists.all(axis=0), 1, ONE_SIDED)
    return np.clip(ends, 0, width - 1), weights


def mender(bad: np.ndarray) -> Callable[[Array], Array]:
    """A function that interpolates, in place, the `bad` pixels of every image along their rows and columns."""
    rows, columns = np.nonzero(bad)
    (along, weights_along), (down, weights_down) = (
        _sources_along_rows(bad, rows, columns),
        _sources_along_rows(bad.T, columns, rows),
    )
    sources = np.stack([np.vstack([rows, rows, down]), np.vstack([along, columns, columns])])
    weights = np.vstack([weights_along, weights_down])
    if (stranded := ~weights.any(axis=0)).any():  # where a dead row crosses a dead column
        nearest = ndimage.distance_transform_edt(bad, return_distances=False, return_indices=True)
        sources[:, 0, stranded], weights[0, stranded] = nearest[:, rows[stranded], columns[stranded]], 1
    best = sources[:, weights.argmax(axis=0), np.arange(len(rows))]
    sources = np.where(weights > 0, sources, best[:, None])  # a bad pixel may hold NaN, which no weight cancels
    weights /= weights.sum(axis=0)

    def mend(images: Array) -> Array:
        shares = namespace(images).asarray(weights, np.float32)
        images[:, rows, columns] = (images[:, sources[0], sources[1]] * shares).sum(axis=1)
        return images

    return mend
