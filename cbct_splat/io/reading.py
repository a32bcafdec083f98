"""`read_scan`: from a path to a scan, whichever scanner wrote it."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.disk.views import StoredViews, stamp
from cbct_splat.errors import InputError, NoImagesError, counts
from cbct_splat.io import bruker, generic, nikon, r2_gaussian, waygate
from cbct_splat.io.images.frames import sort_frames
from cbct_splat.io.images.hdf5 import file_of
from cbct_splat.io.images.opening import open_stack
from cbct_splat.io.images.order import natural_order
from cbct_splat.io.images.sample import Sample
from cbct_splat.io.loading import line_integrals
from cbct_splat.io.recipe import CIRCLE, DETECTOR, TUBE, Recipe, check_detector, detector_from, spectrum_from
from cbct_splat.io.scan_file import read_scan_file
from cbct_splat.io.tables import read_angles, read_spectrum
from cbct_splat.memory import held_bytes, require_memory
from cbct_splat.messages import collected, warn
from cbct_splat.preprocess.binning import binned_as_read
from cbct_splat.scanner.scan import Scan, checked

# In order of precedence, so that a scan.toml can overrule a vendor's file.
_READERS: dict[str, Callable[[Path], Recipe]] = {
    "*.toml": generic.read_recipe,
    "meta_data.json": r2_gaussian.read_recipe,
    "*.xtekct": nikon.read_recipe,
    "*.pca": waygate.read_recipe,
    "*.log": bruker.read_recipe,
}
OVERRIDES = (*CIRCLE, "angles_deg", "white_level", *TUBE, "spectrum", *DETECTOR)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) and not name.startswith(".")


def is_scan_file(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


def find_recipe(path: Path) -> Recipe:
    """The recipe in a scanner's file, or in the folder that holds it."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    entries = list(path.iterdir()) if path.is_dir() else [path]
    failure = None
    for pattern, read in _READERS.items():
        recipes = {}
        for entry in sorted((entry for entry in entries if _matches(entry.name.lower(), pattern)), key=natural_order):
            try:
                recipes[entry] = read(entry)
            except InputError as error:
                if pattern != "*.log":  # other programs write logs too
                    raise
                failure = failure or error
        if recipes:
            return _only_scan(recipes)
    raise failure or InputError(
        f"{path} is no scan that cbct-splat knows: it reads .npz scan files and folders with a .log (Bruker), "
        ".xtekct (Nikon), .pca (Waygate) or meta_data.json. "
        "For other images, `cbct-splat init FOLDER` writes a scan.toml to fill in"
    )


def _only_scan(recipes: dict[Path, Recipe]) -> Recipe:
    """Scanners leave copies of their file, and a master file without images beside those of a stacked scan."""
    scans: dict[Path, Path] = {}
    for path, recipe in recipes.items() if len(recipes) > 1 else ():
        try:
            scans.setdefault(recipe.images()[0], path)
        except (NoImagesError, IndexError):
            continue
    if len(scans) > 1:
        raise InputError(
            f"this folder holds several scans, so name one file of {', '.join(path.name for path in scans.values())}"
        )
    return recipes[next(iter(scans.values() or recipes))]


def checked_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    if unknown := set(overrides) - set(OVERRIDES):
        raise InputError(f"read_scan cannot override {unknown.pop()!r}: choose from {', '.join(OVERRIDES)}")
    given = {name: value for name, value in overrides.items() if value is not None}
    for name, read in (("spectrum", read_spectrum), ("angles_deg", read_angles)):
        if isinstance(given.get(name), str | PathLike):
            given[name] = read(Path(given[name]))
    if "spectrum" in given and set(given) & set(TUBE):
        raise InputError("give either a spectrum, or the tube's kvp, anode and filters")
    check_detector(given)
    return given


def _check_tube(given: dict[str, Any], values: dict[str, Any]) -> None:
    if set(given) & set(TUBE) and "kvp" not in values:
        raise InputError("an anode or a filter needs the tube's voltage too (--kvp)")


def overridden_recipe(path: Path, overrides: dict[str, Any]) -> Recipe:
    recipe, given = find_recipe(path), checked_overrides(overrides)
    recipe.override(given)
    _check_tube(given, recipe.values)
    if "kvp" in recipe.values and "spectrum" not in recipe.values:
        anode = "" if "anode" in recipe.values else "a tungsten anode, "
        recipe.assumed["anode"] = f"{anode}a thick target at 12 degrees, and a detector that integrates all the energy"
    if not recipe.line_integrals and not recipe.flats and "white_level" not in recipe.values:
        recipe.assumed["white_level"] = "the brightest part of the images is air"
    return recipe


