"""The state of a long job on disk, so that the same job can go on from there."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.arrays import to_host
from cbct_splat.disk.archives import read_arrays
from cbct_splat.disk.array import DiskArray
from cbct_splat.errors import InputError
from cbct_splat.messages import notice

State = dict[str, Any]  # numbers and arrays
SOONEST, LATEST = 2.0, 20.0  # seconds between saves: the gap is 50 times as long as the last save took


class Checkpoint:
    """Each stage keeps its state under a name. Without a folder nothing is saved."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder, self.due, self.resumed = folder, time.monotonic() + SOONEST, False
        self.waiting: dict[str, Callable[[], State]] = {}

    def restore(self, name: str) -> State:
        """What that stage last saved, or nothing."""
        if not self.folder or not (path := self.folder / f"{name}.npz").exists():
            return {}
        if not self.resumed:
            notice(f"Resuming from the checkpoint in {self.folder.parent}")
        self.resumed = True
        return {key: value if value.ndim else value.item() for key, value in read_arrays(path).items()}

    def keep(self, name: str, state: Callable[[], State], now: bool = False) -> None:
        """Offer a stage's state. When a save is due, the last offer of every stage is asked for and written."""
        if not self.folder:
            return
        self.waiting[name], start = state, time.monotonic()
        if now or start > self.due:
            self.folder.mkdir(parents=True, exist_ok=True)
            for each, ask in self.waiting.items():
                with (partial := self.folder / "partial").open("wb") as file:
                    np.savez(file, **{key: to_host(value) for key, value in ask().items()})  # type: ignore[arg-type]
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self.folder / f"{each}.npz")
            self.waiting.clear()
            self.due = time.monotonic() + min(max(50 * (time.monotonic() - start), SOONEST), LATEST)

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
