"""From a scan's path to a folder of outputs, in a way that survives being stopped."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from filelock import FileLock, Timeout

import cbct_splat as cs
from cbct_splat.cli import options as shared
from cbct_splat.cli.arguments import as_found, keywords, scan_from
from cbct_splat.io.report import thinned, write_report
from cbct_splat.io.result_folder import check_destination, saving
from cbct_splat.io.staging import PARTIAL
from cbct_splat.io.viewers import WRITERS
from cbct_splat.orbit import Orbit

REPORT, CHECKPOINT = "report.html", ".cbct-splat"


@contextmanager
def _checkpoint_in(output: Path) -> Iterator[Path]:
    """A folder that only this run uses. It stays after a failure, if there is work in it."""
    folder, was_there, keep = output / CHECKPOINT, output.exists(), True
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / "lock", timeout=0):
            for left_by_a_kill in output.glob(f"{PARTIAL}*"):
                shutil.rmtree(left_by_a_kill)
            yield folder
        keep = False
    except Timeout:
        raise cs.InputError(f"another run is writing into {output}") from None
    except BaseException as error:
        if keep := any(folder.glob("*/*.npz")):
            note = f"The work so far is in {folder}: the same command goes on from there."
            click.echo(f"\n{note}", err=True) if isinstance(error, KeyboardInterrupt) else error.add_note(note)
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)
            if not was_there and not any(output.iterdir()):
                output.rmdir()


def reconstruct_into(path: Path, output: Path, options: shared.Options) -> list[str]:
    """Returns what to tell the user."""
    writers = dict(WRITERS[name] for name in options["formats"] if name in WRITERS)
    check_destination(output, options["overwrite"], [*writers, *[REPORT] * options["report"]])
    scan = scan_from(path, options)
    arguments = keywords(scan, options) | {"energy_kev": options["energy_kev"]}
    given = cs.read_calibration(options["calibration"]) if options["calibration"] else None
    if "dicom" in writers and (given.blind if given else options["blind"] or scan.spectrum is None):
        raise cs.InputError("DICOM holds Hounsfield units, which need a spectrum: give --kvp")

    with _checkpoint_in(output) as checkpoint:
        result = cs.reconstruct(scan, method=options["method"], checkpoint=checkpoint, **arguments)
        with saving(result, output, options["overwrite"]) as folder:
            if options["report"]:
                fdk, shown = None, thinned(result, options["memory_gb"])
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
    lines += ["Check the voltage: see `doubt` in result.json"] * ("doubt" in info)
    if "fit_binning" in info:
        lines.append(f"Fitted with --fit-bin {info['fit_binning']}, then sharpened at full resolution")
    size, took = " x ".join(map(str, result.grid.shape)), f"{info['seconds']:.1f} s ({info['backend']})"
    return [*lines, f"{size} voxels of {result.grid.voxel_mm:.4g} mm in {took}, written to {output}"]
