"""Bruker SkyScan: a .log beside flat-fielded TIFFs."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.io.images import numbered_files
from cbct_splat.io.ini import Ini
from cbct_splat.io.recipe import Recipe, stated_filters

SCAN = "Acquisition"


def read_recipe(path: Path) -> Recipe:
    log = Ini(path)
    if (trajectory := log.text(SCAN, "Scanning Trajectory", "ROUND")).upper() != "ROUND":
        raise InputError(
            f"{path} is of a {trajectory} scan, whose path it does not give: list its vectors in a scan.toml"
        )
    near, far = log.positive(SCAN, "Object to Source (mm)"), log.positive(SCAN, "Camera to Source (mm)")
    pixel = (
        log.positive(SCAN, "Image Pixel Size (um)") / 1000 * far / near
    )  # the camera's own pixel size is off by up to 8%
    views, rows, columns = (log.count(SCAN, f"Number of {what}") for what in ("Files", "Rows", "Columns"))
    step = log.positive(SCAN, "Rotation Step (deg)") * (
        -1 if log.text(SCAN, "Rotation Direction", "CC").upper() == "CW" else 1
    )
    line = log.number(SCAN, "Optical Axis (line)", rows / 2)
    lower = 0.0 if abs(line - (rows - 1) / 2) <= 0.5 else rows / 2 - line
    shift = log.number("Reconstruction", "Postalignment", 0)
    filters, assumed = stated_filters(log.text(SCAN, "Filter", "not stated"))
    if lower:
        assumed["detector_offset_mm"] = f"the optical axis, line {line:g} of {rows}, counts from the top"
    values = {
        "angles_deg": np.arange(views) * step,
        "source_origin_mm": near,
        "source_detector_mm": far,
        "pixel_mm": pixel,
        "detector_offset_mm": (lower * pixel, 0 - shift * pixel),
        **log.given(kvp=(SCAN, "Source Voltage (kV)"), white_level=(SCAN, "Reference Intensity")),
        **filters,
    }
    prefix = log.text(SCAN, "Filename Prefix")
    return Recipe(
        "Bruker SkyScan",
        lambda: numbered_files(path.parent, prefix, 0, views),
        values,
        (rows, columns),
        assumed=assumed,
    )
