"""`reconstruct` and `compare`."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import cbct_splat as cs
from cbct_splat.cli import options as shared
from cbct_splat.settings import METHODS, Preparation

REPORT = "report.html"


def _as_found(arguments: shared.Options, result: cs.Result) -> shared.Options:
    """The arguments for another method on the same grid and alignment."""
    found = {name: result.info["preparation"][name] for name in ("axis_shift_px", "roll_deg", "reverse")}
    preparation: Preparation = replace(arguments["preparation"], **found)
    return arguments | {"grid": result.grid, "preparation": preparation}


@click.command()
@click.argument("scan", type=shared.PATH)
@shared.output
@click.option("--method", type=click.Choice(METHODS), default="splat", show_default=True)
@click.option("--energy-kev", type=float, help="The energy of the volume.  [default: the spectrum's mean]")
@click.option(
    "--format",
    "formats",
    type=click.Choice(["tiff", "nifti", "dicom", "npy"]),
    multiple=True,
    default=["tiff"],
    show_default=True,
    help="Written beside volume.npy. Repeat for more.",
)
@click.option("--report/--no-report", default=True, help="Whether to write report.html.")
@shared.reading
@shared.fitting
def reconstruct(
    scan: Path,
    output: Path,
    overwrite: bool,
    method: str,
    energy_kev: float | None,
    formats: tuple[str, ...],
    report: bool,
    **options: Any,
) -> None:
    """Reconstruct SCAN: a scanner's folder or an .npz scan file."""
    from cbct_splat.io.report import write_report
    from cbct_splat.io.result_folder import check_destination, saving
    from cbct_splat.io.viewers import WRITERS
    from cbct_splat.orbit import Orbit

    writers = dict(WRITERS[name] for name in formats if name in WRITERS)
    check_destination(output, overwrite, [*writers, *[REPORT] * report])
    data = shared.read(scan, options)
    if "dicom" in formats and data.spectrum is None:
        raise cs.InputError("DICOM holds Hounsfield units, which need a spectrum: give --kvp")
    arguments: shared.Options = shared.arguments(data, options) | {"energy_kev": energy_kev}
    result = cs.reconstruct(data, method=method, **arguments)
    with saving(result, output, overwrite) as folder:
        for name, write in writers.items():
            write(result, folder / name)
        if report:
            beside = method != "fdk" and Orbit.of(data.geometry).is_planar
            fdk = cs.reconstruct(data, method="fdk", **_as_found(arguments, result)).volume if beside else None
            write_report(result, data, fdk, folder / REPORT)
    if found := [f"{name} {value:.4g}" for name, value in result.info["preparation"].items() if value]:
        click.echo(f"Prepared with: {', '.join(found)}")
    size = " x ".join(map(str, result.grid.shape))
    took = f"{result.info['seconds']:.1f} s ({result.info['backend']})"
    click.echo(f"{size} voxels of {result.grid.voxel_mm:.4g} mm in {took}, written to {output}")


@click.command()
@click.argument("scan", type=shared.PATH)
@shared.output
@shared.reading
@shared.fitting
def compare(scan: Path, output: Path, overwrite: bool, **options: Any) -> None:
    """Run FDK, LI, NMAR and splat on SCAN: a table and a picture.

    A simulated scan is scored against its truth. For any other, the table has each method's roughness: the RMS
    difference between neighbouring voxels in the bulk of the object, which streaks and noise raise.
    """
    import numpy as np

    from cbct_splat.io.picture import side_by_side
    from cbct_splat.io.scan_file import read_truth
    from cbct_splat.io.staging import refuse_existing, staged
    from cbct_splat.metrics import roughness_hu

    if not overwrite:
        refuse_existing(output, ["compare.png", "compare.json", *(f"{method}.npy" for method in METHODS)])
    data = shared.read(scan, options)
    arguments = shared.arguments(data, options)
    ours = cs.reconstruct(data, **arguments)
    results = {method: cs.reconstruct(data, method=method, **_as_found(arguments, ours)) for method in METHODS[1:]} | {
        "splat": ours
    }
    truth = read_truth(scan, data) if ours.grid == data.grid else None
    table = {
        method: (cs.score(result.volume, truth) if truth else {"rough_hu": roughness_hu(result, ours)})
        | {"seconds": result.info["seconds"]}
        for method, result in results.items()
    }
    shared.echo_table(table)
    with staged(output, overwrite) as folder:
        volumes = {method: result.volume for method, result in results.items()}
        for method, volume in volumes.items():
            np.save(folder / f"{method}.npy", volume)
        side_by_side(
            ({"truth": truth.truth} if truth else {}) | volumes, ours.volume, ours.energy_kev, folder / "compare.png"
        )
        (folder / "compare.json").write_text(json.dumps(table, indent=1), encoding="utf-8")
    click.echo(f"Picture: {output / 'compare.png'}")
