"""The last pass at full resolution, for scans and volumes that need not fit in memory.

Three sweeps go through files, and each can stop and go on. The first reads every view once and stores the rays to
back-project. The second back-projects them block by block, from the rows that a block needs. The third denoises
blocks with a margin. No voxel's value depends on where the blocks end. On a card with room for them, arrays take the
place of the files: the pass then takes less time than writing those would.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from cbct_splat.arrays import Array, require_finite
from cbct_splat.backends.protocol import Backend
from cbct_splat.disk.array import DiskArray
from cbct_splat.disk.checkpoint import Checkpoint
from cbct_splat.geometry.grid import Grid
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.operators.filtered import FilteredBackprojector, Window
from cbct_splat.scanner.scan import Scan

DENOISING_STEPS = 12  # each reaches one voxel further
RAY_COPIES, BAND_COPIES, BLOCK_COPIES = 24, 12, 8  # float32 arrays alive at once: of views, of their rows, of a block
LANES = 16  # the CPU back-projects this many slices at once
MOST_VOXELS, MOST_UPDATES = 2**27, 3e10  # in a block, which bounds the work that a stop can lose


class Source(Protocol):
    """What is streamed: one or more images of each view, and how their back-projections make a volume."""

    parts: int
    dtype: Any  # of the stored images
    window: Window
    extend: bool
    smoothing: tuple[float, float] | None  # the strength and the edge of `Backend.denoise`

    def rays(self, measured: Array, views: slice) -> Sequence[Array]: ...

    def block(self, grid: Grid, backproject: Callable[[int, Grid], Array]) -> Array:
        """The volume on `grid`. `backproject` takes the number of a part and any grid."""


class _Held:
    """What stands in for a `DiskArray` in the back end's own memory."""

    def __init__(self, backend: Backend, shape: tuple[int, ...], dtype: Any = np.float32) -> None:
        self.values = backend.xp.empty(shape, dtype)

    def read(self, planes: slice, rows: slice = slice(None)) -> Array:
        return self.values[planes, rows]

    def write(self, values: Array, planes: slice, rows: slice = slice(None)) -> None:
        self.values[planes, rows] = values


type Store = DiskArray | _Held


def _files(stores: Sequence[Store]) -> list[DiskArray]:
    return [each for each in stores if isinstance(each, DiskArray)]


def sweep_views(
    count: int, step: int, name: str, files: Sequence[DiskArray], checkpoint: Checkpoint
) -> Iterator[slice]:
    """Runs of views from where the sweep `name` stopped. Each must be in `files` before the next is asked for."""
    for start in range(checkpoint.restore(name, files).get("done", 0), count, step):
        yield slice(start, stop := min(start + step, count))
        checkpoint.keep(name, partial(dict, done=stop), stop == count)


def binned_in_memory(scan: Scan, factor: int, checkpoint: Checkpoint) -> Scan:
    """The scan binned and read. With a checkpoint's folder, a later run does not read stored views again."""
    scan = scan.binned(factor)
    if not (checkpoint.folder and scan.is_stored):
        return scan.loaded()
    file = checkpoint.array("binned", scan.projections.shape)
    for views in sweep_views(len(scan.geometry), 16, "binning", [file], checkpoint):
        file.write(scan.projections[views], views)
    return scan.with_projections(file.read(slice(None)))


