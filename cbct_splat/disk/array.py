"""Large arrays that are written and read a block at a time."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.disk.checksums import folded_crc32


class DiskArray:
    """A 3D .npy file, read and written by runs of planes and of their rows.

    It uses no memory map, whose pages would count as memory and which turns a full disk into a crash. `blocks` lists
    what has been written: the start and stop of the planes and of the rows, and the checksum.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: Any = np.float32) -> None:
        self.path, self.shape, self.dtype = path, shape, np.dtype(dtype)
        self.blocks: list[list[int]] = []
        path.touch()
        with path.open("r+b") as file:
            header = {"descr": self.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            self.offset = file.tell()

    def _places(self, planes: slice, rows: slice) -> list[int]:
        first, row_bytes = rows.indices(self.shape[1])[0], self.shape[2] * self.dtype.itemsize
        return [self.offset + (plane * self.shape[1] + first) * row_bytes for plane in range(self.shape[0])[planes]]

    def read(self, planes: slice, rows: slice = slice(None)) -> np.ndarray:
        places = self._places(planes, rows)
        out = np.empty((len(places), len(range(self.shape[1])[rows]), self.shape[2]), self.dtype)
        with self.path.open("rb") as file:
            for place, plane in zip(places, out, strict=True):
                file.seek(place)
                if file.readinto(plane) < plane.nbytes:
                    raise OSError(f"{self.path} was cut short while it was in use")
        return out

    def write(self, values: Array, planes: slice, rows: slice = slice(None)) -> None:
        total = 0
        with self.path.open("r+b") as file:
            for place, plane in zip(self._places(planes, rows), to_host(values), strict=True):
                stored = np.ascontiguousarray(plane, self.dtype)
                file.seek(place)
                file.write(stored.data)
                total = folded_crc32(stored, total)
        self.blocks.append([*planes.indices(self.shape[0])[:2], *rows.indices(self.shape[1])[:2], total])

    def holds(self, blocks: list[list[int]]) -> bool:
        """Whether the file still has the `blocks` that an earlier run wrote. This reads them."""
        for first, stop, *rows, expected in blocks:
            total = 0
            for plane in range(first, stop):
                total = folded_crc32(self.read(slice(plane, plane + 1), slice(*rows)), total)
            if total != expected:
                return False
        return True

    @property
    def is_full(self) -> bool:
        rows = sum((stop - first) * (bottom - top) for first, stop, top, bottom, _ in self.blocks)
        return rows == self.shape[0] * self.shape[1]

    def sync(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())
