"""NumPy's .npz files, with their sizes checked before they are read."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.memory import require_memory


def read_arrays(path: Path, required: Iterable[str], optional: Iterable[str] = ()) -> dict[str, np.ndarray]:
    """Those arrays of an .npz file, and no others."""
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}
        if missing := [name for name in required if name not in sizes]:
            raise InputError(
                f"{path} lacks {' and '.join(map(repr, missing))}; it holds {', '.join(sizes) or 'nothing'}"
            )
        wanted = [name for name in (*required, *optional) if name in sizes]
        require_memory(sum(sizes[name] for name in wanted), str(path))
        with np.load(path, allow_pickle=False) as arrays:
            return {name: arrays[name] for name in wanted}
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{path} is not a whole .npz file of plain arrays: {error}") from error
