"""NumPy's .npz files, with their sizes checked before they are read."""

from __future__ import annotations

import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.memory import require_memory

_DAMAGE = zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, OSError, SyntaxError, tokenize.TokenError


def read_arrays(
    path: Path, required: Sequence[str] = (), optional: Sequence[str] = (), mapped_above: float = math.inf
) -> dict[str, np.ndarray]:
    """Those arrays of an .npz file, or all if none are named. Any of over `mapped_above` bytes is a memory map."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
            if missing := [name for name in required if name not in entries]:
                raise InputError(
                    f"{path} lacks {' and '.join(map(repr, missing))}; it holds {', '.join(entries) or 'nothing'}"
                )
            wanted = {name: entries[name] for name in (*required, *optional) or entries if name in entries}
            require_memory(sum(each.file_size for each in wanted.values() if each.file_size <= mapped_above), str(path))
            return {name: _read(path, archive, entry, entry.file_size > mapped_above) for name, entry in wanted.items()}
    except (InputError, FileNotFoundError, PermissionError):
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is not a whole .npz file of plain arrays: {error}") from error


def _read(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, mapped: bool) -> np.ndarray:
    with archive.open(entry) as member:
        version = np.lib.format.read_magic(member)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(member)
        header = member.tell()
        if dtype.hasobject or header + math.prod(shape) * dtype.itemsize != entry.file_size:
            raise ValueError(f"{entry.filename} holds objects, or is not as long as its header says")
        if not mapped:
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)
        order: Literal["C", "F"] = "F" if by_columns else "C"
        if entry.compress_type != zipfile.ZIP_STORED:
            with tempfile.TemporaryFile() as file:  # the map keeps it alive
                shutil.copyfileobj(member, file, 2**22)
                file.flush()
                return np.memmap(file, dtype, "r", 0, shape, order)
        while member.read(2**22):  # which checks the sum
            pass
    with path.open("rb") as raw:
        raw.seek(entry.header_offset + 26)  # the lengths of the name and the extra field, which the data follow
        start = entry.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
    return np.memmap(path, dtype, "r", start + header, shape, order)
