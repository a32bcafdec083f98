"""`batch`: many scans on a Dask cluster."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

import cbct_splat as cs
from cbct_splat.cli import options as shared
from cbct_splat.cli.cluster import connected
from cbct_splat.errors import MENDABLE, explained
from cbct_splat.messages import LOGGER, collected, printed, silence_notices

_ONE_AT_A_TIME = threading.Lock()  # in each worker, whatever its number of threads: a scan takes all its cores


class _Outcome(NamedTuple):
    good: bool
    text: str
    warnings: Sequence[str] = ()


def _task(scan: Path, output: Path, options: shared.Options) -> _Outcome:
    """In a worker, whose standard error may be on another machine: the warnings travel back to the user."""
    from cbct_splat.cli.delivery import reconstruct_into

    with _ONE_AT_A_TIME, printed(), collected(muted=True) as warnings:
        if options["quiet"]:
            silence_notices()
        try:
            if outcome := _earlier(scan, output, options):  # from a worker that was lost just as it finished
                return outcome
            return _Outcome(True, "; ".join(reconstruct_into(scan, output, options | {"quiet": True})), warnings)
        except Exception as error:
            return _Outcome(False, explained(error), warnings)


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


def _earlier(scan: Path, output: Path, options: shared.Options) -> _Outcome | None:
    """What to say of the result that is in `output` already, if there is one."""
    from cbct_splat.cli.delivery import extra_files
    from cbct_splat.cli.origin import check_done, origin_of
    from cbct_splat.io.manifest import read_manifest

    if options["overwrite"] or not (manifest := read_manifest(output)):
        return None
    try:
        origin = origin_of(scan, options)[0]
    except MENDABLE as error:
        return _Outcome(False, explained(error))
    try:
        check_done(output, manifest, origin, extra_files(options))
        return _Outcome(True, "skipped, as it is done", list(manifest["info"].get("warnings", ())))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return _Outcome(False, f"{output} holds a result, but {error}: run this scan with --overwrite to replace it")


def _on_cluster(
    client: Any, waiting: list[tuple[Path, Path]], output: Path, options: shared.Options
) -> Iterator[tuple[Path, _Outcome]]:
    from distributed import wait

    running: dict[Any, Path] = {}
    while waiting or running:
        # One scan a worker at a time: Dask blames a worker's death on every task that it had been given.
        while waiting and len(running) < max(len(client.nthreads()), 1):
            scan, name = waiting.pop(0)
            running[client.submit(_task, scan, output.absolute() / name, options, pure=False)] = name
        for future in wait(list(running), return_when="FIRST_COMPLETED").done:
            if future.status == "error":
                yield running.pop(future), _Outcome(False, f"its worker died or cannot run it: {future.exception()}")
            else:
                yield running.pop(future), future.result()


def _tell(name: Path, outcome: _Outcome) -> bool:
    for line in outcome.warnings:
        LOGGER.warning("%s [%s]", line, name)
    click.echo(f"{name}: {'' if outcome.good else 'FAILED: '}{outcome.text}")
    return outcome.good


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
    paths = list(dict.fromkeys(Path(os.path.abspath(scan)) for scan in scans))
    paths = [path for path in paths if path.resolve() != output.resolve()] or paths  # as from scans/* -o scans/results
    waiting, good = [], 0
    for scan, name in zip(paths, _names(paths), strict=True):
        if outcome := _earlier(scan, output / name, options):
            good += _tell(name, outcome)
        else:
            waiting.append((scan, name))
    if waiting:
        with connected(scheduler, workers, options) as client:
            good += sum(_tell(*each) for each in _on_cluster(client, waiting, output, options))
    if good < len(paths):
        raise click.ClickException(f"{len(paths) - good} of {len(paths)} scans failed")
