"""A first look at a scan, which sets every scale of the fit: its noise, its extent, and how dense the object is."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend
from cbct_splat.errors import InputError
from cbct_splat.geometry.grid import Grid
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.physics.levels import typical_attenuation
from cbct_splat.physics.materials import material
from cbct_splat.recon.analytic.fdk import Filtering, fdk_volume
from cbct_splat.recon.domain import working_grid
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.noise import Noise, estimate_ceiling
from cbct_splat.scanner.scan import Scan

BLUR_VOXELS = 0.7  # of the first FDK, which takes the worst of its streaks and noise away
DENSE = 4.0  # times the bulk's attenuation: from about here a part's edges streak on a grid


@dataclass(frozen=True)
class ScanStatistics:
    scan: Scan
    grid: Grid  # the user's, grown to hold the whole object
    noise: Noise
    ceiling: float
    bulk_per_mm: float
    dense_per_mm: float
    peak_per_mm: float
    occupied_voxels: int
    width_voxels: int  # the grid's longest side across the axis of rotation

    @property
    def pixel_voxels(self) -> float:
        """A pixel's width at the object."""
        return float(self.scan.geometry.pixel_at(self.grid.centre_mm).mean()) / self.grid.voxel_mm

    @property
    def dimensions(self) -> int:
        return max(sum(length > 1 for length in self.grid.shape), 1)


def scan_statistics(
    scan: Scan, grid: Grid, noise: Noise, calibration: Calibration, backend: Backend
) -> tuple[ScanStatistics, Array]:
    """The statistics, and a smooth FDK on their grid.

    For a blind or monochromatic beam, nothing depends on the unit of length.
    """
    primary, axis = calibration.applied_to(scan), np.abs(Orbit.of(scan.geometry).axis[::-1])
    energy_kev = None if calibration.blind or len(calibration.stated.weights) == 1 else calibration.energy_kev
    grid = working_grid(primary, grid, noise.broad, backend)
    width = BLUR_VOXELS * grid.voxel_mm / float(scan.geometry.pixel_at(grid.centre_mm).min())
    volume = fdk_volume(
        primary, grid, backend, Filtering(calibration, backend, lambda f: np.exp(-2 * (np.pi * width * f) ** 2))
    )
    volume = backend.ndimage.uniform_filter1d(volume, 3, axis=int(axis.argmax()), mode="nearest") * 0.55 + volume * 0.45
    bulk = typical_attenuation(volume, energy_kev)
    if not bulk * float(grid.size_mm.max()) > 1e-6:
        raise InputError("the scan shows no object: the projections must be -log(I / I0), above zero behind the sample")
    dense = min(DENSE * bulk, float(material("Ti").per_mm(energy_kev)) if energy_kev else np.inf)
    occupied = int((volume > 0.1 * (dense / DENSE)).sum())
    across = int(np.delete(grid.shape, axis.argmax()).max())
    return ScanStatistics(
        scan, grid, noise, estimate_ceiling(scan, noise), bulk, dense, float(volume.max()), occupied, across
    ), volume
