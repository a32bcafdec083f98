"""Outputs that appear whole or not at all, and never over earlier work unless asked."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cbct_splat.errors import InputError

PARTIAL = ".cbct-splat-partial-"


def refuse_existing(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if (folder / name).exists():
            raise InputError(
                f"{folder / name} exists already: choose another place, or ask to overwrite it (--overwrite)"
            )


@contextmanager
def staged(folder: Path, overwrite: bool, last: str = "", stale: Iterable[str] = ()) -> Iterator[Path]:
    """A scratch folder whose entries move into `folder` once the block has ended well.

    The entry `last` vouches for the others, so an old one goes first and the new one comes last. Old entries named
    in `stale` go too. Everything else in `folder` is left alone.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as scratch:
        yield Path(scratch)
        names = sorted((entry.name for entry in Path(scratch).iterdir()), key=lambda name: name == last)
        replaced = [*reversed(names), *stale]
        if not overwrite:
            refuse_existing(folder, replaced)
        for name in replaced:
            if (folder / name).is_dir():
                shutil.rmtree(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        for name in names:
            (Path(scratch) / name).replace(folder / name)
