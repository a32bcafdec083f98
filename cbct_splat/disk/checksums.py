"""CRC-32, by which stored data are checked before they are believed."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import numpy as np

PIECE_BYTES = 2**20  # read at once: it stays in the processor's cache
RUN_BYTES = 2048  # long enough for NumPy to sum at the speed of memory, and shorter than a disk's page


def write_summed(file: BinaryIO, pieces: Iterable[bytes | memoryview]) -> int:
    """Write `pieces` and return their sum, which a second thread finds while this one waits for the file."""
    total = 0
    with ThreadPoolExecutor(1) as beside:
        for piece in pieces:
            summed = beside.submit(crc32, piece, total)
            file.write(piece)
            total = summed.result()
    return total


def folded_crc32(array: np.ndarray, total: int = 0) -> int:
    """The CRC-32 of the sums of each run of 64-bit words. Unlike that of the bytes, it keeps up with a fast disk.

    It sees a changed word, and data that were lost or misplaced. It cannot see words change places within a run.
    """
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    whole = len(data) - len(data) % RUN_BYTES
    sums = data[:whole].view(np.uint64).reshape(-1, RUN_BYTES // 8).sum(axis=1)
    return crc32(data[whole:].data, crc32(sums.data, total))


def file_crc32(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            total = crc32(piece, total)
    return total
