"""The state of a long job on disk, so that the same job can go on from there."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from cbct_splat.arrays import to_host
from cbct_splat.disk.archives import read_arrays
from cbct_splat.disk.array import DiskArray
from cbct_splat.disk.checksums import file_crc32, folded_crc32
from cbct_splat.errors import InputError
from cbct_splat.messages import notice, warn

State = dict[str, Any]  # numbers and arrays
SOONEST, LATEST = 2.0, 20.0  # seconds between saves: the gap is 50 times as long as the last save took
_CHECKSUM, _WARNINGS = "_checksum", "_warnings"  # saved with every state


def _checksum(path: Path, arrays: dict[str, np.ndarray]) -> int:
    """It covers the names too, so that no other job's or stage's file passes for this one."""
    total = crc32(f"{path.parent.name} {path.name}".encode())
    for key, array in sorted(arrays.items()):
        total = folded_crc32(array, crc32(f"{key} {array.dtype.str} {array.shape}".encode(), total))
    return total


def _folder_sums(folder: Path) -> State:
    return {entry.name: file_crc32(entry) for entry in folder.iterdir()}


class Checkpoint:
    """Each stage keeps its state under a name. Without a folder nothing is saved.

    A state is believed only if it and the stage's files match their checksums. Otherwise that stage starts again, and
    so do the later ones, which were built on it. `warnings` is the job's growing list: those that a stage gave are
    given again when it is restored.
    """

    def __init__(self, folder: Path | None = None, warnings: Sequence[str] = ()) -> None:
        self.folder, self.warnings, self.due, self.resumed = folder, warnings, time.monotonic() + SOONEST, False
        self.waiting: dict[str, tuple[Callable[[], State], Sequence[str]]] = {}
        self.begun: dict[str, int] = {}  # how many warnings there were when each stage began
        self.files: dict[str, Sequence[DiskArray]] = {}  # that each stage fills
        self.unclaimed = set(folder.glob("*.npz") if folder else ())  # states that no stage has asked for yet

    def restore(self, name: str, files: Sequence[DiskArray] = ()) -> State:
        """What that stage last saved, or nothing. If it fills `files`, each save vouches for what they then hold."""
        self.files[name] = files

        def check(state: State) -> bool:
            listed = [(file, state.pop(file.path.name).reshape(-1, 5).tolist()) for file in files]
            if not all(blocks == file.blocks or file.holds(blocks) for file, blocks in listed):
                return False
            for file, blocks in listed:
                file.blocks = blocks
            return True

        return self._restored(name, check)

    def has_filled(self, name: str, file: DiskArray) -> bool:
        """Whether that stage came to its end, and its file is whole."""
        return bool(self.restore(name, [file])) and file.is_full

    def restore_folder(self, name: str) -> Path | None:
        """The folder of `keep_folder`, if it is whole."""
        folder = self.folder and self.folder / name
        return folder if folder and self._restored(name, lambda state: state == _folder_sums(folder)) else None

    def _restored(self, name: str, check: Callable[[State], bool]) -> State:
        self.begun.setdefault(name, len(self.warnings))
        if not self.folder or not (path := self.folder / f"{name}.npz").exists():
            return {}
        self.unclaimed.discard(path)
        if not self.resumed:
            notice(f"Resuming from the checkpoint in {self.folder.parent}")
        self.resumed = True
        with suppress(InputError, OSError, KeyError):
            arrays = read_arrays(path)
            if np.array_equal(arrays.pop(_CHECKSUM), _checksum(path, arrays)):
                warnings = arrays.pop(_WARNINGS).tolist()
                state = {key: value if value.ndim else value.item() for key, value in arrays.items()}
                if check(state):
                    for line in warnings:
                        warn(line.removeprefix("Warning: "))
                    return state
        notice(f"The checkpoint of the stage {name!r} is not whole, so that work is done again")
        path.unlink()
        return {}

    def keep(self, name: str, state: Callable[[], State], now: bool = False) -> None:
        """Offer a stage's state. When a save is due, the last offer of every stage is asked for and written."""
        if not self.folder:
            return
        while self.unclaimed:  # new work outdates the stages after it
            self.unclaimed.pop().unlink(missing_ok=True)
        self.waiting[name], start = (state, self.warnings[self.begun.get(name, 0) :]), time.monotonic()
        if now or start > self.due:
            self.folder.mkdir(parents=True, exist_ok=True)
            for each, (ask, warnings) in self.waiting.items():
                self._save(self.folder / f"{each}.npz", ask() | {_WARNINGS: np.array(warnings, str)})
            self.waiting.clear()
            self.due = time.monotonic() + min(max(50 * (time.monotonic() - start), SOONEST), LATEST)

    def keep_folder(self, name: str, write: Callable[[Path], object]) -> None:
        """Save a stage whose outcome is a folder of files, which `write` makes."""
        assert self.folder
        shutil.rmtree(folder := self.folder / name, ignore_errors=True)
        write(folder)
        self.keep(name, lambda: _folder_sums(folder), True)

    def _save(self, path: Path, state: State) -> None:
        arrays = {key: to_host(value) for key, value in state.items()}
        for each in self.files.get(path.stem, ()):
            arrays[each.path.name] = np.array(each.blocks, np.int64)
            each.sync()
        with (partial := path.with_name("partial")).open("wb") as file:
            np.savez(file, **arrays, **{_CHECKSUM: _checksum(path, arrays)})  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)

    def withdraw(self) -> None:
        """Drop the offers that are not yet saved, and with them the memory that they hold."""
        self.waiting.clear()

    def array(self, name: str, shape: tuple[int, ...], dtype: Any = np.float32) -> DiskArray:
        """A file beside the states. It keeps what an earlier run wrote into it."""
        assert self.folder
        self.folder.mkdir(parents=True, exist_ok=True)
        return DiskArray(self.folder / f"{name}.npy", shape, dtype)

    def require_space(self, needed: float) -> None:
        assert self.folder
        self.folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self.folder).free + sum(entry.stat().st_size for entry in self.folder.iterdir())
        if needed > free:
            raise InputError(
                f"this job needs {needed / 1e9:.3g} GB of disk in {self.folder.parent}, and {free / 1e9:.3g} GB is free"
            )
