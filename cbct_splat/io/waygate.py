"""Waygate (GE phoenix): a .pca beside TIFFs. docs/scanners.md says what becomes of each key.

The .pcp and the .pcj have a line for each view, and the .pcr has the settings of the vendor's reconstruction.
"""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.io.ini import BY_VECTORS, Ini
from cbct_splat.io.numbered import ViewTable, numbered_images
from cbct_splat.io.recipe import VISIBLE_DRIFT_PX, Recipe, stated_filters

DIGITS = 5
CENTRED, OFFSET = 0, 16  # the values of [CT] Type for a circular scan
UNSEEN_PX = 0.5  # a key that moves no ray by more than this changes nothing
CAMERA_BINNINGS = (1, 2, 4)  # the region may count unbinned pixels where [Detector] counts binned ones


def _refuse_other_scans(ini: Ini, side: int) -> None:
    if ini.number("CT", "Type", CENTRED) not in (CENTRED, OFFSET):
        ini.refuse("CT", "Type", f"only {CENTRED} and {OFFSET} are known to be circular scans, so {BY_VECTORS}")
    if ini.is_on("CT", "NoRotation"):
        ini.refuse("CT", "NoRotation", "the sample did not turn, so there is no volume to reconstruct")
    for section in ("Helixscan", "Trajectory"):
        if ini.is_on(section, "Active"):
            ini.refuse(section, "Active", f"that path is not read from this file, so {BY_VECTORS}")
    if ini.number("Image", "Rotation", 0):
        ini.refuse("Image", "Rotation", f"which way the images are turned is not known, so {BY_VECTORS}")
    for key, name, cure in (
        ("DetectorRot", "detector_roll_deg", "set it to 0 to have the roll estimated"),
        ("Tilt", "tilt_deg", BY_VECTORS),
    ):
        if abs(math.radians(ini.number("Geometry", key, 0))) * side / 2 > UNSEEN_PX:
            ini.refuse("Geometry", key, f"its sign is not known, so {cure}", name)


def _axis_offset_mm(ini: Ini, settings: Ini, voxel_mm: float) -> float:
    """It is the stage that moves. CalibValue includes that move, unless it was measured before it, or not at all."""
    pixels = ini.number("Geometry", "CalibValue", 0) or settings.number("Reconstruction Settings", "CorrectionValue", 0)
    measured, stage = pixels * voxel_mm, ini.number("Axis", "XSample", 0)
    is_stale = ini.number("CT", "Type", CENTRED) == OFFSET and abs(measured) < abs(stage) / 2
    return measured + stage if is_stale or not measured else measured


def _detector_offset_mm(ini: Ini, shape: tuple[int, int], pixel_mm: tuple[float, float]) -> tuple[float, ...]:
    """(cy, cx) is where the central ray meets the image."""
    unplaced = [("Axis", "XDetector")] * (abs(ini.number("Axis", "XDetector", 0)) > UNSEEN_PX * pixel_mm[1])
    if ini.is_on("VSensor", "EnableTiles") and ini.number("VSensor", "NumTiles", 1) > 1:
        unplaced += [("VSensor", "NumTiles")] * (shape[1] <= ini.number("VSensor", "SingleImgX", math.prod(shape)))
    for first, last, whole in (("Top", "Bottom", "NrPixelsY"), ("Left", "Right", "NrPixelsX")):
        start, stop, size = (
            ini.number("Image", first, 0),
            ini.number("Image", last, 0),
            ini.number("Detector", whole, 0),
        )
        if stop and size and min(abs(start + stop + 1 - size * each) for each in CAMERA_BINNINGS) > 1:
            unplaced += [("Image", first if start else last)]
    for section, key in unplaced:
        reason = "that leaves in doubt where the images lie, so give --detector-offset-mm"
        ini.refuse(section, key, reason, "detector_offset_mm")
    offsets = []
    for key, size, pitch in zip(("cy", "cx"), shape, pixel_mm, strict=True):
        offset = (size - 1) / 2 - ini.number("Geometry", key, (size - 1) / 2)
        offsets.append(offset * pitch if UNSEEN_PX < abs(offset) < (size - 1) / 2 else 0.0)
    return tuple(offsets)


