"""An ImageJ stack."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from cbct_splat.io.viewers.values import display_range, slices, title
from cbct_splat.result import Result


def write_tiff(result: Result, path: Path) -> None:
    import tifffile

    shape, voxel = result.grid.shape, result.grid.voxel_mm
    metadata = {"axes": "ZYXS", "spacing": voxel, "unit": "mm", "Info": title(result)}
    metadata |= zip(("min", "max"), display_range(result), strict=True)
    planes = (plane.tobytes() for plane in slices(result))  # NumPy, which would write an array, hides a full disk
    # The last axis is that of colour. Without it, tifffile takes a width of 1 for it.
    layout = {"shape": (*shape, 1), "dtype": np.float32, "truncate": 4 * math.prod(shape) > 2**32 - 2**25}
    tifffile.imwrite(path, planes, imagej=True, resolution=(1 / voxel, 1 / voxel), metadata=metadata, **layout)  # type: ignore[arg-type]
