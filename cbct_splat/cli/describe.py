"""`info` and `init`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import cbct_splat as cs
from cbct_splat.cli import options as shared
from cbct_splat.errors import NoImagesError
from cbct_splat.messages import collected


def _echo(entries: dict[str, Any]) -> None:
    for name, value in entries.items():
        click.echo(f"  {name + ':':30} {f'{value:.5g}' if isinstance(value, float) else value}")


def _detector_rows(scan: cs.Scan) -> dict[str, Any]:
    blur, glare, unknown = scan.detector.blur_mm, scan.detector.glare, "not stated: found from the scan"
    return {
        "blur": unknown
        if blur is None
        else f"{blur:.4g} mm, or {blur / scan.geometry.pitch_mm[1]:.3g} of these pixels",
        "glare": unknown if glare is None else glare,
    }


def _describe_scan(path: Path, options: shared.Options) -> None:
    from cbct_splat.cli.arguments import overrides, scan_from
    from cbct_splat.geometry.orbit import Orbit
    from cbct_splat.io.reading import is_scan_file, notes_of, overridden_recipe
    from cbct_splat.io.recipe import HANDEDNESS
    from cbct_splat.preprocess import prepare

    if not is_scan_file(path):
        recipe = overridden_recipe(path, overrides(options))
        click.echo("From the scanner's file")
        recipe.assumed = recipe.assumed if "vectors" in recipe.values else HANDEDNESS | recipe.assumed
        _echo(notes_of(recipe))
        try:
            recipe.images()
        except NoImagesError as error:
            click.echo(f"No images: {error}")
            return
    scan = scan_from(path, options)
    orbit = Orbit.of(scan.geometry)
    orbit.check_plausible()
    grid = scan.grid or orbit.field_of_view()
    click.echo("As read")
    _echo({
        "views, rows, columns": scan.projections.shape,
        "binning": options["binning"],
        "trajectory": f"circular, {orbit.arc_deg:.1f} degrees" if orbit.is_planar else "helical or free",
        "spectrum": f"mean {scan.spectrum.mean_kev:.1f} keV" if scan.spectrum else "none: give --kvp and --filter",
        **_detector_rows(scan),
        "volume (z, y, x)": f"{grid.shape} voxels of {grid.voxel_mm:.5g} mm",
    })  # fmt: skip
    click.echo("Estimated from the data")
    _echo(
        prepare(scan, binning=-(-max(scan.geometry.detector_shape) // 256), every=len(scan.geometry) // 360 + 1).found
    )


def _describe_machine(check: bool) -> None:
    from cbct_splat.checks import compare_backends

    cpu = cs.get_backend("cpu")
    click.echo(f"cbct-splat {cs.__version__}")
    try:
        pairs = [(cs.get_backend("cuda"), cpu)]
        _echo({"cuda": f"ready, {pairs[0][0].free_bytes() / 1e9:.1f} GB free"})
    except cs.BackendError as error:
        pairs = []
        _echo({"cuda": error})
    _echo({"cpu": f"ready, {cpu.free_bytes() / 1e9:.1f} GB free"})
    failed = False
    for tested, trusted in [*pairs, (cpu, cs.get_backend("reference"))] if check else ():
        click.echo(f"Relative error of {tested.name} against {trusted.name}")
        rows = compare_backends(tested, trusted)
        _echo(
            {row.kernel: f"{row.error:.1e}  {'ok' if row.passed else 'FAILED'} (limit {row.limit:.0e})" for row in rows}
        )
        failed |= not all(row.passed for row in rows)
    if failed:
        raise click.ClickException("the back ends disagree")


@click.command()
@click.argument("scan", type=shared.PATH, required=False)
@click.option(
    "--check",
    is_flag=True,
    help="Test every kernel and gradient: the GPU against the CPU, and the CPU against the reference.",
)
@shared.reading
def info(scan: Path | None, check: bool, **options: Any) -> None:
    """Say what is understood and assumed of SCAN, or what this machine can run."""
    if scan:
        with collected():  # the scanner's file is read twice, and each warning is told once
            _describe_scan(scan, options)
    if check or not scan:
        _describe_machine(check)


@click.command()
@click.argument("folder", type=shared.PATH, default=".")
@shared.overwrite
def init(folder: Path, overwrite: bool) -> None:
    """Write a scan.toml into FOLDER, to describe any other scanner's images."""
    from cbct_splat.io.generic import TEMPLATE
    from cbct_splat.io.staging import staged

    with staged(folder, overwrite) as scratch:
        (scratch / TEMPLATE.name).write_bytes(TEMPLATE.read_bytes())
    click.echo(f"Fill in {folder / TEMPLATE.name}, then check it with `cbct-splat info` on that folder")
