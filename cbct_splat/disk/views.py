"""Projections and volumes that stay on disk, and are read a little at a time."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.arrays import to_host


def fetch(array: Any, index: Any) -> np.ndarray:
    """A float32 copy of a part of an array. A read-only memory map gives back the pages that this touched."""
    if not (
        isinstance(array, np.memmap) and array.mode == "r" and isinstance(array.base, mmap.mmap) and os.name == "posix"
    ):
        return np.array(to_host(array[index]), np.float32)
    mapped = array[index]
    part = np.empty(mapped.shape, np.float32)
    for plane in range(len(part)) if part.ndim == 3 else [slice(None)]:
        part[plane] = mapped[plane]
        array.base.madvise(mmap.MADV_DONTNEED)
    return part


def stamp(paths: Iterable[Any]) -> str:
    """Changes when one of these files does."""
    return str(
        [(each.stat().st_size, each.stat().st_mtime_ns) for each in map(Path, filter(None, paths)) if each.exists()]
    )


@dataclass(frozen=True, eq=False)
class StoredViews:
    """Projections that are not in memory. A number indexes one image, a slice some views, and `np.asarray` reads them.

    `stamp` changes when the files do.
    """

    read: Callable[[int], np.ndarray]
    views: np.ndarray
    image_shape: tuple[int, ...]
    stamp: str
    readers: int = 2  # threads, each with one view in hand
    dtype = np.dtype(np.float32)
    ndim = 3

    @classmethod
    def of(cls, array: np.ndarray, stamp: str) -> StoredViews:
        return cls(lambda view: fetch(array, view), np.arange(len(array)), array.shape[1:], stamp)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.views), *self.image_shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            raise TypeError("these projections are on disk: choose views first, and read them with np.asarray")
        chosen = self.views[index]
        return replace(self, views=chosen) if chosen.ndim else self.read(int(chosen))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        out = np.empty(self.shape, dtype or self.dtype)

        def load(place: int) -> None:
            out[place] = self[place]

        pool = ThreadPoolExecutor(self.readers)
        try:
            list(pool.map(load, range(len(out))))
        finally:
            pool.shutdown(cancel_futures=True)
        return out

    def mapped(self, change: Callable[[np.ndarray, slice], np.ndarray], image_shape: tuple[int, ...]) -> StoredViews:
        """The views after `change`, which takes a run of images and their place among these."""

        def read(place: int) -> np.ndarray:
            return change(self[place][None], slice(place, place + 1))[0]

        return replace(self, read=read, views=np.arange(len(self)), image_shape=image_shape)
