"""The classic corrections, which find the metal and paint over its trace: LI (Kalender 1987) and NMAR (Meyer 2010)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cbct_splat.arrays import Array, bounding_box, namespace
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.grid import Grid
from cbct_splat.operators.filtered import FilteredBackprojector, Window
from cbct_splat.operators.voxels import VoxelProjector
from cbct_splat.physics.levels import typical_attenuation
from cbct_splat.physics.materials import material
from cbct_splat.recon.analytic.fdk import linearisation
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scan import Scan

METAL = 6.0  # times the bulk's attenuation, or as much as titanium's if that is less
AIR, BONE = 0.5, 1.5  # times the bulk's: NMAR's prior is flat between them


def bridged(images: Array, trace: Array) -> Array:
    """`images` with each row interpolated linearly across `trace`. A row's two ends are always believed."""
    xp, trace = namespace(images), trace.copy()
    trace[..., 0] = trace[..., -1] = False
    holes, known, out = xp.flatnonzero(trace), xp.flatnonzero(~trace), images.ravel().copy()
    if len(holes):
        out[holes] = xp.interp(holes, known, out[known])
    return out.reshape(images.shape)


def inpainted_volume(
    scan: Scan, grid: Grid, calibration: Calibration, backend: Backend, window: Window, normalise: bool
) -> Array:
    """LI, or with `normalise` NMAR, whose prior comes from the LI volume. The metal is put back from FDK.

    Only the detector's rows that see metal change, and only the slices that those rows see.
    """
    xp, linearise, energy_kev = backend.xp, linearisation(calibration, backend), calibration.energy_kev
    backproject = FilteredBackprojector(scan.geometry, grid, backend, window)
    first = backproject(lambda views: linearise(backend.asarray(scan.projections[views])))
    bulk = typical_attenuation(backend.ndimage.uniform_filter(first, 3), energy_kev)
    metal = first > min(METAL * bulk, float(material("Ti").per_mm(energy_kev)))
    if not (box := bounding_box(metal)):
        return first

    upright, images = (
        backproject.upright,
        scan.projections.transpose(0, 2, 1) if backproject.sideways else scan.projections,
    )
    rows = backproject.rows_of(grid.block(np.array([run.start - 1 for run in box]), np.array(metal[box].shape) + 2))
    band = upright.window((rows.start, 0), (rows.stop - rows.start, upright.detector_shape[1]))
    shadow = VoxelProjector(band, grid.part(*box), backend).of(backend.asarray(metal[box]))
    seen = [backproject.rows_of(grid.part(slice(z, z + 1))) for z in range(len(first))]
    reached = [z for z, own in enumerate(seen) if own.start < rows.stop and rows.start < own.stop]
    slices = slice(reached[0], reached[-1] + 1)

    def corrected(expected: Callable[[slice], Array]) -> Array:
        def change(views: slice, wanted: slice) -> Array:
            measured, scale = linearise(backend.asarray(images[views, rows])), expected(views)
            trace = backend.ndimage.maximum_filter(shadow(views), (1, 3, 3)) > 0
            out = xp.zeros((len(measured), *upright.detector_shape), backend.dtype)
            out[:, rows] = (bridged(measured / scale, trace) * scale - measured) * trace
            return out[:, wanted]

        volume = first.copy()
        volume[slices] += backproject.block(grid.part(slices), change, backend.batch_pixels)
        return volume

    volume = corrected(lambda views: 1.0)
    if normalise and bulk:
        smooth = backend.ndimage.uniform_filter(volume, 3)
        flat = backend.asarray(xp.where(smooth < BONE * bulk, bulk * (smooth > AIR * bulk), smooth))
        prior = VoxelProjector(band, grid, backend).of(flat)
        volume = corrected(lambda views: prior(views) + 0.02 * bulk * float(grid.size_mm.max()))
    return xp.where(metal, first, volume)
