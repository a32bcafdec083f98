"""Bruker SkyScan: a .log beside flat-fielded TIFFs. docs/scanners.md says what becomes of each key."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from cbct_splat.errors import InputError, NoImagesError
from cbct_splat.io.ini import BY_VECTORS, Ini
from cbct_splat.io.numbered import numbered_images
from cbct_splat.io.recipe import VISIBLE_DRIFT_PX, Recipe, stated_filters
from cbct_splat.io.tables import read_text

SCAN, NRECON = "Acquisition", "Reconstruction"
DIRECTIONS = {"CC": 1, "CCW": 1, "CW": -1}
LARGEST_CAMERA_ROLL_DEG = 5  # the scanner takes fractions of a degree out of the images; more is something else
LARGEST_RESCALING = 0.05  # what a calibration may change the pixel size by
CROP_TOLERANCE = 0.01  # of the width, as Partial Width is in whole per cent


def _refuse_other_scans(log: Ini) -> None:
    if log.text(SCAN, "Scanning Trajectory", "ROUND").upper() != "ROUND":
        log.refuse(SCAN, "Scanning Trajectory", f"the log does not give that path, so {BY_VECTORS}")
    if log.number(SCAN, "Table Feed (micron)", 0):
        log.refuse(SCAN, "Table Feed (micron)", f"a helix is not read from the log, so {BY_VECTORS}")
    if log.is_on(SCAN, "High Aspect Ratio"):
        log.refuse(SCAN, "High Aspect Ratio", "its angles are uneven, so list them with --angles", "angles_deg")
    if not log.is_on(SCAN, "Flat Field Correction", True):
        log.refuse(SCAN, "Flat Field Correction", "the images are raw, so name their flats in a scan.toml")
    if not log.text(SCAN, "Image Format", "TIFF").upper().startswith("TIF"):
        log.refuse(SCAN, "Image Format", "only TIFF projections are read")
    if abs(log.number(SCAN, "Image Rotation", 0)) > LARGEST_CAMERA_ROLL_DEG:
        log.refuse(SCAN, "Image Rotation", "that is no camera's alignment, so give the roll in a scan.toml")
    if len(set(re.findall(r"\d+", log.text(SCAN, "Camera binning", "")))) > 1:
        log.refuse(SCAN, "Camera binning", "the log has one size for oblong pixels: use a scan.toml", "pixel_mm")


def _angles_deg(log: Ini) -> np.ndarray:
    views = log.count(SCAN, "Number of Files")
    if "1172" in log.text("System", "Scanner", "") and views > 1:
        views -= 1  # this model counts one file that is no projection
    direction = log.text(SCAN, "Rotation Direction", log.text(SCAN, "Gantry direction", "CC")).upper()
    if direction not in DIRECTIONS:
        log.refuse(SCAN, "Rotation Direction", "it must be CC or CW, or list the angles with --angles", "angles_deg")
    turned = log.number(SCAN, "Scanning Start Angle", 0) + np.arange(views) * log.positive(SCAN, "Rotation Step (deg)")
    return 0 + DIRECTIONS.get(direction, 1) * turned


def _voxel_mm(log: Ini) -> float:
    """A pixel's size at the axis. The camera's own pixel size is off by up to 8%."""
    nominal = log.positive(SCAN, "Image Pixel Size (um)")
    scaled = log.positive(SCAN, "Scaled Image Pixel Size (um)", nominal)
    if abs(scaled / nominal - 1) > LARGEST_RESCALING:
        log.refuse(SCAN, "Scaled Image Pixel Size (um)", "it contradicts Image Pixel Size: give --pixel-mm", "pixel_mm")
    return scaled / 1000


def _part(log: Ini) -> tuple[int, int]:
    """Which part of a stacked scan this is, from 1, and how many there are."""
    return int(log.number(SCAN, "Current scan number", 1)), int(log.number(SCAN, "Number of connected scans", 1))


def _axis_px(log: Ini, columns: int) -> float:
    """Where the axis falls, from the middle of the image towards later columns."""
    part, parts = _part(log)
    is_whole_stack = log.number(NRECON, "Connected Reconstruction (parts)", 0) == parts
    aligned = log.number(NRECON, f"Sub-scan post alignment [{part - 1}]", 0) if is_whole_stack else 0
    share = re.match(r"[1-9]\d?(?!\d)", log.text(SCAN, "Partial Width", ""))
    margin = columns * (100 / int(share[0]) - 1) / 2 if share else 0
    beside = margin - log.number(SCAN, "Image crop origin X", margin)
    if abs(beside) > margin + 1:
        reason = "Partial Width does not say where that puts the axis: give --detector-offset-mm"
        log.refuse(SCAN, "Image crop origin X", reason, "detector_offset_mm")
    cropped = beside if abs(beside) > 1 + CROP_TOLERANCE * columns else 0
    return aligned or log.number(NRECON, "Postalignment", 0) or cropped


def _detector_offset_mm(log: Ini, rows: int, columns: int, pixel_mm: float) -> tuple[float, float]:
    line = log.number(SCAN, "Optical Axis (line)", rows / 2)  # counted from the last row
    lower = 0.0 if abs(line - (rows - 1) / 2) <= 0.5 else (line - rows / 2) * pixel_mm
    unplaced = {
        "Optical Axis (line)": not 0 <= line <= rows,
        "Image crop origin Y": log.number(SCAN, "Image crop origin Y", 0) != 0,
        "Camera Offset": log.is_on(SCAN, "Camera Offset"),
        "Number Of Horizontal Offset Positions": log.number(SCAN, "Number Of Horizontal Offset Positions", 1) > 1,
    }
    for key in filter(unplaced.get, unplaced):
        reason = (
            "that leaves in doubt where the images lie, so give --detector-offset-mm. For whole images with the axis "
            f"in the middle and the stated optical axis, it is {lower:.5g} 0"
        )
        log.refuse(SCAN, key, reason, "detector_offset_mm")
    return lower, 0 - _axis_px(log, columns) * pixel_mm


def _drift_doubts(log: Ini, name: str) -> list[str]:
    """NRecon measures thermal drift into a _TS.csv, and notes in the log how many projections it has moved back."""
    if done := re.search(r"(\d+) of (\d+) projections", log.text(SCAN, "TS modified at", "")):
        if done[1] != done[2]:
            log.refuse(SCAN, "TS modified at", "only some views are corrected for drift, so finish that in NRecon")
        return []
    if not (path := log.path.with_name(f"{name}_TS.csv")).is_file():
        return []
    lines = [line for line in read_text(path, "latin-1").split("\n") if line[:1].isdecimal()]
    try:
        shifts = np.array([line.split(",")[1:3] for line in lines], float)
    except ValueError as error:
        raise InputError(f"cannot read the drift in {path}: {error}") from error
    if not shifts.size or (drift := np.ptp(shifts, axis=0).max()) <= VISIBLE_DRIFT_PX:
        return []
    return [
        f"{path.name} holds a drift of {drift:.3g} pixels, which is not applied, and the log has no 'TS modified at': "
        "let NRecon correct the projections"
    ]


def read_recipe(path: Path) -> Recipe:
    log = Ini(path)
    _refuse_other_scans(log)
    near, far = log.positive(SCAN, "Object to Source (mm)"), log.positive(SCAN, "Camera to Source (mm)")
    pixel, angles = _voxel_mm(log) * far / near, _angles_deg(log)
    rows, columns = log.count(SCAN, "Number of Rows"), log.count(SCAN, "Number of Columns")
    filters, assumed = stated_filters(log.text(SCAN, "Filter", "not stated"))
    values = {
        "angles_deg": angles,
        "source_origin_mm": near,
        "source_detector_mm": far,
        "pixel_mm": pixel,
        "detector_offset_mm": _detector_offset_mm(log, rows, columns, pixel),
        **log.given(kvp=(SCAN, "Source Voltage (kV)"), white_level=(SCAN, "Reference Intensity")),
        **filters,
    }
    if values["detector_offset_mm"][0]:
        assumed["detector_offset_mm"] = "Optical Axis (line) counts from the last row"
    if log.number(SCAN, "Image Rotation", 0):
        assumed["detector_roll_deg"] = "the scanner has taken Image Rotation out of the images"
    if log.text(SCAN, "TS modified at", ""):
        assumed["drift"] = "NRecon has taken the drift out of the images, as 'TS modified at' says"

    name = path.stem.removesuffix("_rec")
    prefix, digits = log.text(SCAN, "Filename Prefix", name), int(log.number(SCAN, "Filename Index Length", 0))
    part, parts = _part(log)
    doubts = _drift_doubts(log, name)
    is_master = parts > 1 and "~" not in name and "~" in prefix and (path.parent / f"{prefix}.log").is_file()
    if parts > 1 and not is_master:
        doubts.append(
            f"{path.name} gives only part {part} of a stacked scan of {parts} (Number of connected scans): "
            "reconstruct each part from its own log"
        )

    def images() -> list[Path]:
        if is_master:
            raise NoImagesError(
                f"{log.stated(SCAN, 'Number of connected scans')}: it is the master log of a stacked scan, whose parts "
                f"are not joined. Name the log of one part, such as {prefix}.log"
            )
        return numbered_images(path.parent, (prefix, name), (digits,) if digits else (4, 8), range(len(angles)))

    return Recipe(
        "Bruker SkyScan", images, values, (rows, columns), assumed=assumed, refusals=log.refusals, doubts=doubts
    )
