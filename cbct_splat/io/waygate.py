"""Waygate (GE phoenix): a .pca beside TIFFs, and often a .pcp with each view's angle."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.io.images import numbered_files
from cbct_splat.io.ini import Ini
from cbct_splat.io.recipe import Recipe, stated_filters
from cbct_splat.io.tables import read_text


def _listed_angles(path: Path, views: int) -> np.ndarray:
    lines = [line.split() for line in read_text(path, "latin-1").replace(",", ".").splitlines() if line.strip()]
    try:
        start = next(k for k, line in enumerate(lines) if "RotPos" in line)
        angles = {int(line[0]): float(line[lines[start].index("RotPos")]) for line in lines[start + 1 :]}
        return np.array([angles[number] for number in range(1, views + 1)])
    except (StopIteration, ValueError, IndexError, KeyError) as error:
        raise InputError(f"{path} does not list the RotPos of all {views} views") from error


def read_recipe(path: Path) -> Recipe:
    ini = Ini(path)
    near, far, views = ini.positive("Geometry", "FOD"), ini.positive("Geometry", "FDD"), ini.count("CT", "NumberImages")
    width, protocol = ini.positive("Geometry", "VoxelSizeX"), path.with_suffix(".pcp")
    height, width = ini.number("Geometry", "VoxelSizeY", width) * far / near, width * far / near
    filters, assumed = stated_filters(ini.text("Xray", "Filter", "not stated"))
    values = {
        "angles_deg": _listed_angles(protocol, views)
        if protocol.exists()
        else np.arange(views) * ini.number("CT", "RotationSector", 360) / views,
        "source_origin_mm": near,
        "source_detector_mm": far,
        "pixel_mm": (height, width),
        "detector_offset_mm": (0.0, 0 - ini.number("Geometry", "CalibValue", 0) * width),
        **ini.given(kvp=("Xray", "Voltage"), white_level=("Image", "FreeRay")),
        **filters,
    }
    shape = ini.count("Image", "DimY"), ini.count("Image", "DimX")
    return Recipe("Waygate", lambda: numbered_files(path.parent, path.stem, 1, views), values, shape, assumed=assumed)
