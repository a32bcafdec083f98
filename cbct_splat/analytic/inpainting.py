"""The classic corrections, which find the metal and paint over its trace: LI (Kalender 1987) and NMAR (Meyer 2010)."""

from __future__ import annotations

from cbct_splat.analytic.fdk import linearisation
from cbct_splat.arrays import Array, namespace
from cbct_splat.backends.protocol import Backend
from cbct_splat.calibration import Calibration
from cbct_splat.estimates import typical_attenuation
from cbct_splat.grid import Grid
from cbct_splat.physics.materials import material
from cbct_splat.projectors import FilteredBackprojector, VoxelProjector, Window
from cbct_splat.scan import Scan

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
    """LI, or with `normalise` NMAR, whose prior comes from the LI volume. The metal is put back from FDK."""
    xp, linearise, energy_kev = backend.xp, linearisation(calibration, backend), calibration.energy_kev
    backproject, projector = (
        FilteredBackprojector(scan.geometry, grid, backend, window),
        VoxelProjector(scan.geometry, grid, backend),
    )

    def measured(views: slice) -> Array:
        return linearise(backend.asarray(scan.projections[views]))

    first = backproject(measured)
    bulk = typical_attenuation(backend.ndimage.uniform_filter(first, 3), energy_kev)
    metal = first > min(METAL * bulk, float(material("Ti").per_mm(energy_kev)))
    shadow = projector.of(backend.asarray(metal))

    def fill(images: Array, views: slice) -> Array:
        trace = backend.ndimage.maximum_filter(shadow(views), (1, 3, 3)) > 0
        if backproject.sideways:
            return bridged(images.transpose(0, 2, 1), trace.transpose(0, 2, 1)).transpose(0, 2, 1)
        return bridged(images, trace)

    volume = backproject(lambda views: fill(measured(views), views))
    if normalise and bulk:
        smooth = backend.ndimage.uniform_filter(volume, 3)
        prior = projector.of(backend.asarray(xp.where(smooth < BONE * bulk, bulk * (smooth > AIR * bulk), smooth)))

        def normalised(views: slice) -> Array:
            expected = prior(views) + 0.02 * bulk * float(grid.size_mm.max())
            return fill(measured(views) / expected, views) * expected

        volume = backproject(normalised)
    return xp.where(metal, first, volume)
