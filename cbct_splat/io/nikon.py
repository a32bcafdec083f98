"""Nikon (X-Tek): an .xtekct beside TIFFs. docs/scanners.md says what becomes of each key."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.io.ini import BY_VECTORS, Ini
from cbct_splat.io.numbered import ViewTable, numbered_images
from cbct_splat.io.recipe import HANDEDNESS, Recipe, stated_filters

SCAN = "XTekCT"
LARGEST_TILT_DEG = 1  # of a misaligned stage. More is laminography, and FDK and the alignment need opposite rays


def _angle_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    """The scan's own, or else the only one of its kind in a folder that has no other scan for it to belong to."""
    for ending in (".ang", "_ctdata.txt"):
        found = {entry.name[: -len(ending)]: entry for entry in folder.iterdir() if entry.name.lower().endswith(ending)}
        for name in (*names, ""):
            if name in found:
                return found[name]
        unclaimed = [entry for name, entry in found.items() if not (folder / f"{name}.xtekct").exists()]
        if len(unclaimed) == 1:
            return unclaimed[0]
    return None


def _angles_deg(ini: Ini, names: tuple[str, ...]) -> np.ndarray:
    views = ini.count(SCAN, "Projections")
    if not ini.is_on("CTPro", "AngleFile_Use"):
        turned = np.arange(views) * ini.number(SCAN, "AngularStep")
    elif path := _angle_file(ini.path.parent, names):
        turned = ViewTable(path, views, 1 if path.suffix.lower() == ".ang" else 3).column(1)
    else:
        reason = "the folder has no .ang or _ctdata.txt of this scan, so list the angles with --angles"
        ini.refuse("CTPro", "AngleFile_Use", reason, "angles_deg")
        turned = np.zeros(views)
    return 0 - (ini.number(SCAN, "InitialAngle", 0) + turned)  # the source moves against the columns


def _alignment(ini: Ini, magnification: float, height_mm: float) -> dict[str, Any]:
    """Newer files place the axis at the object; older ones give its image at the detector's top and bottom."""
    middle = ini.number(SCAN, "CentreOfRotation", 0)
    top, bottom = (ini.number(SCAN, f"CentreOfRotation{end}", 0) for end in ("Top", "Bottom"))
    axis = ini.number(SCAN, "ObjectOffsetX", 0) or ((top + bottom) / 2 or middle) / magnification
    roll = math.radians(ini.number(SCAN, "ObjectRoll", 0)) or math.atan2(bottom - top, height_mm)
    lower, further = -ini.number(SCAN, "DetectorOffsetY", 0), ini.number(SCAN, "DetectorOffsetX", 0)
    if abs(tilt := ini.number(SCAN, "ObjectTilt", 0)) > LARGEST_TILT_DEG:
        ini.refuse(SCAN, "ObjectTilt", f"laminography is not read from this file, so {BY_VECTORS}", "tilt_deg")
    if ini.number(SCAN, "ObjectOffsetY", 0):
        ini.refuse(SCAN, "ObjectOffsetY", f"its direction is not known, so {BY_VECTORS}")
    cos, sin = math.cos(roll), math.sin(roll)  # the file's offsets run along the rolled detector's sides
    return {
        "axis_offset_mm": axis * cos,
        "detector_offset_mm": (0 + lower * cos + further * sin, further * cos - lower * sin),
        "detector_roll_deg": math.degrees(roll),
        "tilt_deg": 0 - tilt,
    }


def _filter_text(ini: Ini) -> str:
    if not (thickness := ini.text("CTPro", "Filter_ThicknessMM", "")):
        return "not stated"
    return (
        f"{ini.text('CTPro', 'Filter_Material', '')} {thickness}" if ini.number("CTPro", "Filter_ThicknessMM") else ""
    )


def read_recipe(path: Path) -> Recipe:
    ini = Ini(path)
    if ini.text(SCAN, "Units", "mm").lower() != "mm":
        ini.refuse(SCAN, "Units", "only mm are read")
    if ini.number(SCAN, "Increment", 1) != 1:
        ini.refuse(SCAN, "Increment", "that skips images. Read the scan's first .xtekct, and thin it with --every")
    near, far = ini.positive(SCAN, "SrcToObject"), ini.positive(SCAN, "SrcToDetector")
    shape = ini.count(SCAN, "DetectorPixelsY"), ini.count(SCAN, "DetectorPixelsX")
    pixel = ini.positive(SCAN, "DetectorPixelSizeY"), ini.positive(SCAN, "DetectorPixelSizeX")
    names = ini.text(SCAN, "InputName", ini.text(SCAN, "Name", path.stem)), path.stem
    angles = _angles_deg(ini, names)
    filters, assumed = stated_filters(_filter_text(ini))
    assumed["handedness"] = f"{HANDEDNESS['handedness']}. CIL takes Nikon's images to be seen from the detector"
    values = {
        "angles_deg": angles,
        "source_origin_mm": near,
        "source_detector_mm": far,
        "pixel_mm": pixel,
        **_alignment(ini, far / near, shape[0] * pixel[0]),
        **ini.given(kvp=("Xrays", "XraykV"), white_level=(SCAN, "WhiteLevel")),
        **filters,
    }
    prefixes = [name + ini.text(SCAN, "InputSeparator", "_") for name in names]
    digits = int(ini.number(SCAN, "InputDigits", 0))
    inner = path.parent / ini.text(SCAN, "InputFolderName", "").replace("\\", "/")

    def images() -> list[Path]:
        folder = inner if inner.is_dir() else path.parent  # it may be a path on the scanner's computer
        return numbered_images(folder, prefixes, (digits,) if digits else (4, 5, 6), range(1, len(angles) + 1))

    return Recipe("Nikon", images, values, shape, assumed=assumed, refusals=ini.refusals)
