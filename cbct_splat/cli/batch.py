"""`batch`: many scans on a Dask cluster."""

from __future__ import annotations

import json
import logging
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

import cbct_splat as cs
from cbct_splat.cli import options as shared
from cbct_splat.errors import explained
from cbct_splat.memory import free_bytes

_ONE_AT_A_TIME = threading.Lock()  # in each worker, whatever its number of threads: a scan takes all its cores


def _task(scan: Path, output: Path, options: shared.Options) -> tuple[bool, str]:
    from cbct_splat.cli.delivery import reconstruct_into

    try:
        with _ONE_AT_A_TIME:
            return True, "; ".join(reconstruct_into(scan, output, options))
    except Exception as error:
        return False, explained(error)


def _names(scans: Sequence[Path]) -> list[Path]:
    """Each scan's own name, with as many of its folders as it takes to tell it from the others."""
    paths, depths = [scan.with_suffix("") if scan.is_file() else scan for scan in scans], [1] * len(scans)
    while True:
        names = [Path(*path.parts[1:][-depth:]) for path, depth in zip(paths, depths, strict=True)]
        uses = Counter(names)
        if max(uses.values()) == 1:
            return names
        if max(depths) > max(len(path.parts) for path in paths):
            raise cs.InputError(f"two scans would both be written to {uses.most_common(1)[0][0]}: rename one")
        depths = [depth + (uses[name] > 1) for depth, name in zip(depths, names, strict=True)]


def _is_done(scan: Path, output: Path) -> bool:
    """Whether `output` holds this scan's result. Another scan's is left for `reconstruct` to refuse."""
    try:
        source = json.loads((output / "result.json").read_text(encoding="utf-8"))["info"]["scan"]["path"]
        return Path(source).resolve() == scan.resolve()
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _cards(device: Any) -> list[str]:
    if device.name != "cuda":
        return []
    count = device.xp.cuda.runtime.getDeviceCount()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


@contextmanager
def _connected(scheduler: str | None, workers: int | None, options: shared.Options) -> Iterator[Any]:
    """A client. Workers of a local cluster listen on loopback, and share the cards, the cores and the memory."""
    import numba

    try:
        import dask
        from distributed import Client, Nanny, Scheduler, SpecCluster
    except ImportError as error:
        raise cs.BackendError("batch needs Dask: install cbct-splat with the extra [batch]") from error

    with ExitStack() as stack:
        if not scheduler:
            # Dask has the allocator give memory back at once, which makes a scan take a third longer.
            stack.enter_context(dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}))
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
            scheduler = stack.enter_context(SpecCluster(specs, head, silence_logs=logging.CRITICAL)).scheduler_address
        yield stack.enter_context(Client(scheduler))


@click.command()
@click.argument("scans", type=shared.PATH, nargs=-1, required=True)
@shared.output
@click.option("--scheduler", metavar="ADDRESS", help="A Dask scheduler whose workers see the same files.")
@click.option("--workers", type=click.IntRange(1), help="Of the local cluster.  [default: one for each GPU, or one]")
@shared.writing
@shared.reading
@shared.fitting
def batch(scans: tuple[Path, ...], output: Path, scheduler: str | None, workers: int | None, **options: Any) -> None:
    """Reconstruct each of SCANS into a folder of its name. A second run skips what is done."""
    if scheduler and workers:
        raise click.UsageError("--workers is for the local cluster, and --scheduler brings its own")
    options = {name: value.absolute() if isinstance(value, Path) else value for name, value in options.items()}
    paths, waiting, failed = list(dict.fromkeys(Path(os.path.abspath(scan)) for scan in scans)), [], 0
    for scan, name in zip(paths, _names(paths), strict=True):
        if _is_done(scan, output / name) and not options["overwrite"]:
            click.echo(f"{name}: skipped, as it is done")
        else:
            waiting.append((scan, name))
    if not waiting:
        return
    with _connected(scheduler, workers, options) as client:
        from distributed import wait

        running: dict[Any, Path] = {}
        while waiting or running:
            # One scan a worker at a time: Dask blames a worker's death on every task that it had been given.
            while waiting and len(running) < max(len(client.nthreads()), 1):
                scan, name = waiting.pop(0)
                running[client.submit(_task, scan, output.absolute() / name, options | {"quiet": True}, pure=False)] = (
                    name
                )
            for future in wait(list(running), return_when="FIRST_COMPLETED").done:
                good, text = future.result() if future.status == "finished" else (False, "its worker kept dying")
                click.echo(f"{running.pop(future)}: {'' if good else 'FAILED: '}{text}")
                failed += not good
    if failed:
        raise click.ClickException(f"{failed} of {len(paths)} scans failed")
