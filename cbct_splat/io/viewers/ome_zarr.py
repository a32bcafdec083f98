"""An OME-Zarr pyramid."""

from __future__ import annotations

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.io.viewers.values import display_range, label, title, values
from cbct_splat.result import Result

CHUNK = (64, 128, 128)


def write_zarr(result: Result, folder: Path) -> None:
    """OME-Zarr 0.4, with each level half as fine as the one before, until one fits in a chunk or so."""
    import zarr

    group, grid, datasets = zarr.create_group(folder, zarr_format=2), result.grid, list[dict[str, Any]]()
    finer: Any = None
    least, most = np.inf, -np.inf
    while finer is None or max(finer.shape) > 2 * CHUNK[1]:
        keys: Any = {"name": "v2", "separator": "/"}
        level = group.create_array(
            str(len(datasets)),
            shape=grid.shape,
            chunks=tuple(map(min, CHUNK, grid.shape)),
            dtype="<f4",
            chunk_key_encoding=keys,
        )
        for corner in product(*(range(0, *each) for each in zip(grid.shape, CHUNK, strict=True))):
            runs = tuple(slice(start, start + size) for start, size in zip(corner, CHUNK, strict=True))
            doubled = tuple(slice(2 * run.start, 2 * run.stop) for run in runs)
            level[runs] = block = values(result.part(*runs)) if finer is None else _halved(finer[doubled])
            least, most = min(least, float(block.min())), max(most, float(block.max()))
        origin = result.grid.origin_mm[::-1] + (grid.voxel_mm - result.grid.voxel_mm) / 2
        placing = [
            {"type": "scale", "scale": [grid.voxel_mm] * 3},
            {"type": "translation", "translation": origin.tolist()},
        ]
        datasets.append({"path": level.basename, "coordinateTransformations": placing})
        finer, grid = level, grid.coarsened(2)
    axes: Any = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    group.attrs["multiscales"] = [{"version": "0.4", "name": title(result), "axes": axes, "datasets": datasets}]
    black, white = display_range(result)
    window = {"start": black, "end": white, "min": min(least, black), "max": max(most, white)}
    channel: Any = {"label": label(result), "color": "FFFFFF", "active": True, "window": window}
    group.attrs["omero"] = {"version": "0.4", "channels": [channel], "rdefs": {"model": "greyscale"}}


def _halved(block: np.ndarray) -> np.ndarray:
    block = np.pad(block, [(0, length % 2) for length in block.shape], "edge")
    block = block[::2] + block[1::2]
    block = block[:, ::2] + block[:, 1::2]
    return (block[..., ::2] + block[..., 1::2]) / 8
