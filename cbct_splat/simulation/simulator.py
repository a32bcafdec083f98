"""A polychromatic, noisy scan of a phantom, and the truth to score against."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from cbct_splat.errors import InputError, positive, within
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.memory import require_memory
from cbct_splat.metrics import Simulation
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.scanner.scan import Scan, batches
from cbct_splat.simulation.beam import FILTER, Beam, absorbed, filter_mm
from cbct_splat.simulation.compton import Scatter
from cbct_splat.simulation.flaws import Flaws
from cbct_splat.simulation.panel import LEAST_COUNT, RAYS_PER_PIXEL, Panel
from cbct_splat.simulation.phantoms import PHANTOMS, Phantom
from cbct_splat.simulation.solids import Solids

IDEAL_RAYS_PER_PIXEL = 2  # along each side: the paper's pixels are smaller than its voxels
PIXELS_AT_ONCE = 2**18  # their paths through every material take a few MB
DARKEST = 1e-30  # of the open beam: a scan holds no line integral above 80
VIEWS_PER_VOXEL = 1.5  # of the grid's side, in a full turn: about what micro-CT scanners advise
AIR_MARGIN = 1 / 16  # of the grid's side, on each side of it on the detector
SOURCE_DISTANCE = 4  # from the axis, in sides of the grid: a cone of 16 degrees

Frames = Iterator[tuple[slice, np.ndarray]]  # runs of views, and their I / I0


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
    flaws: Flaws | None = None,
) -> Simulation:
    """Scan "lung", "teeth", "broccoli" or a `Phantom`, with `photons` a pixel in air, or None for no noise.

    The defaults are the paper's ideal scanner, scaled to a grid of `size` voxels a side: a detector of twice as many
    pixels, 720 views at size 256, and 90 kV behind 0.5 mm of aluminium. With `flaws`, of which the scan tells nothing,
    the default geometry is a micro-CT scanner's: one pixel and 1.5 views a voxel.
    """
    if isinstance(phantom, str):
        if phantom not in PHANTOMS:
            raise InputError(f"there is no phantom {phantom!r}: choose from {', '.join(PHANTOMS)}")
        phantom = PHANTOMS[phantom]()
    if not isinstance(flaws, Flaws | None):
        raise InputError(f"flaws must be a Flaws, such as Flaws().scaled(0.5), or None; got {flaws!r}")
    photons = None if photons is None else within("photons", photons, 1, 1e15)
    side = positive("side_mm", phantom.side_mm)
    grid = grid or Grid((size,) * 3, side / positive("size", size))
    if geometry is None:
        geometry = micro_ct(size, side, views) if flaws else _papers_scanner(size, side, views)
    require_memory(
        4 * len(geometry) * np.prod(geometry.detector_shape, dtype=float) + 16 * np.prod(grid.shape, dtype=float),
        "this simulation",
    )
    spectrum = spectrum or Spectrum.tube(90, {"Al": 0.5})

    solids, rng = Solids(phantom), np.random.default_rng(seed)
    projections = np.empty((len(geometry), *geometry.detector_shape), np.float32)
    setting = solids, geometry, spectrum, photons, rng
    for run, light in _flawed_frames(*setting, flaws) if flaws else _ideal_frames(*setting):
        projections[run] = -np.log(np.maximum(light, DARKEST))
    truth, metal_fraction = solids.voxels(grid, spectrum.mean_kev)
    return Simulation(Scan(projections, geometry, spectrum, grid), truth, metal_fraction, spectrum.mean_kev)


def micro_ct(
    size: int, side_mm: float, views: int | None = None, arc_deg: float = 360.0, magnification: float = 3.0
) -> ConeBeam:
    """A scanner that magnifies a cube of `size` voxels a side onto one pixel a voxel."""
    pixels = size + 2 * int(np.ceil(AIR_MARGIN * size))
    angles = _angles(VIEWS_PER_VOXEL * size * arc_deg / 360 if views is None else views, arc_deg, pixels)
    source_mm, pixel_mm = SOURCE_DISTANCE * side_mm, magnification * side_mm / size
    return ConeBeam.circular(angles, source_mm, magnification * source_mm, (pixels, pixels), pixel_mm)


def _papers_scanner(size: int, side_mm: float, views: int | None) -> ConeBeam:
    angles = _angles(720 * size / 256 if views is None else views, 360, 2 * size)
    return ConeBeam.circular(angles, 4.02 * side_mm, 10.03 * side_mm, (2 * size, 2 * size), 1.455 * side_mm / size)


def _angles(views: float, arc_deg: float, pixels: int) -> np.ndarray:
    count = round(positive("views", views))
    require_memory(4 * count * pixels**2, "this simulation")
    return np.arange(count) * arc_deg / count


def _ideal_frames(
    solids: Solids, geometry: ConeBeam, spectrum: Spectrum, photons: float | None, rng: np.random.Generator
) -> Frames:
    beam, offsets = Beam(spectrum, solids.materials), _places(IDEAL_RAYS_PER_PIXEL) - 0.5
    for run in batches(geometry, PIXELS_AT_ONCE):
        shares = [beam.transmission(solids.paths(geometry[run], offset)) for offset in product(offsets, repeat=2)]
        light = np.mean(shares, axis=0, dtype=float)
        yield run, light if photons is None else np.maximum(rng.poisson(photons * light), LEAST_COUNT) / photons


def _flawed_frames(
    solids: Solids,
    geometry: ConeBeam,
    spectrum: Spectrum,
    photons: float | None,
    rng: np.random.Generator,
    flaws: Flaws,
) -> Frames:
    shape = tuple(RAYS_PER_PIXEL * length for length in geometry.detector_shape)
    fine = ConeBeam(geometry.vectors / np.repeat([1, RAYS_PER_PIXEL], 6), shape)
    down, across = map(_places, shape)
    detected = absorbed(spectrum, flaws.scintillator_mm)
    filters = filter_mm(flaws, down[:, None], across).astype(np.float32)[None, None]
    beam = Beam(detected, [*solids.materials, FILTER])
    panel = Panel(flaws, Beam(detected, [FILTER]).transmission(filters)[0], photons, rng)
    scatter = Scatter(solids, beam, geometry, flaws) if flaws.scatter and solids.materials else None
    step = max(PIXELS_AT_ONCE // filters.size, 1)
    for run in (slice(start, start + step) for start in range(0, len(geometry), step)):
        paths = solids.paths(fine[run])
        rays = beam.transmission(np.concatenate([paths, filters.repeat(len(paths), axis=0)], axis=1))
        yield run, panel.transmission(rays + scatter.at(run, down, across) if scatter else rays)


def _places(count: int) -> np.ndarray:
    """The middles of `count` equal parts of 0 to 1."""
    return (np.arange(count) + 0.5) / count
