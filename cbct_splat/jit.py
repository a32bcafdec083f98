"""Numba's decorators, made safe for callers that have threads or processes of their own."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import numba
from numba.core import event

from cbct_splat.errors import BackendError
from cbct_splat.messages import notice

inline = numba.njit(error_model="numpy", forceinline=True)  # for helpers that melt into their callers


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compiled on first use, and kept on disk."""
    try:
        return numba.njit(function, cache=True, error_model="numpy", parallel=parallel)
    except RuntimeError as error:
        raise BackendError(
            "the compiled kernels have no place, as the installation and the home folder are read-only: "
            "set NUMBA_CACHE_DIR to a folder that you can write"
        ) from error


class _Pool:
    """Numba's threads. Its work queue aborts if two callers overlap, and GNU OpenMP aborts in a forked process."""

    lock, lost = threading.Lock(), False

    @classmethod
    def after_fork(cls) -> None:
        cls.lock = threading.Lock()
        with suppress(ValueError):  # no threads were started yet
            cls.lost = numba.threading_layer() == "omp" and sys.platform == "linux"


def threaded(function: Callable[..., None]) -> Callable[..., None]:
    """A `kernel` with a `prange` loop, to be called from Python."""
    compiled = kernel(function, parallel=True)

    @wraps(function)
    def run(*arguments: Any) -> None:
        if _Pool.lost:
            raise BackendError(
                "this process was forked after the CPU kernels' threads had started, and cannot use them: "
                'start it with multiprocessing.get_context("spawn")'
            )
        with _Pool.lock:
            compiled(*arguments)

    return run


class _CompileNotice(event.Listener):
    """Says once why the first run is slow. Numba sends no event for code that it finds in its cache."""

    said = False

    def on_start(self, compilation: event.Event) -> None:
        if not self.said and compilation.data["dispatcher"].__module__.startswith("cbct_splat"):
            self.said = True
            notice("Compiling the CPU kernels for this machine. Later runs load them from disk.")

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_Pool.after_fork)