def notes_of(recipe: Recipe) -> dict[str, str]:
    """What was understood and assumed, for people to read."""

    def shown(name: str, value: Any) -> str:
        if name == "angles_deg" and np.ndim(value) == 1 and len(value):
            return f"{len(value)} views from {value[0]:.6g} to {value[-1]:.6g}"
        if name in ("vectors", "spectrum"):
            return f"{len(value)} views" if name == "vectors" else f"mean {value.mean_kev:.4g} keV"
        if isinstance(value, dict):
            return ", ".join(f"{key} {thickness}" for key, thickness in value.items()) or "none"
        return ", ".join(f"{each:.6g}" if isinstance(each, float) else str(each) for each in np.ravel(value).tolist())

    notes = {"format": recipe.scanner, **{name: shown(name, value) for name, value in recipe.values.items()}}
    if recipe.detector_shape:
        notes["detector_shape"] = shown("", recipe.detector_shape)
    return notes | {f"assumed ({name})": text for name, text in recipe.assumed.items()}


def read_scan(
    path: str | PathLike[str],
    binning: int = 1,
    every: int = 1,
    *,
    memory_gb: float | None = None,
    mend: bool = True,
    **overrides: Any,
) -> Scan:
    """Read an .npz scan file, a scanner's folder, or one of the files that describe such a folder.

    binning: average this many pixels a side while reading.
    every: keep every so many views.
    memory_gb: projections that are large beside this, or beside the free memory, stay on disk.
    mend: whether to mend bad pixels and zingers before binning, which would spread them.
    overrides: kvp, anode, filters_mm or spectrum; blur_px, in the pixels of the files, and glare; for a folder also
        white_level and the arguments of `ConeBeam.circular`.
    """
    path = Path(path)
    binning, every = counts("binning and every", (binning, every), ("binning", "every"))
    most = held_bytes(memory_gb)
    with collected() as warnings:
        if is_scan_file(path):
            scan = _read_file(path, overrides, most)
        else:
            scan = _read_folder(path, overridden_recipe(path, overrides))
        scan = binned_as_read(scan[::every] if every > 1 else scan, binning, mend)
    scan = replace(scan, notes=scan.notes | {"binning": str(binning)}, warnings=tuple(warnings))
    if scan.is_stored and 4 * scan.projections.size <= most:
        readers = int(
            np.clip(most / (4 * math.prod(scan.geometry.detector_shape) * binning**2), 1, min(os.cpu_count() or 1, 16))
        )
        return scan.with_projections(replace(scan.projections, readers=readers)).loaded()
    return scan


def _read_file(path: Path, overrides: dict[str, Any], most_bytes: float) -> Scan:
    given = checked_overrides(overrides)
    if other := set(given) - {*TUBE, "spectrum", *DETECTOR}:
        raise InputError(
            f"{other.pop()} cannot be changed for an .npz, which holds line integrals and per-view vectors"
        )
    _check_tube(given, given)
    scan, notes = read_scan_file(path, most_bytes), {"path": str(path), "format": ".npz scan file"}
    detector = detector_from(given, scan.geometry, scan.detector)
    return replace(scan, spectrum=spectrum_from(given) or scan.spectrum, notes=notes, detector=detector)


def _read_folder(path: Path, recipe: Recipe) -> Scan:
    if not (sources := recipe.images()):
        raise InputError(f"{path} lists no projections")
    with ExitStack() as files:
        stack = open_stack(sources, files)
        if recipe.detector_shape not in (None, stack.shape):
            raise InputError(
                f"the image {stack.name(0)} has the shape {stack.shape}, but should have {recipe.detector_shape}"
            )
        require_memory(4 * 32 * math.prod(stack.shape), f"reading {path}")
        sample = Sample(stack, recipe.line_integrals)
        frames, spectrum = sort_frames(recipe, sample), spectrum_from(recipe.values)
        for name in set(recipe.assumed) & {"filters_mm", "spectrum"}:
            warn(f"assumed {recipe.assumed[name]}")
        read = line_integrals(recipe, sample, frames)
        weakref.finalize(read, files.pop_all().close)
    changes = stamp(file_of(each) for each in (*sources, *stack.linked, *recipe.flats, *recipe.darks))
    views = checked(StoredViews(read, frames.views, stack.shape, changes))
    notes = {"path": str(path), **notes_of(recipe), **stack.notes, **frames.notes}
    return Scan(
        views, frames.geometry, spectrum, recipe.grid, notes, detector=detector_from(recipe.values, frames.geometry)
    )
