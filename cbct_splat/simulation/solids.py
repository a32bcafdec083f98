"""A phantom in mm: what lies along rays, at points and in voxels."""

from __future__ import annotations

from itertools import product

import numpy as np

from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.physics.materials import material
from cbct_splat.simulation import casting
from cbct_splat.simulation.phantoms import Phantom, Shape

POINTS_PER_VOXEL = 5  # along each side


class Solids:
    def __init__(self, phantom: Phantom) -> None:
        self.phantom = phantom
        self.materials = list(dict.fromkeys(shape.material for shape in phantom.shapes))
        self._kinds = np.array([self.materials.index(shape.material) for shape in phantom.shapes], np.int64)
        self._rows = np.array([_row(shape, phantom.side_mm) for shape in phantom.shapes]).reshape(-1, 15)
        self._centres, self._frames = self._rows[:, :3], self._rows[:, 3:12].reshape(-1, 3, 3)
        reaches = np.array(list(product((-1, 1), repeat=3))) @ np.linalg.inv(self._frames).transpose(0, 2, 1)
        self.corners_mm = (self._centres[:, None] + reaches).reshape(-1, 3)  # eight of each shape's box

    def paths(self, geometry: ConeBeam, offset: tuple[float, ...] = (0, 0)) -> np.ndarray:
        """The mm of each material before each pixel, `offset` pixels from its centre: (view, material, row, column)."""
        rows, columns, _ = (each.reshape(len(geometry), -1, 8) for each in geometry.locate(self.corners_mm))
        shadows = rows.min(axis=2) - 1, rows.max(axis=2) + 1, columns.min(axis=2) - 1, columns.max(axis=2) + 1
        rays = geometry.window(offset, geometry.detector_shape).ray_table()
        return self._cast(rays, geometry.detector_shape, np.stack(shadows, axis=2))

    def paths_from(self, rays: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The same for a `ConeBeam.ray_table` whose sources may lie inside the phantom."""
        return self._cast(rays, shape, np.tile([0.0, shape[0], 0.0, shape[1]], (len(rays), len(self._rows), 1)))

    def _cast(self, rays: np.ndarray, shape: tuple[int, ...], shadows: np.ndarray) -> np.ndarray:
        paths = np.zeros((len(rays), len(self.materials), *shape), np.float32)
        casting.cast(self._rows, self._kinds, shadows, rays, paths)
        return paths

    def at(self, points_mm: np.ndarray, values: np.ndarray) -> np.ndarray:
        """At each point, its material's entry in `values` times its shape's fill."""
        found = np.zeros(len(points_mm))
        for shape, kind, centre, frame in zip(
            self.phantom.shapes, self._kinds, self._centres, self._frames, strict=True
        ):
            x, y, z = (frame @ (points_mm - centre).T) ** 2
            found[(np.maximum(x + y, z) if shape.kind == "cylinder" else x + y + z) <= 1] = values[kind] * shape.fill
        return found

    def voxels(self, grid: Grid, energy_kev: float) -> tuple[np.ndarray, np.ndarray]:
        """Each voxel's mean attenuation, and its share of metal."""
        values = [
            (material(shape.material).per_mm(energy_kev) * shape.fill, shape.material in self.phantom.metals)
            for shape in self.phantom.shapes
        ]
        table, painted = np.array(values, float).reshape(-1, 2), np.zeros((*grid.shape, 2), np.float32)
        casting.paint(self._rows, table, grid.origin_mm, grid.voxel_mm, POINTS_PER_VOXEL, painted)
        return painted[..., 0].copy(), painted[..., 1].copy()


def _row(shape: Shape, side_mm: float) -> np.ndarray:
    centre, frame = np.multiply(shape.centre, side_mm), shape.frame() / side_mm
    return np.r_[centre, frame.ravel(), shape.kind == "cylinder", np.linalg.norm(shape.radii) * side_mm, shape.fill]
