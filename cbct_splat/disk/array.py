"""Large arrays that are written and read a block at a time."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np


class DiskArray:
    """A 3D .npy file, read and written by runs of planes and of their rows.

    It uses no memory map, whose pages would count as memory and which turns a full disk into a crash.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: Any = np.float32) -> None:
        self.path, self.shape, self.dtype = path, shape, np.dtype(dtype)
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
                    raise OSError(f"{self.path} is cut short: delete its folder to start afresh")
        return out

    def write(self, values: np.ndarray, planes: slice, rows: slice = slice(None)) -> None:
        with self.path.open("r+b") as file:
            for place, plane in zip(self._places(planes, rows), values, strict=True):
                file.seek(place)
                file.write(np.ascontiguousarray(plane, self.dtype).data)

    def sync(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())
