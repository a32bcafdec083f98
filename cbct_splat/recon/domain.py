"""Where the fit must model the object: everything that the rays cross, whatever part the user wants to see."""

from __future__ import annotations

import math

import numpy as np

from cbct_splat.arrays import to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.grid import Grid
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.operators.voxels import votes
from cbct_splat.scanner.scan import Scan

HULL_VOXELS = 48  # across the field of view
OVERHANG = 1.6  # an object that leaves the detector sideways is followed to this multiple of the field of view


def matching_binning(scan: Scan, grid: Grid) -> int:
    """How far pixels can be binned because they are far finer than the grid can show."""
    return max(int(0.7 * grid.voxel_mm / scan.geometry.pixel_at(grid.centre_mm).max()), 1)


def working_grid(scan: Scan, grid: Grid, noise: float, backend: Backend) -> Grid:
    """A grid that holds `grid` and the whole object. It shares the lattice of `grid`, unless that is too fine."""
    pixel = float(scan.geometry.pixel_at(grid.centre_mm).min())
    if grid.voxel_mm < 0.7 * pixel:
        grid = Grid(tuple(np.ceil(grid.size_mm[::-1] / pixel)), pixel, grid.centre_mm)
    ends = (_hull_points(scan, noise, backend) - grid.origin_mm)[:, ::-1] / grid.voxel_mm
    ends = np.vstack([ends.round(), np.zeros(3), np.array(grid.shape) - 1]).astype(int)
    return grid.block(ends.min(axis=0), np.ptp(ends, axis=0) + 1)


def _hull_points(scan: Scan, noise: float, backend: Backend) -> np.ndarray:
    """Points that bound the visual hull: the places that hardly any view sees as air. (point, 3), in mm."""
    few = scan[:: max(len(scan.geometry) // 24, 1)]
    geometry, orbit = few.geometry, Orbit.of(scan.geometry)
    factor = max(max(geometry.detector_shape) // (2 * HULL_VOXELS), 1)
    few = few.binned(factor)
    smooth = backend.ndimage.uniform_filter(backend.asarray(few.projections), (1, 3, 3))
    shadow = to_host(smooth) > max(2 * noise / factor, 0.01)

    # The box to search is the field of view, wider and taller where the shadow runs off the detector.
    box = orbit.field_of_view()
    sides = shadow[:, [0, -1]].transpose(0, 2, 1) if orbit.is_sideways else shadow[:, :, [0, -1]]
    cut_off = sides.any(axis=1).mean(axis=0) > 0.1
    radius = float((box.size_mm * (1 - np.abs(orbit.axis))).max()) / 2
    reach = min(radius * OVERHANG, orbit.radii.min() / 1.6) if cut_off[orbit.long_side()] else radius
    height = box.size_mm @ np.abs(orbit.axis)
    height += max(height - box.voxel_mm, 0) * reach / orbit.radii.min()
    size = np.abs(orbit.axis) * height + 2 * reach * np.sqrt(np.maximum(1 - orbit.axis**2, 0))
    voxel = max(2 * radius / HULL_VOXELS, size.max() / (4 * HULL_VOXELS), box.voxel_mm)
    coarse = Grid(tuple(math.ceil(side / voxel) for side in size[::-1]), voxel, box.centre_mm)

    dark, seen = map(to_host, votes(shadow, few.geometry, coarse, backend))
    x, y, z = (axis - middle for axis, middle in zip(coarse.axes_mm(), box.centre_mm, strict=True))
    off_axis = x * x + y * y + z * z - (x * orbit.axis[0] + y * orbit.axis[1] + z * orbit.axis[2]) ** 2
    inside = np.argwhere((dark > 0.9 * seen) & (seen > 0.1 * seen.max()) & (off_axis < reach**2))[:, ::-1]
    if not len(inside):
        return np.zeros((0, 3))
    ends = coarse.origin_mm + voxel * np.array([inside.min(axis=0) - 0.7, inside.max(axis=0) + 0.7])
    limit = (size - box.voxel_mm) / 2
    return np.clip(ends, box.centre_mm - limit, box.centre_mm + limit)
