"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cbct_splat.backends import NAMES
from cbct_splat.messages import silence_notices
from cbct_splat.settings import METHODS, PRESETS

Options = dict[str, Any]
PATH, FILE = click.Path(path_type=Path), click.Path(exists=True, dir_okay=False, path_type=Path)


def _together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _layers(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, float] | None:
    layers: dict[str, float] = {}
    for text in texts:
        name, _, thickness = text.rpartition(":")
        try:
            layers[name] = layers.get(name, 0) + float(thickness.removesuffix("mm") if name else "")
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a material and its thickness in mm, such as Al:0.5") from None
    return layers or None


def _quiet(context: click.Context, parameter: click.Parameter, quiet: bool) -> bool:
    if quiet:
        silence_notices()
    return quiet


backend = click.option("--backend", type=click.Choice(NAMES), default="auto", show_default=True)
overwrite = click.option("--overwrite", is_flag=True, help="Replace an earlier result. Other files stay.")
output = _together(click.option("-o", "--output", type=PATH, required=True, help="The folder to write."), overwrite)
beam = _together(
    click.option("--kvp", type=float, help="The tube's voltage in kV."),
    click.option("--anode", help="The anode's element.  [default: W]"),
    click.option(
        "--filter",
        "filters_mm",
        multiple=True,
        callback=_layers,
        metavar="Al:0.5",
        help="A filter and its thickness in mm. Repeat for more.",
    ),
    click.option("--spectrum", type=FILE, help="A text file of keV and weight, in place of the three above."),
)
reading = _together(
    beam,
    click.option("--bin", "binning", type=click.IntRange(1), default=1, help="Average N x N pixels."),
    click.option("--memory-gb", type=float, help="The most memory to take.  [default: what is free]"),
    click.option("--every", type=click.IntRange(1), default=1, help="Keep every Nth view."),
    click.option("--source-origin-mm", type=float, help="From the source to the axis."),
    click.option("--source-detector-mm", type=float, help="From the source to the detector."),
    click.option("--pixel-mm", type=float, help="The size of a pixel before binning."),
    click.option("--detector-offset-mm", type=float, nargs=2, help="Towards later rows, and towards later columns."),
    click.option("--angles", "angles_deg", type=PATH, help="A table or dataset with each view's angle in degrees."),
    click.option("--white-level", type=float, help="The counts that air reads."),
    click.option(
        "--blur-px", type=float, help="The blur's standard deviation, in pixels before binning.  [default: estimated]"
    ),
    click.option("--glare", type=float, help="The share of the light that spreads far.  [default: estimated]"),
)
fitting = _together(
    backend,
    click.option("--preset", type=click.Choice(list(PRESETS)), default="default", show_default=True),
    click.option(
        "--material", "materials", multiple=True, metavar="Au|C2H4:0.94", help="What is inside. Repeat for more."
    ),
    click.option(
        "--window",
        default="ramp",
        show_default=True,
        help="The filter of FDK, LI and NMAR: ramp, shepp-logan, cosine, hamming or hann.",
    ),
    click.option("--voxel-mm", type=float, help="[default: the detector's resolution]"),
    click.option(
        "--shape", type=int, nargs=3, metavar="Z Y X", help="The volume's size in voxels.  [default: the field of view]"
    ),
    click.option("--centre-mm", type=float, nargs=3, metavar="X Y Z", help="The volume's centre."),
    click.option("--air-level", type=float, help="What air reads, as -log T.  [default: estimated]"),
    click.option(
        "--axis-shift-px",
        type=float,
        help="The axis's shift towards later columns, in binned pixels.  [default: estimated]",
    ),
    click.option("--roll-deg", type=float, help="The detector's roll.  [default: estimated]"),
    click.option(
        "--reverse/--no-reverse",
        default=None,
        help="Whether it turned against the file's angles.  [default: estimated]",
    ),
    click.option("--keep-rings", is_flag=True, help="Leave the pixels' gains alone."),
    click.option("--no-prepare", is_flag=True, help="Estimate and mend nothing."),
    click.option("--no-calibrate", is_flag=True, help="Believe the stated spectrum, and assume no scatter."),
    click.option(
        "--calibration",
        type=click.Path(exists=True, path_type=Path),
        help="Use that of an earlier result: its folder or calibration.json.",
    ),
    click.option("--blind", is_flag=True, help="Fit hardening and scatter with no spectrum. Values are then relative."),
    click.option(
        "--fit-bin",
        type=click.IntRange(1),
        help="Fit on N x N bins, then sharpen at full resolution.  [default: the least that is practical]",
    ),
    click.option(
        "-q", "--quiet", is_flag=True, callback=_quiet, help="Print no progress bar and no notices. Warnings stay."
    ),
)
writing = _together(
    click.option("--method", type=click.Choice(METHODS), default="splat", show_default=True),
    click.option("--energy-kev", type=float, help="The energy of the volume.  [default: the spectrum's mean]"),
    click.option(
        "--format",
        "formats",
        type=click.Choice(["tiff", "nifti", "dicom", "zarr", "npy"]),
        multiple=True,
        default=["tiff"],
        show_default=True,
        help="Written beside volume.npy. Repeat for more.",
    ),
    click.option("--report/--no-report", default=True, help="Whether to write report.html."),
)


def echo_table(rows: dict[str, dict[str, float]]) -> None:
    """A row of figures for each name."""
    columns = list(next(iter(rows.values())))
    click.echo(" " * 8 + "".join(f"{column:>11}" for column in columns))
    for name, figures in rows.items():
        click.echo(f"{name:8}" + "".join(f"{figures[column]:11.{4 if column == 'ssim' else 2}f}" for column in columns))
