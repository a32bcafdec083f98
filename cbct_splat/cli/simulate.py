"""`demo` and `simulate`."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import click

import cbct_splat as cs
from cbct_splat.cli import options as shared
from cbct_splat.messages import collected

PHANTOM = click.Choice(["lung", "teeth", "broccoli"])
PICTURE = "demo.png"
size_option = click.option(
    "--size", type=click.IntRange(8), default=64, show_default=True, help="Voxels along each side."
)


def scanner_option(lifelike: bool) -> Any:
    return click.option(
        "--lifelike/--ideal",
        default=lifelike,
        show_default=True,
        help="A micro-CT scanner with the usual blur, glare, scatter and electronics, or the paper's, with none.",
    )


@click.command()
@click.option("-o", "--output", type=shared.PATH, default="out", show_default=True, help="The folder to write.")
@shared.overwrite
@click.option("--phantom", type=PHANTOM, default="lung", show_default=True)
@size_option
@scanner_option(lifelike=True)
@shared.backend
def demo(output: Path, overwrite: bool, phantom: str, size: int, lifelike: bool, backend: str) -> None:
    """Simulate a scan with metal, reconstruct it, and draw truth, FDK and ours."""
    from cbct_splat.io.manifest import own_files
    from cbct_splat.io.picture import side_by_side
    from cbct_splat.io.result_folder import check_destination, saving

    overwrite = overwrite or PICTURE in own_files(output)  # an earlier demo is nobody's work
    check_destination(output, overwrite, [PICTURE])
    device = cs.get_backend(backend)
    click.echo(f"Simulating the {phantom} phantom", err=True)
    simulation = cs.simulate(phantom, size, flaws=cs.Flaws() if lifelike else None)
    result = cs.reconstruct(simulation.scan, backend=device, progress=True)
    with collected(muted=True):
        volumes = {"FDK": cs.fdk(simulation.scan, backend=device), "splat": result.volume}
    scores = {name: cs.score(volume, simulation) for name, volume in volumes.items()}
    shared.echo_table(scores)
    with saving(result, output, overwrite) as folder:
        titled = {f"{name}: {scores[name]['psnr']:.1f} dB": volume for name, volume in volumes.items()}
        side_by_side({"truth": simulation.truth} | titled, simulation.truth, result.energy_kev, folder / PICTURE)
    click.echo(f"Picture: {output / PICTURE}")


def _is_simulated(path: Path) -> bool:
    """Whether it is a scan file with its truth. A measured scan cannot be made again."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {"projections.npy", "truth.npy"} <= set(archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


@click.command()
@click.argument("phantom", type=PHANTOM, default="lung")
@click.option("-o", "--output", type=shared.PATH, required=True, help="The .npz file to write.")
@shared.overwrite
@size_option
@scanner_option(lifelike=False)
@click.option("--views", type=click.IntRange(1), help="[default: 720 at size 256, and in proportion; 384 if lifelike]")
@click.option("--photons", type=float, default=1e5, show_default=True, help="For each pixel in air.")
@click.option("--seed", type=click.IntRange(0), default=0)
@shared.beam
def simulate(
    phantom: str,
    output: Path,
    overwrite: bool,
    size: int,
    lifelike: bool,
    views: int | None,
    photons: float,
    seed: int,
    **beam: Any,
) -> None:
    """Write a simulated scan of PHANTOM, with its truth. The default beam is 90 kV behind 0.5 mm Al."""
    from cbct_splat.io.reading import checked_overrides
    from cbct_splat.io.recipe import spectrum_from
    from cbct_splat.io.staging import check_free

    output = output if output.suffix.lower() == ".npz" else output.with_name(output.name + ".npz")
    check_free(output.parent, [output.name], overwrite, lambda _: [output.name] * _is_simulated(output))
    spectrum = spectrum_from({"kvp": 90, "filters_mm": {"Al": 0.5}} | checked_overrides(beam))
    flaws = cs.Flaws() if lifelike else None
    simulation = cs.simulate(phantom, size, spectrum=spectrum, views=views, photons=photons, seed=seed, flaws=flaws)
    cs.write_scan(output, simulation, overwrite)
    click.echo(f"Written to {output}")