@dataclass(frozen=True)
class Stream:
    scan: Scan
    grid: Grid
    source: Source
    spare_bytes: float
    backend: Backend
    checkpoint: Checkpoint
    progress: Callable[[float], object]

    @property
    def _rays_shape(self) -> tuple[int, ...]:
        return len(self.scan.geometry), *Orbit.of(self.scan.geometry).upright().geometry.detector_shape

    def in_memory(self) -> Array:
        """The volume, on the back end's device. Nothing is saved on the way."""
        stream, source, backend = replace(self, checkpoint=Checkpoint()), self.source, self.backend
        rays = [_Held(backend, self._rays_shape, source.dtype) for _ in range(source.parts)]
        stream._store_rays(rays)
        stream._backproject(rays, volume := _Held(backend, self.grid.shape))
        del rays
        if source.smoothing:
            noisy, volume = volume, _Held(backend, self.grid.shape)
            stream._denoise(noisy, volume, *source.smoothing)
        return volume.values

    def through_files(self) -> Path:
        """The .npy file of the volume, in the checkpoint's folder."""
        checkpoint, source = self.checkpoint, self.source
        rays = [checkpoint.array(f"rays{part}", self._rays_shape, source.dtype) for part in range(source.parts)]
        volume = checkpoint.array("backprojected", self.grid.shape)
        denoised = checkpoint.array("denoised", self.grid.shape) if source.smoothing else None
        finished = denoised and checkpoint.has_filled("denoising", denoised)
        if not (finished or checkpoint.has_filled("backprojection", volume)):  # which delete what they have read
            self._store_rays(rays)
            self._backproject(rays, volume)
        _delete(rays)
        if denoised and source.smoothing:
            self._denoise(volume, denoised, *source.smoothing)
            _delete([volume])
        return (denoised or volume).path

    def _store_rays(self, stores: Sequence[Store]) -> None:
        geometry, sideways = self.scan.geometry, Orbit.of(self.scan.geometry).is_sideways
        pixels = min(self.spare_bytes / (4 * RAY_COPIES), max(self.backend.batch_pixels, 2**22))
        step = int(np.clip(pixels / math.prod(geometry.detector_shape), 1, 256))
        for views in sweep_views(len(geometry), step, "rays", _files(stores), self.checkpoint):
            images = self.source.rays(self.backend.asarray(self.scan.projections[views]), views)
            for store, part in zip(stores, images, strict=True):
                store.write(
                    (part.transpose(0, 2, 1) if sideways else part).astype(self.source.dtype, copy=False), views
                )
            self.progress(0.4 * views.stop / len(geometry))

    def _blocks(self, name: str, store: Store, voxels: float, margin: int) -> Iterator[tuple[slice, slice, float]]:
        """Runs of slices and of their rows, of about `voxels` with `margin`, from where the sweep `name` stopped."""
        depth, height, width = self.grid.shape
        saved = self.checkpoint.restore(name, _files([store]))
        z, y, thickness = (saved.get(key, 0) for key in ("z", "y", "thickness"))
        while z < depth:
            if not y:
                slices = max(voxels / (height * width), math.sqrt(voxels / width) * bool(margin)) - 2 * margin
                thickness = min(max(int(slices) // LANES, 1) * LANES, depth - z)
            rows = max(int(voxels / (min(thickness + 2 * margin, depth) * width)), 2 * margin + 4)
            stop = height if rows >= height else min(y + rows - 2 * margin, height)
            yield slice(z, z + thickness), slice(y, stop), (z + thickness * stop / height) / depth
            z, y = (z, stop) if stop < height else (z + thickness, 0)
            self.checkpoint.keep(name, partial(dict, z=z, y=y, thickness=thickness), z == depth)

    def _backproject(self, rays: Sequence[Store], volume: Store) -> None:
        geometry, backend = self.scan.geometry, self.backend
        whole = FilteredBackprojector(geometry, self.grid, backend, self.source.window, self.source.extend)

        def backproject(part: int, grid: Grid) -> Array:
            return whole.block(grid, lambda views, rows: backend.asarray(rays[part].read(views, rows)), band_pixels)

        band_pixels = 0.3 * self.spare_bytes / (4 * BAND_COPIES)
        updates = MOST_UPDATES * (100 if backend.name == "cuda" else 1)
        voxels = min(0.7 * self.spare_bytes / (4 * BLOCK_COPIES), MOST_VOXELS, updates / len(geometry))
        for slices, rows, done in self._blocks("backprojection", volume, voxels, 0):
            grid = self.grid.part(slices, rows)
            volume.write(require_finite(self.source.block(grid, backproject)), slices, rows)
            self.progress(0.4 + 0.5 * done)

    def _denoise(self, noisy: Store, volume: Store, strength: float, edge: float) -> None:
        backend, margin = self.backend, DENOISING_STEPS + 1
        voxels = min(self.spare_bytes / (4 * BLOCK_COPIES), MOST_VOXELS)
        for *inner, done in self._blocks("denoising", volume, voxels, margin):
            outer = [slice(max(each.start - margin, 0), each.stop + margin) for each in inner]
            block = backend.asarray(noisy.read(*outer))
            dual = backend.xp.zeros((3, *(length + 1 for length in block.shape)), backend.dtype)
            block = backend.denoise(block, dual, strength, edge, DENOISING_STEPS)
            crop = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
            volume.write(block[crop], *inner)
            del block, dual
            self.progress(0.9 + 0.1 * done)


def _delete(files: Sequence[DiskArray]) -> None:
    for file in files:
        file.path.unlink()
