"""Any other scanner: images described by a scan.toml. The template beside this file lists its keys."""

from __future__ import annotations

import difflib
import glob
import tomllib
from pathlib import Path
from typing import Any

from cbct_splat.arrays import finite_numbers
from cbct_splat.errors import InputError
from cbct_splat.geometry.grid import Grid
from cbct_splat.io.images.hdf5 import file_of
from cbct_splat.io.images.opening import SUFFIXES
from cbct_splat.io.images.order import in_scan_order, natural_order
from cbct_splat.io.manifest import without_outputs
from cbct_splat.io.recipe import DETECTOR, Recipe, check_detector
from cbct_splat.io.tables import read_angles, read_spectrum, read_text, read_vectors

TEMPLATE = Path(__file__).with_name("scan.toml")
_NUMBER = (int, float)
_KEYS: dict[str, dict[str, tuple[type, ...]]] = {
    "images": {
        **dict.fromkeys(("projections", "flats", "darks"), (str, list)),
        "values": (str,),
        "white_level": _NUMBER,
    },
    "geometry": {
        **dict.fromkeys(("source_origin_mm", "source_detector_mm", "axis_offset_mm", "detector_roll_deg"), _NUMBER),
        **dict.fromkeys(("arc_deg", "angle_step_deg", "first_angle_deg", "tilt_deg"), _NUMBER),
        "pixel_mm": (*_NUMBER, list),
        "detector_offset_mm": (list,),
        "angles_deg": (str, list),
        "vectors": (str,),
    },
    "beam": {"kvp": _NUMBER, "anode": (str,), "filters_mm": (dict,), "spectrum": (str,)},
    "detector": dict.fromkeys(DETECTOR, _NUMBER),
    "grid": {"shape": (list,), "voxel_mm": _NUMBER, "centre_mm": (list,)},
}
_KINDS = {str: "text in quotes", float: "a number", list: "a list", dict: "a table such as { Al = 0.5 }"}
_EXCLUSIVE = (
    ("arc_deg", "angle_step_deg", "angles_deg", "vectors"),
    ("first_angle_deg", "angles_deg"),
    *((name, "vectors") for name in _KEYS["geometry"] if name != "vectors"),
    ("kvp", "spectrum"),
)


def _checked(path: Path) -> dict[str, Any]:
    """All keys of all sections in one dictionary. A misspelt key would silently change the scan, so it is refused."""
    try:
        sections = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    values = {}
    for section, entries in sections.items():
        if section not in _KEYS or not isinstance(entries, dict):
            raise InputError(
                f"{path}: {section!r} is not one of the sections {', '.join(f'[{name}]' for name in _KEYS)}"
            )
        for key, value in entries.items():
            if key not in _KEYS[section]:
                close = difflib.get_close_matches(key, _KEYS[section], 1) or _KEYS[section]
                raise InputError(f"{path}: [{section}] has no key {key!r}; try {', '.join(close)}")
            if type(value) not in _KEYS[section][key]:
                kinds = " or ".join(_KINDS[kind] for kind in _KEYS[section][key] if kind in _KINDS)
                raise InputError(f"{path}: {key} must be {kinds}, not {value!r}")
            values[key] = value
    for group in _EXCLUSIVE:
        if len(both := [key for key in group if key in values]) > 1:
            raise InputError(f"{path} gives both {both[0]} and {both[1]}: remove one")
    check_detector(values, f"{path}: ")
    if list(sections) == ["detector"]:
        raise InputError(
            f"{path} holds only [detector], but it takes the place of a vendor's file: "
            "describe the whole scan in it, or remove it and give --blur-px and --glare"
        )
    return values


def _matching(folder: Path, pattern: str, key: str) -> list[Path]:
    path = folder / (pattern := pattern.replace("\\", "/"))
    if path.is_file() or file_of(path).is_file():
        return [path]
    if path.is_dir():
        pattern = glob.escape(pattern or ".") + "/*.[tTnN][iIpP][fFyY]*"
    pattern_of_files = file_of(Path(pattern))
    dataset = Path(pattern).relative_to(pattern_of_files)
    found = without_outputs(
        [folder / name for name in glob.glob(str(pattern_of_files), root_dir=folder, recursive=True)]
    )
    if not (images := [each / dataset for each in found if each.suffix.lower() in SUFFIXES]):
        raise InputError(f"no file in {folder} matches {key} = {pattern!r} and is a TIFF, .npy or HDF5 file")
    return sorted(images, key=natural_order)


def _patterns(values: dict[str, Any], key: str) -> list[str]:
    stated = values.pop(key, [])
    patterns = [stated] if isinstance(stated, str) else stated
    if not all(isinstance(each, str) and "\0" not in each for each in patterns):
        raise InputError(f"{key} must be a pattern in quotes or a list of them, not {stated!r}")
    return patterns


def read_recipe(path: Path) -> Recipe:
    values, folder = _checked(path), path.parent
    kind = values.pop("values", None)
    if kind not in ("intensity", "line-integrals") or "projections" not in values:
        raise InputError(
            f'{path}: [images] needs projections, and values = "intensity" or "line-integrals", not {kind!r}'
        )
    flats, darks = (
        [each for pattern in _patterns(values, key) for each in _matching(folder, pattern, key)]
        for key in ("flats", "darks")
    )
    if kind == "line-integrals" and (flats or darks):
        raise InputError(f'{path}: flats and darks are for values = "intensity"')
    if both := set(flats) & set(darks):
        raise InputError(f"{path}: {min(both)} matches both flats and darks")
    for key, read in (("angles_deg", read_angles), ("vectors", read_vectors), ("spectrum", read_spectrum)):
        if isinstance(values.get(key), str):
            values[key] = read(folder / values[key].replace("\\", "/"))
    grid = {key: values.pop(key) for key in _KEYS["grid"] if key in values}
    if grid and not {"shape", "voxel_mm"} <= set(grid):
        raise InputError(f"{path}: [grid] needs shape and voxel_mm")
    patterns, others = _patterns(values, "projections"), {*flats, *darks}

    def images() -> list[Path]:
        angles = finite_numbers("angles_deg", values["angles_deg"]).ravel() if "angles_deg" in values else None
        found = ([each for each in _matching(folder, own, "projections") if each not in others] for own in patterns)
        return [each for paths in found for each in in_scan_order(paths, angles)]

    return Recipe(
        "scan.toml", images, values, None, kind == "line-integrals", flats, darks, Grid(**grid) if grid else None
    )
