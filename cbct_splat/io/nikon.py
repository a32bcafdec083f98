"""Nikon (X-Tek): an .xtekct beside TIFFs."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.io.images import numbered_files
from cbct_splat.io.ini import Ini
from cbct_splat.io.recipe import Recipe, stated_filters
from cbct_splat.io.tables import read_text

SCAN = "XTekCT"


def _listed_angles(folder: Path, views: int) -> np.ndarray:
    """From the .ang or _ctdata.txt, whose lines are a view's number and then its angle, counted from the first."""
    for path in sorted([*folder.glob("*.ang"), *folder.glob("*_ctdata.txt")]):
        lines = read_text(path, "latin-1").replace(":", " ").replace(",", ".").splitlines()
        try:
            angles = np.loadtxt(lines, skiprows=1 if path.suffix == ".ang" else 3, usecols=1, ndmin=1)
        except ValueError as error:
            raise InputError(f"cannot read the angles in {path}: {error}") from error
        if len(angles) < views:
            raise InputError(f"{path} lists {len(angles)} angles for {views} views")
        return angles[:views]
    raise InputError(f"the .xtekct asks for an angle file, and {folder} has no .ang or _ctdata.txt")


def read_recipe(path: Path) -> Recipe:
    ini = Ini(path)
    if (units := ini.text(SCAN, "Units", "mm")).lower() != "mm":
        raise InputError(f"{path} is in {units}, and only mm are read")
    near, far, views = (
        ini.positive(SCAN, "SrcToObject"),
        ini.positive(SCAN, "SrcToDetector"),
        ini.count(SCAN, "Projections"),
    )
    listed = ini.text("CTPro", "AngleFile_Use", "False").lower() == "true"
    turned = _listed_angles(path.parent, views) if listed else np.arange(views) * ini.number(SCAN, "AngularStep")
    axis = (ini.number(SCAN, "CentreOfRotationTop", 0) + ini.number(SCAN, "CentreOfRotationBottom", 0)) / 2
    axis = axis or ini.number(SCAN, "ObjectOffsetX", 0) * far / near
    thickness = ini.text("CTPro", "Filter_ThicknessMM", "not stated")
    empty = thickness != "not stated" and not ini.number("CTPro", "Filter_ThicknessMM")
    filters, assumed = stated_filters("" if empty else f"{ini.text('CTPro', 'Filter_Material', '')} {thickness}")
    values = {
        "angles_deg": ini.number(SCAN, "InitialAngle", 0) + turned,
        "source_origin_mm": near,
        "source_detector_mm": far,
        "pixel_mm": (ini.positive(SCAN, "DetectorPixelSizeY"), ini.positive(SCAN, "DetectorPixelSizeX")),
        "detector_offset_mm": (ini.number(SCAN, "DetectorOffsetY", 0), ini.number(SCAN, "DetectorOffsetX", 0) - axis),
        **ini.given(kvp=("Xrays", "XraykV"), white_level=(SCAN, "WhiteLevel")),
        **filters,
    }
    prefix = ini.text(SCAN, "InputName", ini.text(SCAN, "Name", path.stem)) + ini.text(SCAN, "InputSeparator", "_")
    folder = path.parent / ini.text(SCAN, "InputFolderName", "").replace("\\", "/")
    shape = ini.count(SCAN, "DetectorPixelsY"), ini.count(SCAN, "DetectorPixelsX")
    return Recipe("Nikon", lambda: numbered_files(folder, prefix, 1, views), values, shape, assumed=assumed)
