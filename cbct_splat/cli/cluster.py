"""The Dask cluster of `batch`: the user's, or one of our own on loopback."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any

import cbct_splat as cs
from cbct_splat.cli.options import Options
from cbct_splat.memory import free_bytes

CONNECT_SECONDS = 10  # Dask tries again and again until then, even where the port is closed


def _cards(device: Any) -> list[str]:
    if device.name != "cuda":
        return []
    count = device.xp.cuda.runtime.getDeviceCount()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


@contextmanager
def _local_cluster(workers: int | None, options: Options) -> Iterator[str]:
    """Its address. The workers share the cards, the cores and the memory."""
    import dask
    import numba
    from distributed import Nanny, Scheduler, SpecCluster

    device = cs.get_backend(options["backend"])
    cards, options["backend"] = _cards(device), device.name
    count = workers or len(cards) or 1
    if count > 1:
        options["memory_gb"] = options["memory_gb"] or free_bytes() / 1e9 / count
    quiet, specs = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}, {}
    for k in range(count):
        env = {"NUMBA_NUM_THREADS": str(max(numba.config.NUMBA_NUM_THREADS // count, 1))}
        env |= {"CUDA_VISIBLE_DEVICES": cards[k % len(cards)]} if cards else {}
        own = {"nthreads": 1, "memory_limit": 0, "env": env, "silence_logs": logging.CRITICAL}
        specs[k] = {"cls": Nanny, "options": quiet | own}
    head = {"cls": Scheduler, "options": quiet | {"dashboard": False}}
    with (
        # Dask has the allocator give memory back at once, which makes a scan take a third longer.
        dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}),
        SpecCluster(specs, head, silence_logs=logging.CRITICAL) as cluster,
    ):
        yield cluster.scheduler_address


@contextmanager
def connected(scheduler: str | None, workers: int | None, options: Options) -> Iterator[Any]:
    """A client. A scheduler that is not there, or is lost within the block, ends in a plain error."""
    try:
        from distributed import Client
        from distributed.client import ClosedClientError
        from distributed.utils import silence_logging_cmgr
    except ImportError as error:
        raise cs.BackendError("batch needs Dask: install cbct-splat with the extra [batch]") from error

    with ExitStack() as stack:
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL + 1))  # it logs a lost connection with a traceback
        address = scheduler or stack.enter_context(_local_cluster(workers, options))
        try:
            client = stack.enter_context(Client(address, timeout=CONNECT_SECONDS))
        except (OSError, ValueError, AssertionError) as error:
            raise cs.BackendError(
                f"cannot reach a Dask scheduler at {address}: check the address, and that it is running ({error})"
            ) from error
        try:
            yield client
        except BrokenPipeError:  # of our own output
            raise
        except (OSError, CancelledError, ClosedClientError) as error:
            raise cs.BackendError(
                f"the connection to the Dask scheduler at {address} was lost. Once it runs again, the same command "
                "skips what is done and goes on with the rest"
            ) from error
