"""`reconstruct` and `compare`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

import cbct_splat as cs
from cbct_splat.cli import options as shared
from cbct_splat.messages import collected
from cbct_splat.settings import METHODS


@click.command()
@click.argument("scan", type=shared.PATH)
@shared.output
@shared.writing
@shared.reading
@shared.fitting
def reconstruct(scan: Path, output: Path, **options: Any) -> None:
    """Reconstruct SCAN: a scanner's folder or an .npz scan file. After a stop, the same command goes on."""
    from cbct_splat.cli.delivery import reconstruct_into

    click.echo("\n".join(reconstruct_into(scan, output, options)))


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
    from cbct_splat.cli.arguments import as_found, keywords, scan_from
    from cbct_splat.io.manifest import COMPARED, PICTURE, TABLE, compared_files
    from cbct_splat.io.picture import side_by_side
    from cbct_splat.io.result_folder import write_volume
    from cbct_splat.io.scan_file import read_truth
    from cbct_splat.io.staging import check_free, staged
    from cbct_splat.metrics import roughness_hu

    check_free(output, COMPARED, overwrite, compared_files)
    if options["blind"]:
        raise cs.InputError("the baselines need a spectrum, so compare cannot be --blind")
    data = scan_from(scan, options)
    arguments = keywords(data, options)
    ours = cs.reconstruct(data, **arguments)
    with collected(muted=True):
        results = {method: cs.reconstruct(data, method=method, **as_found(arguments, ours)) for method in METHODS[1:]}
    results["splat"] = ours
    truth = read_truth(scan, data) if ours.grid == data.grid else None
    table = {
        method: (cs.score(result.volume, truth) if truth else {"rough_hu": roughness_hu(result, ours)})
        | {"seconds": result.info["seconds"]}
        for method, result in results.items()
    }
    shared.echo_table(table)
    with staged(output, overwrite, compared_files, TABLE) as folder:
        volumes = {method: result.volume for method, result in results.items()}
        for method, volume in volumes.items():
            write_volume(volume, folder / f"{method}.npy")
        side_by_side(
            ({"truth": truth.truth} if truth else {}) | volumes, ours.volume, ours.energy_kev, folder / PICTURE
        )
        (folder / TABLE).write_text(json.dumps(table, indent=1), encoding="utf-8")
    click.echo(f"Picture: {output / PICTURE}")
