"""A polychromatic, noisy scan of a phantom, and the truth to score against."""

from __future__ import annotations

from itertools import product

import numpy as np

from cbct_splat.backends import get_backend
from cbct_splat.errors import InputError, positive, within
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.memory import require_memory
from cbct_splat.metrics import Simulation
from cbct_splat.physics.materials import material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.scanner.scan import Scan, batches
from cbct_splat.simulation import casting
from cbct_splat.simulation.phantoms import PHANTOMS, Phantom, Shape

RAYS_PER_PIXEL, POINTS_PER_VOXEL = 2, 5  # along each side
LINES = 32  # evenly spaced, and so not the lines that the fit uses


def simulate(
    phantom: str | Phantom = "lung",
    size: int = 64,
    *,
    geometry: ConeBeam | None = None,
    grid: Grid | None = None,
    spectrum: Spectrum | None = None,
    views: int | None = None,
    photons: float | None = 1e5,
    seed: int = 0,
) -> Simulation:
    """Scan "lung", "teeth", "broccoli" or a `Phantom`, with `photons` a pixel in air, or None for no noise.

    The defaults are the paper's, scaled to a grid of `size` voxels a side: a detector of twice as many pixels,
    720 views at size 256, and 90 kV behind 0.5 mm of aluminium.
    """
    if isinstance(phantom, str):
        if phantom not in PHANTOMS:
            raise InputError(f"there is no phantom {phantom!r}: choose from {', '.join(PHANTOMS)}")
        phantom = PHANTOMS[phantom]()
    side = positive("side_mm", phantom.side_mm)
    grid = grid or Grid((size,) * 3, side / positive("size", size))
    if geometry is None:
        count = round(720 * size / 256 if views is None else positive("views", views))
        require_memory(4 * count * (2 * size) ** 2, "this simulation")
        geometry = ConeBeam.circular(
            np.arange(count) * 360 / count, 4.02 * side, 10.03 * side, (2 * size, 2 * size), 1.455 * side / size
        )
    require_memory(
        4 * len(geometry) * np.prod(geometry.detector_shape, dtype=float) + 16 * np.prod(grid.shape, dtype=float),
        "this simulation",
    )
    spectrum = spectrum or Spectrum.tube(90, {"Al": 0.5})

    names = list(dict.fromkeys(shape.material for shape in phantom.shapes))
    kinds = np.array([names.index(shape.material) for shape in phantom.shapes], np.int64)
    shapes = np.array([_row(shape, side) for shape in phantom.shapes]).reshape(-1, 15)
    lines = spectrum.binned(LINES, [edge for name in names for edge in material(name).k_edges_kev()])
    beam = np.column_stack([np.log(lines.weights), *(material(name).per_mm(lines.energies_kev) for name in names)])
    projections, rng = np.empty((len(geometry), *geometry.detector_shape), np.float32), np.random.default_rng(seed)
    for run in batches(geometry, 2**18):
        light, part = np.zeros(projections[run].shape), geometry[run]
        boxes, cpu = _shadows(shapes, part), get_backend("cpu")
        for offset in product((np.arange(RAYS_PER_PIXEL) + 0.5) / RAYS_PER_PIXEL - 0.5, repeat=2):
            paths = np.zeros((len(part), len(names), *part.detector_shape), np.float32)
            casting.cast(shapes, kinds, boxes, part.window(offset, part.detector_shape).ray_table(), paths)
            light += np.exp(-cpu.attenuate(paths, beam)[0]) / RAYS_PER_PIXEL**2
        if photons is not None:
            light = np.maximum(rng.poisson(within("photons", photons, 1, 1e15) * light), 0.5) / photons
        projections[run] = -np.log(np.maximum(light, 1e-30))

    values = [
        (material(s.material).per_mm(spectrum.mean_kev) * s.fill, s.material in phantom.metals) for s in phantom.shapes
    ]
    painted = np.zeros((*grid.shape, 2), np.float32)
    casting.paint(
        shapes, np.array(values, float).reshape(-1, 2), grid.origin_mm, grid.voxel_mm, POINTS_PER_VOXEL, painted
    )
    return Simulation(
        Scan(projections, geometry, spectrum, grid), painted[..., 0].copy(), painted[..., 1].copy(), spectrum.mean_kev
    )


def _row(shape: Shape, side_mm: float) -> np.ndarray:
    centre, frame, reach = (
        np.multiply(shape.centre, side_mm),
        shape.frame() / side_mm,
        np.linalg.norm(shape.radii) * side_mm,
    )
    return np.r_[centre, frame.ravel(), shape.kind == "cylinder", reach, shape.fill]


def _shadows(shapes: np.ndarray, geometry: ConeBeam) -> np.ndarray:
    """The rows and columns between which each shape's box falls, (view, shape, 4)."""
    corners = shapes[:, None, :3] + np.array(list(product((-1, 1), repeat=3))) @ np.linalg.inv(
        shapes[:, 3:12].reshape(-1, 3, 3)
    ).transpose(0, 2, 1)
    rows, columns, _ = (each.reshape(len(geometry), -1, 8) for each in geometry.locate(corners.reshape(-1, 3)))
    return np.stack(
        [rows.min(axis=2) - 1, rows.max(axis=2) + 1, columns.min(axis=2) - 1, columns.max(axis=2) + 1], axis=2
    )
