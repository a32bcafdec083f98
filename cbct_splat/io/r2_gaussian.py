"""The meta_data.json of R2-Gaussian, FaCT-GS and the paper's data: one .npy of line integrals for each view."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.geometry.grid import Grid
from cbct_splat.io.recipe import Recipe
from cbct_splat.io.tables import read_spectrum, read_text
from cbct_splat.physics.spectrum import Spectrum

MOST_TURNS = 8  # angles that span more, as radians, are degrees
SIZE_TOLERANCE = 0.01


def _check_keys(scanner: dict[str, Any], angles: np.ndarray) -> None:
    if scanner.get("mode", "cone") != "cone":
        raise InputError(f"its mode is {scanner['mode']!r}, and only cone beam is read")
    for key in ("rotDetector", "COR", "tilt_angle"):  # what TIGRE and its heirs add to this form
        if np.any(scanner.get(key)):
            raise InputError(f"its {key} is not applied: list the vectors in a scan.toml")
    if np.any(scanner.get("offDetector", ())[2:]):
        raise InputError("its offDetector has a third number, which moves the detector in no known direction")
    for kind in ("Detector", "Voxel"):
        if f"d{kind}" in scanner:
            size = np.multiply(scanner[f"d{kind}"], scanner[f"n{kind}"])
            if not np.allclose(size, scanner[f"s{kind}"], SIZE_TOLERANCE):
                raise InputError(f"its d{kind} times n{kind} is not its s{kind}")
    if len(angles) and np.ptp(angles) > 2 * np.pi * MOST_TURNS:
        raise InputError(f"each angle must be in radians, and they span {np.ptp(angles):.4g}")


def read_recipe(path: Path) -> Recipe:
    try:
        meta = json.loads(read_text(path))
        scanner, views = meta["scanner"], meta["proj_train"]
        angles = np.array([float(view["angle"]) for view in views])
        _check_keys(scanner, angles)
        images = [path.parent / view["file_path"].replace("\\", "/") for view in views]
        shape, size = tuple(scanner["nDetector"]), np.array(scanner["sVoxel"], float)
        voxel = float((size / np.maximum(scanner["nVoxel"], 1)).min())
        grid = Grid(tuple(np.round(size[::-1] / max(voxel, 1e-30))), voxel, tuple(scanner.get("offOrigin", (0, 0, 0))))
        further, higher = scanner.get("offDetector", (0, 0))[:2]
        values: dict[str, Any] = {
            "angles_deg": np.degrees(angles),
            "source_origin_mm": scanner["DSO"],
            "source_detector_mm": scanner["DSD"],
            "pixel_mm": tuple(np.array(scanner["sDetector"], float) / np.maximum(shape, 1)),
            "detector_offset_mm": (0 - higher, further),
        }
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f"cannot read {path}: {f'it lacks {error}' if isinstance(error, KeyError) else error}"
        ) from error
    assumed, spectra = {"pixel_mm": "its lengths are in mm"}, sorted(path.parent.glob("spectrum_*.txt"))
    if not np.allclose(size, voxel * np.array(scanner["nVoxel"]), SIZE_TOLERANCE):
        assumed["grid"] = f"cubic voxels of {voxel:.5g} mm, the shortest side that sVoxel and nVoxel give"
    if len(spectra) == 1:
        values["spectrum"] = read_spectrum(spectra[0])
    elif spectra:
        assumed["spectrum"] = f"no spectrum, because there are {len(spectra)}: choose one with --spectrum"
    else:
        values["spectrum"], assumed["spectrum"] = (
            Spectrum.line(60),
            "a single line at 60 keV, as there is no spectrum_*.txt",
        )
    return Recipe("R2-Gaussian", lambda: images, values, shape, line_integrals=True, grid=grid, assumed=assumed)
