"""What the options turn into: a scan, and the arguments of `reconstruct`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from cbct_splat.cli.options import Options
from cbct_splat.errors import positive
from cbct_splat.geometry.grid import Grid
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.io.reading import OVERRIDES, read_scan
from cbct_splat.result import Result
from cbct_splat.scanner.scan import Scan
from cbct_splat.settings import Preparation, Settings


def overrides(options: Options) -> Options:
    return {name: options[name] for name in OVERRIDES if name in options}


def scan_from(path: Path, options: Options) -> Scan:
    how = {"memory_gb": options["memory_gb"], "mend": not options.get("no_prepare")}
    return read_scan(path, options["binning"], options["every"], **how, **overrides(options))


def _grid(scan: Scan, options: Options) -> Grid | None:
    if all(options[name] is None for name in ("voxel_mm", "shape", "centre_mm")):
        return None
    whole = scan.grid or Orbit.of(scan.geometry).field_of_view()
    voxel = whole.voxel_mm if options["voxel_mm"] is None else positive("--voxel-mm", options["voxel_mm"])
    shape = options["shape"] or tuple(max(round(side / voxel), 1) for side in whole.size_mm[::-1])
    return Grid(shape, voxel, options["centre_mm"] or whole.centre_mm)


def keywords(scan: Scan, options: Options) -> Options:
    """The keyword arguments of `reconstruct` that `fitting` stands for."""
    given = {name: options[name] for name in ("air_level", "axis_shift_px", "roll_deg", "reverse")}
    usual = Preparation.none() if options["no_prepare"] else Preparation(rings=not options["keep_rings"])
    return {
        **{name: options[name] for name in ("backend", "materials", "window", "calibration", "blind", "memory_gb")},
        "settings": Settings.preset(
            options["preset"], calibrate=not options["no_calibrate"], fit_binning=options["fit_bin"]
        ),
        "grid": _grid(scan, options),
        "preparation": replace(usual, **{name: value for name, value in given.items() if value is not None}),
        "progress": not options["quiet"],
    }


def as_found(arguments: Options, result: Result) -> Options:
    """The arguments for a baseline on the same grid and alignment, and with the beam as it was stated."""
    found = {name: result.info["preparation"][name] for name in ("axis_shift_px", "roll_deg", "reverse")}
    settings = replace(arguments["settings"], fit_binning=None)
    changes = {"grid": result.grid, "preparation": replace(arguments["preparation"], **found), "settings": settings}
    return arguments | changes | {"blind": False, "progress": False}
