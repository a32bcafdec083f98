"""The meta_data.json of R2-Gaussian, FaCT-GS and the paper's data: one .npy of line integrals for each view."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.grid import Grid
from cbct_splat.io.recipe import Recipe
from cbct_splat.io.tables import read_spectrum, read_text
from cbct_splat.physics.spectrum import Spectrum


def read_recipe(path: Path) -> Recipe:
    try:
        meta = json.loads(read_text(path))
        scanner, views = meta["scanner"], meta["proj_train"]
        if scanner.get("mode", "cone") != "cone":
            raise InputError(f"its mode is {scanner['mode']!r}, and only cone beam is read")
        images = [path.parent / view["file_path"].replace("\\", "/") for view in views]
        shape, size = tuple(scanner["nDetector"]), np.array(scanner["sVoxel"], float)
        voxel = float((size / np.maximum(scanner["nVoxel"], 1)).min())
        grid = Grid(tuple(np.round(size[::-1] / max(voxel, 1e-30))), voxel, tuple(scanner.get("offOrigin", (0, 0, 0))))
        further, lower = scanner.get("offDetector", (0, 0))[:2]
        values: dict[str, Any] = {
            "angles_deg": np.degrees([float(view["angle"]) for view in views]),
            "source_origin_mm": scanner["DSO"],
            "source_detector_mm": scanner["DSD"],
            "pixel_mm": tuple(np.array(scanner["sDetector"], float) / np.maximum(shape, 1)),
            "detector_offset_mm": (lower, further),
        }
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f"cannot read {path}: {f'it lacks {error}' if isinstance(error, KeyError) else error}"
        ) from error
    assumed, spectra = {"pixel_mm": "its lengths are in mm"}, sorted(path.parent.glob("spectrum_*.txt"))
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
