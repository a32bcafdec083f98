"""An ImageJ stack."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from cbct_splat.io.viewers.values import label, slices
from cbct_splat.result import Result


def write_tiff(result: Result, path: Path) -> None:
    import tifffile

    shape, voxel = result.grid.shape, result.grid.voxel_mm
    metadata = {"axes": "ZYX", "spacing": voxel, "unit": "mm", "Info": label(result)}
    layout = {"shape": shape, "dtype": np.float32, "truncate": 4 * math.prod(shape) > 2**32 - 2**25}
    tifffile.imwrite(path, slices(result), imagej=True, resolution=(1 / voxel, 1 / voxel), metadata=metadata, **layout)  # type: ignore[arg-type]
