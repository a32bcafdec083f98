"""Any other scanner: images described by a scan.toml. The template beside this file lists its keys."""

from __future__ import annotations

import difflib
import glob
import tomllib
from pathlib import Path
from typing import Any

from cbct_splat.errors import InputError
from cbct_splat.grid import Grid
from cbct_splat.io.images import file_of, natural_order, refuse_gaps
from cbct_splat.io.recipe import Recipe
from cbct_splat.io.tables import read_angles, read_spectrum, read_text, read_vectors

TEMPLATE = Path(__file__).with_name("scan.toml")
_NUMBER = (int, float)
_KEYS: dict[str, dict[str, tuple[type, ...]]] = {
    "images": {"projections": (str,), "values": (str,), "flats": (str,), "darks": (str,), "white_level": _NUMBER},
    "geometry": {
        **dict.fromkeys(("source_origin_mm", "source_detector_mm", "axis_offset_mm", "detector_roll_deg"), _NUMBER),
        **dict.fromkeys(("arc_deg", "angle_step_deg", "first_angle_deg"), _NUMBER),
        "pixel_mm": (*_NUMBER, list),
        "detector_offset_mm": (list,),
        "angles_deg": (str, list),
        "vectors": (str,),
    },
    "beam": {"kvp": _NUMBER, "anode": (str,), "filters_mm": (dict,), "spectrum": (str,)},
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
    return values


def _matching(folder: Path, pattern: str, key: str) -> list[Path]:
    path = folder / pattern.replace("\\", "/")
    if path.is_file() or file_of(path) != path:
        return [path]
    pattern = pattern.replace("\\", "/") + "/*.[tTnN][iIpP][fFyY]*" * path.is_dir()
    if not (found := [folder / name for name in glob.glob(pattern, root_dir=folder)]):
        raise InputError(f"no file in {folder} matches {key} = {pattern!r}")
    return sorted(found, key=natural_order)


def read_recipe(path: Path) -> Recipe:
    values, folder = _checked(path), path.parent
    kind = values.pop("values", None)
    if kind not in ("intensity", "line-integrals") or "projections" not in values:
        raise InputError(
            f'{path}: [images] needs projections, and values = "intensity" or "line-integrals", not {kind!r}'
        )
    flats, darks = (_matching(folder, values.pop(key), key) if key in values else [] for key in ("flats", "darks"))
    if kind == "line-integrals" and (flats or darks):
        raise InputError(f'{path}: flats and darks are for values = "intensity"')
    for key, read in (("angles_deg", read_angles), ("vectors", read_vectors), ("spectrum", read_spectrum)):
        if isinstance(values.get(key), str):
            values[key] = read(folder / values[key].replace("\\", "/"))
    grid = {key: values.pop(key) for key in _KEYS["grid"] if key in values}
    if grid and not {"shape", "voxel_mm"} <= set(grid):
        raise InputError(f"{path}: [grid] needs shape and voxel_mm")
    pattern = values.pop("projections")

    def images() -> list[Path]:
        found = [each for each in _matching(folder, pattern, "projections") if each not in {*flats, *darks}]
        refuse_gaps(found)
        return found

    return Recipe(
        "scan.toml", images, values, None, kind == "line-integrals", flats, darks, Grid(**grid) if grid else None
    )
