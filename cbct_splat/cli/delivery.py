"""From a scan's path to a folder of outputs, in a way that survives being stopped."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
from filelock import FileLock, Timeout

import cbct_splat as cs
from cbct_splat.cli import options as shared
from cbct_splat.cli.arguments import as_found, keywords, scan_from
from cbct_splat.cli.origin import origin_of
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.io.manifest import own_files
from cbct_splat.io.report import thinned, write_report
from cbct_splat.io.result_folder import FITTED, check_destination, saving
from cbct_splat.io.viewers import WRITERS, check_shape
from cbct_splat.messages import collected

REPORT, CHECKPOINT, LOCK = "report.html", ".cbct-splat", "lock"
_JOB_FOLDER = re.compile(r"[0-9a-f]{16}-\d+\.\d+")  # as a job names its own in the checkpoint's folder


@contextmanager
def _checkpoint_in(output: Path) -> Iterator[Path]:
    """A folder that only this run uses. It stays after a failure, if there is work in it. It may be a link."""
    folder, was_there, keep = output / CHECKPOINT, output.exists(), False
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK, timeout=0).acquire()
    except Timeout:
        raise cs.InputError(f"another run is writing into {output}") from None
    try:
        with lock:
            try:
                yield folder
            except BaseException as error:
                if keep := any(folder.glob("*/*.npz")):
                    note = f"The work so far is in {folder}: the same command goes on from there."
                    click.echo(f"\n{note}", err=True) if isinstance(error, KeyboardInterrupt) else error.add_note(note)
                raise
            finally:
                for entry in () if keep else list(folder.iterdir()):
                    if _JOB_FOLDER.fullmatch(entry.name):
                        shutil.rmtree(entry, ignore_errors=True)
    finally:
        if not keep:
            with suppress(OSError):  # a folder stays if anything else is in it
                (folder / LOCK).unlink(missing_ok=True)
                folder.rmdir()
                if not was_there:
                    output.rmdir()


def extra_files(options: shared.Options) -> list[str]:
    """Those that the options ask for, beyond what `Result.save` writes."""
    return [WRITERS[name][0] for name in options["formats"] if name in WRITERS] + [REPORT] * options["report"]


def _spare_the_scan(sources: list[Path], output: Path) -> None:
    """The user may have put the scan's images under a name that the earlier result lists."""
    replaced = {output.resolve() / name for name in own_files(output)}
    for source in sources if replaced else ():
        if {source.resolve(), source.parent.resolve() / source.name} & replaced:
            raise cs.InputError(
                f"{source} is read as part of the scan, but the earlier result in {output} lists it as its own: "
                "choose another output folder, and see that the scan's description names only the scanner's images"
            )


def reconstruct_into(path: Path, output: Path, options: shared.Options) -> list[str]:
    """Returns what to tell the user."""
    writers = dict(WRITERS[name] for name in options["formats"] if name in WRITERS)
    check_destination(output, options["overwrite"], extra_files(options) + [FITTED] * bool(options["energy_kev"]))
    origin, sources = origin_of(path, options)
    _spare_the_scan(sources, output)
    scan = scan_from(path, options)
    arguments = keywords(scan, options) | {"energy_kev": options["energy_kev"]}
    given = cs.read_calibration(options["calibration"]) if options["calibration"] else None
    if "dicom" in writers and (given.blind if given else options["blind"] or scan.spectrum is None):
        raise cs.InputError("DICOM holds Hounsfield units, which need a spectrum: give --kvp")
    if grid := arguments["grid"] or scan.grid:
        check_shape(grid.shape, options["formats"])

    with _checkpoint_in(output) as checkpoint:
        result = cs.reconstruct(scan, method=options["method"], checkpoint=checkpoint, **arguments)
        with saving(result, output, options["overwrite"], origin) as folder:
            if options["report"]:
                fdk, shown = None, thinned(result, options["memory_gb"])
                with collected(muted=True):
                    if options["method"] != "fdk" and Orbit.of(scan.geometry).is_planar:
                        beside: shared.Options = as_found(arguments, result) | {"grid": shown.grid}
                        fdk = cs.reconstruct(scan, method="fdk", checkpoint=checkpoint, **beside).volume
                    write_report(result, shown, scan, fdk, folder / REPORT)
            for name, write in writers.items():
                write(result, folder / name)
        lines = _summary(result, output)
        del result  # its volume may be a file of the checkpoint
    return lines


def _summary(result: cs.Result, output: Path) -> list[str]:
    info, lines = result.info, []
    for title, entries in (("Prepared with", info["preparation"]), ("Calibrated", info.get("calibration", {}))):
        found = [
            f"{name} {value if isinstance(value, str) else f'{value:.4g}'}" for name, value in entries.items() if value
        ]
        lines += [f"{title}: {', '.join(found)}"] * bool(found)
    if "fit_binning" in info:
        lines.append(f"Fitted with --fit-bin {info['fit_binning']}, then sharpened at full resolution")
    size, took = " x ".join(map(str, result.grid.shape)), f"{info['seconds']:.1f} s ({info['backend']})"
    return [*lines, f"{size} voxels of {result.grid.voxel_mm:.4g} mm in {took}, written to {output}"]
