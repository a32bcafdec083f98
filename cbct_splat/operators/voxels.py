"""The voxel projector for one geometry and grid."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid


class VoxelProjector:
    """Line integrals through a volume, by Joseph's method."""

    def __init__(self, geometry: ConeBeam, grid: Grid, backend: Backend) -> None:
        self.backend, self.shape, self.voxel_mm = backend, geometry.detector_shape, grid.voxel_mm
        scaled = geometry.in_voxels(grid)
        rays = scaled.rays_near((np.array(grid.shape[::-1]) - 1) / 2).reshape(-1, 4, 3)
        self.steep = np.abs(scaled.centres - scaled.sources).argmax(axis=1) == 2
        self.rays = backend.asarray(np.where(self.steep[:, None, None], rays[..., ::-1], rays).reshape(-1, 12))

    def of(self, volume: Array) -> Callable[[slice], Array]:
        """A function that gives the projections of `volume` for a slice of the views."""
        backend = self.backend
        held = backend.hold_volume(volume)
        turned = backend.hold_volume(volume.T) if self.steep.any() else None  # x and z swapped

        def project(views: slice) -> Array:
            rays, steep = self.rays[views], self.steep[views]
            if steep.any():
                out = backend.xp.empty((len(rays), *self.shape), backend.dtype)
                for view in range(len(rays)):
                    out[view] = backend.project_volume(
                        turned if steep[view] else held, rays[view : view + 1], self.shape
                    )[0]
            else:
                out = backend.project_volume(held, rays, self.shape)
            out *= self.voxel_mm
            return out

        return project


def votes(marks: Array, geometry: ConeBeam, grid: Grid, backend: Backend) -> tuple[Array, Array]:
    """For each voxel, the weight of the views that see it by a marked pixel, and of all that see it."""
    marks, cameras = backend.asarray(marks), backend.asarray(geometry.in_voxels(grid).cameras())
    marked, seen = (backend.xp.zeros(grid.shape[::-1], backend.dtype) for _ in range(2))
    backend.backproject(marks, cameras, marked)
    backend.backproject(backend.xp.ones_like(marks), cameras, seen)
    return marked.T, seen.T
