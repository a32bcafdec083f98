"""Where the source and the detector are in each view."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from cbct_splat.arrays import finite_numbers
from cbct_splat.errors import InputError, counts, positive, within
from cbct_splat.geometry.grid import LENGTHS_MM, Grid


def _pair(name: str, value: Any) -> np.ndarray:
    numbers = finite_numbers(name, value)
    if numbers.shape not in ((), (2,)):
        raise InputError(f"{name} must be one number or a pair, not {value!r}")
    return np.broadcast_to(numbers, 2)


def bin_layout(shape: tuple[int, ...], factor: int) -> tuple[tuple[int, ...], ...]:
    """The first pixel, the number of bins and the size of one, each as (row, column). Leftover edges are cut evenly."""
    sizes = [min(factor, length) for length in shape]
    return tuple(
        zip(
            *((length % size // 2, length // size, size) for length, size in zip(shape, sizes, strict=True)),
            strict=True,
        )
    )


@dataclass(frozen=True, eq=False)
class ConeBeam:
    """A point source and a flat detector of (rows, columns) pixels, on any trajectory.

    `vectors` is (view, 12) in mm, in right-handed (x, y, z): the source, the detector's centre, the step to the next
    column and the step to the next row. This is ASTRA's `cone_vec`.
    """

    vectors: np.ndarray
    detector_shape: tuple[int, ...]

    def __post_init__(self) -> None:
        vectors = finite_numbers("the geometry's vectors", self.vectors)
        if vectors.ndim != 2 or vectors.shape[1] != 12 or not len(vectors):
            raise InputError(f"the geometry's vectors must have the shape (views, 12), not {vectors.shape}")
        object.__setattr__(self, "vectors", vectors)
        object.__setattr__(self, "detector_shape", counts("detector_shape", self.detector_shape, ("rows", "columns")))
        frames = np.stack([self.column_steps, self.row_steps, self.centres - self.sources], axis=1)
        if np.abs(vectors).max() > 1e4 * LENGTHS_MM[1]:
            raise InputError(f"the geometry holds a length of {np.abs(vectors).max():g} mm, which is no scanner's")
        flat = np.abs(np.linalg.det(frames)) <= 1e-6 * np.linalg.norm(frames, axis=2).prod(axis=1)
        if flat.any():
            raise InputError(
                f"view {np.argmax(flat)} is degenerate: its pixel steps are zero or parallel, "
                "or its source lies in the detector's plane"
            )

    @classmethod
    def from_vectors(cls, vectors: Any, detector_shape: tuple[int, int]) -> ConeBeam:
        return cls(vectors, detector_shape)

    @classmethod
    def circular(
        cls,
        angles_deg: Any,
        source_origin_mm: float,
        source_detector_mm: float,
        detector_shape: tuple[int, int],
        pixel_mm: float | tuple[float, float],
        *,
        axis_offset_mm: float = 0.0,
        detector_offset_mm: tuple[float, float] = (0.0, 0.0),
        detector_roll_deg: float = 0.0,
        tilt_deg: float = 0.0,
    ) -> ConeBeam:
        """A circle about the z axis. At angle 0 the source is on +x, columns run along +y and rows along -z.

        Pairs are in the order of the image's axes: `pixel_mm` is (height, width), and `detector_offset_mm` moves the
        detector (towards later rows, towards later columns). `axis_offset_mm` is how far the axis of rotation lies
        from the central ray, towards later columns. `detector_roll_deg` turns the column step towards the row step.
        `tilt_deg` swings the source up and the detector down about the origin, as in laminography.
        """
        angles = np.radians(finite_numbers("angles_deg", angles_deg))
        if angles.ndim != 1 or not len(angles):
            raise InputError(f"angles_deg must be a list with one angle for each view, not of shape {angles.shape}")
        if len(angles) > 12 and np.degrees(np.ptp(angles)) < 2.05 * np.pi:
            raise InputError(
                f"the angles span only {np.degrees(np.ptp(angles)):.3g}: they must be in degrees, not radians"
            )
        radius, distance = (
            positive("source_origin_mm", source_origin_mm),
            positive("source_detector_mm", source_detector_mm),
        )
        if distance < radius:
            raise InputError(
                f"source_detector_mm ({distance:g}) is less than source_origin_mm ({radius:g}): "
                "both are measured from the source"
            )
        height, width = (within("pixel_mm", side, *LENGTHS_MM) for side in _pair("pixel_mm", pixel_mm))
        lower, further = _pair("detector_offset_mm", detector_offset_mm)
        shift = within("axis_offset_mm", axis_offset_mm, -radius, radius)
        roll = np.radians(within("detector_roll_deg", detector_roll_deg, -360, 360))
        tilt, up = np.radians(within("tilt_deg", tilt_deg, -90, 90)), np.array([0.0, 0.0, 1.0])
        level = np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)], axis=1)
        outward, down = np.cos(tilt) * level + np.sin(tilt) * up, np.sin(tilt) * level - np.cos(tilt) * up
        along = np.cross(up, level)
        sources = radius * outward - shift * along
        centres = sources - distance * outward + further * along + lower * down
        cos, sin = np.cos(roll), np.sin(roll)
        steps = width * (cos * along + sin * down), height * (cos * down - sin * along)
        return cls(np.hstack([sources, centres, *steps]), detector_shape)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, views: Any) -> ConeBeam:
        return ConeBeam(self.vectors[views].reshape(-1, 12), self.detector_shape)

    @property
    def sources(self) -> np.ndarray:
        return self.vectors[:, 0:3]

    @property
    def centres(self) -> np.ndarray:
        return self.vectors[:, 3:6]

    @property
    def column_steps(self) -> np.ndarray:
        return self.vectors[:, 6:9]

    @property
    def row_steps(self) -> np.ndarray:
        return self.vectors[:, 9:12]

    @property
    def pitch_mm(self) -> list[float]:
        """The (height, width) of a pixel in the first view."""
        return np.linalg.norm([self.row_steps[0], self.column_steps[0]], axis=1).tolist()

    @property
    def longer_side_mm(self) -> float:
        return float(np.multiply(self.pitch_mm, self.detector_shape).max())

    def rays(self, row: Any, column: Any) -> np.ndarray:
        """From each view's source to the detector positions (row, column), in pixels: (view, *positions, 3)."""
        rows, columns = self.detector_shape
        place = np.stack(np.broadcast_arrays(1.0, column - (columns - 1) / 2, row - (rows - 1) / 2), axis=-1)
        frames = np.stack([self.centres - self.sources, self.column_steps, self.row_steps], axis=1)
        return np.einsum("...k,vkx->v...x", place, frames)

    def along_middle_row(self, directions: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The product of each view's direction with its rays to these columns of the middle row, (view, column)."""
        start, slope = (
            (each * directions).sum(axis=1, keepdims=True) for each in (self.centres - self.sources, self.column_steps)
        )
        return start + slope * (columns - (self.detector_shape[1] - 1) / 2)

    def ray_table(self) -> np.ndarray:
        """(view, 12): the source, the ray to pixel (0, 0), and the steps to the next column and the next row."""
        return np.hstack([self.sources, self.rays(0, 0), self.column_steps, self.row_steps])

    def rays_near(self, point: Any) -> np.ndarray:
        """`ray_table` for float32: the detector is scaled about the source to lie as far from it as `point`, and the
        place of its pixel (0, 0) stands for the source, which may be too far away to be held to within a voxel."""
        reach = np.maximum(np.linalg.norm(self.sources - point, axis=1), min(self.pitch_mm))
        scaled = self.ray_table()[:, 3:] * (reach / np.linalg.norm(self.centres - self.sources, axis=1))[:, None]
        return np.hstack([self.sources + scaled[:, :3], scaled])

    def window(self, first: tuple[float, ...], shape: tuple[int, ...], binning: tuple[int, ...] = (1, 1)) -> ConeBeam:
        """The detector of `shape` bins that starts at the pixel `first`. It may reach beyond this one."""
        row, column = np.array(first) + (np.array(shape) * binning - 1) / 2
        steps = self.column_steps * binning[1], self.row_steps * binning[0]
        return ConeBeam(np.hstack([self.sources, self.sources + self.rays(row, column), *steps]), shape)

    def binned(self, factor: int) -> ConeBeam:
        return self.window(*bin_layout(self.detector_shape, factor))

    def transposed(self) -> ConeBeam:
        """The geometry of the same images with rows and columns swapped."""
        return ConeBeam(np.hstack([self.vectors[:, :6], self.row_steps, self.column_steps]), self.detector_shape[::-1])

    def cameras(self) -> np.ndarray:
        """(view, 16): the source s, a 3 x 3 matrix M row by row, |det M|, and t = -M s.

        With h = M x + t, the point x lands on column h[0] / h[2] and row h[1] / h[2]; h[2] is 1 on the detector.
        In float32 a far source is many voxels out, so x - s may serve for a ray's direction but not for its place.
        """
        matrices = np.linalg.inv(np.stack([self.column_steps, self.row_steps, self.rays(0, 0)], axis=2))
        offsets = -np.einsum("vij,vj->vi", matrices, self.sources)
        return np.column_stack([self.sources, matrices.reshape(-1, 9), np.abs(np.linalg.det(matrices)), offsets])

    def locate(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, column and depth (0 at the source, 1 on the detector) of each point, each (view, point)."""
        matrices = self.cameras()[:, 3:12].reshape(-1, 3, 3)
        column, row, depth = np.einsum("vij,vpj->ivp", matrices, np.atleast_2d(points_mm) - self.sources[:, None])
        ahead = np.maximum(depth, 1e-9)
        return row / ahead, column / ahead, depth

    def pixel_at(self, point_mm: Any) -> np.ndarray:
        """The typical (height, width) of a pixel in mm, seen from the source at the distance of a point."""
        depth = np.abs(self.locate(np.asarray(point_mm))[2])
        return np.median(depth * np.linalg.norm([self.row_steps, self.column_steps], axis=2).T, axis=0)

    def in_voxels(self, grid: Grid) -> ConeBeam:
        """This geometry with the grid's (x, y, z) indices as coordinates."""
        shift = np.r_[grid.origin_mm, grid.origin_mm, np.zeros(6)]
        return ConeBeam((self.vectors - shift) / grid.voxel_mm, self.detector_shape)

    def check_views(self, grid: Grid) -> None:
        """Refuse a grid that holds a source, or that no view sees."""
        inside = (np.abs(self.sources - grid.centre_mm) <= grid.size_mm / 2).all(axis=1)
        size = " x ".join(f"{side:.4g}" for side in grid.size_mm)
        if inside.any():
            raise InputError(
                f"the source of view {np.argmax(inside)} is inside the volume, which measures {size} mm: "
                "check that voxel_mm and the distances are in mm"
            )
        *places, depth = self.locate(grid.corners_mm())
        seen = (depth > 0).any(axis=1)
        for place, length in zip(places, self.detector_shape, strict=True):
            seen &= (place.max(axis=1) > -0.5) & (place.min(axis=1) < length - 0.5)
        if not seen.any():
            raise InputError(
                f"no view sees the volume of {size} mm at {grid.centre_mm}: check centre_mm and the offsets"
            )
