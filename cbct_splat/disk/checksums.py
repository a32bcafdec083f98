"""CRC-32, by which stored data are checked before they are believed."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import numpy as np

PIECE_BYTES = 2**20  # read at once: it stays in the processor's cache


def write_summed(file: BinaryIO, pieces: Iterable[bytes | memoryview]) -> int:
    """Write `pieces` and return their sum, which a second thread finds while this one waits for the file."""
    total = 0
    with ThreadPoolExecutor(1) as beside:
        for piece in pieces:
            summed = beside.submit(crc32, piece, total)
            file.write(piece)
            total = summed.result()
    return total


def array_crc32(array: np.ndarray, total: int = 0) -> int:
    return crc32(np.ascontiguousarray(array).data, total)


def file_crc32(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            total = crc32(piece, total)
    return total