def _logged_angles_deg(ini: Ini, views: int, voxel_mm: float) -> np.ndarray | None:
    """From the .pcj, which has each axis of the stage in each view. Only the rotation may change."""
    if not (path := ini.path.with_suffix(".pcj")).is_file():
        return None
    table = ViewTable(path, views)
    for axis in ("XS", "YS", "ZS"):
        if (travel := np.ptp(table.headed(axis, 0))) > UNSEEN_PX * voxel_mm:
            ini.refusals.append((f"{path} moves {axis} by {travel:.3g} mm during the scan, so {BY_VECTORS}", None))
    return table.headed("RS")


def _views(ini: Ini, columns: int, voxel_mm: float) -> tuple[np.ndarray, list[int]]:
    """The angles and the numbers of the images that are to be used."""
    views = ini.count("CT", "NumberImages")
    numbers, angles = np.arange(1, views + 1), _logged_angles_deg(ini, views, voxel_mm)
    if not (path := ini.path.with_suffix(".pcp")).is_file():
        even = np.arange(views) * ini.number("CT", "RotationSector", 360) / views
        return even if angles is None else angles, numbers.tolist()
    table = ViewTable(path, views)
    if np.ptp(table.headed("CValue", 0)) > UNSEEN_PX:
        ini.refusals.append((f"{path} has a CValue that changes from view to view, so {BY_VECTORS}", None))
    region = ini.number("Image", "Right", 0) - ini.number("Image", "Left", 0) + 1
    if table.headed("XDShift", 0).any() and region == columns:  # moving the images back costs a margin
        reason = f"the images are as wide as the detector, so they may still hold its XDShift: {BY_VECTORS}"
        ini.refuse("DetectorShift", "Enable", reason)
    if not (used := table.headed("Use", 1) != 0).any():
        raise InputError(f"{path} marks no view for Use")
    return table.headed("RotPos")[used], numbers[used].tolist()


def _drift_doubts(settings: Ini, columns: int) -> list[str]:
    """The vendor's scan optimiser measures a shift and a scale at a few views."""
    points = range(int(min(settings.number("SCO_Values", "SCO_NumPoints", 0), len(settings.entries))))
    x, y, scale = (
        np.array([rest, *(settings.number("SCO_Values", f"SCO_{k}_{key}", rest) for k in points)])
        for key, rest in (("X", 0), ("Y", 0), ("Scale", 1))
    )
    if (drift := max(np.ptp(x), np.ptp(y), np.abs(scale - 1).max() * columns / 2)) <= VISIBLE_DRIFT_PX:
        return []
    return [
        f"the SCO_Values of {settings.path.name} hold a drift of {drift:.3g} pixels, which is not applied: "
        f"to take it out, {BY_VECTORS}"
    ]


def read_recipe(path: Path) -> Recipe:
    ini = Ini(path)
    near, far = ini.positive("Geometry", "FOD"), ini.positive("Geometry", "FDD")
    shape, voxel = (ini.count("Image", "DimY"), ini.count("Image", "DimX")), ini.positive("Geometry", "VoxelSizeX")
    pixel = ini.positive("Geometry", "VoxelSizeY", voxel) * far / near, voxel * far / near
    _refuse_other_scans(ini, max(shape))
    angles, numbers = _views(ini, shape[1], voxel)
    settings = Ini(path.with_suffix(".pcr")) if path.with_suffix(".pcr").is_file() else ini
    doubts = _drift_doubts(settings, shape[1])
    if ini.is_on("Multiscan", "Active"):
        doubts.append(
            f"{path.name} gives only one part of a stacked scan ([Multiscan] Active): "
            "reconstruct each part from its own .pca"
        )
    filters, assumed = stated_filters(ini.text("Xray", "Filter", "not stated"))
    if ini.is_on("DetectorShift", "Enable"):
        assumed["detector shift"] = "the scanner has taken DetectorShift out of the images"
    values = {
        "angles_deg": angles,
        "source_origin_mm": near,
        "source_detector_mm": far,
        "pixel_mm": pixel,
        "axis_offset_mm": _axis_offset_mm(ini, settings, voxel),
        "detector_offset_mm": _detector_offset_mm(ini, shape, pixel),
        **ini.given(kvp=("Xray", "Voltage"), white_level=("Image", "FreeRay")),
        **filters,
    }
    return Recipe(
        "Waygate",
        lambda: numbered_images(path.parent, (path.stem,), (DIGITS,), numbers),
        values,
        shape,
        assumed=assumed,
        refusals=ini.refusals,
        doubts=doubts,
    )
