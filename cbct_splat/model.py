"""What a fit has learnt beyond the volume: which material is where, and what is finer than a voxel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.operators.forward import Beam, ForwardModel, subrays_for
from cbct_splat.operators.gaussians import Gaussians, portion, voxel_means
from cbct_splat.operators.voxels import VoxelProjector
from cbct_splat.physics.curve import MaterialCurve
from cbct_splat.physics.material_prior import MaterialPrior
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scan import batches

LINES = 12  # of the spectrum: enough for any beam, not only the one that was fitted


class ModelRays(NamedTuple):
    paths: Callable[[slice], tuple[Array, Array]]  # of some views: for `forward`, and a pixel's through the Gaussians
    forward: ForwardModel
    table: Array  # the Gaussians' share
    rest: Array  # the voxels' share


@dataclass(frozen=True, eq=False)
class Model:
    """A volume is the `kept` share of each Gaussian, plus voxels whose material `tie` gives.

    If the Gaussians were `tied` too, the tie is the sharper account of their material as well.
    """

    gaussians: Gaussians
    curve: MaterialCurve
    tie: MaterialPrior
    kept: np.ndarray
    tied: bool

    def _parts(
        self, volume: Array, grid: Grid, kept: np.ndarray, values: np.ndarray, backend: Backend
    ) -> tuple[Array, list[Array]]:
        """The Gaussians' table and the voxels' volumes, each weighted by every column of `values`, (entry, column)."""
        weights = (np.interp(self.gaussians.u, self.curve.u, column) for column in values.T)
        table = backend.asarray(portion(self.gaussians.table(1.0, *weights), kept))
        rest = volume - voxel_means(table[:10], grid, backend)[0]
        weighted = backend.xp.concatenate([table[:9], table[10:]])
        return weighted, [rest * self.tie.look_up(volume, self.curve, column) for column in values.T]

    def weighted(self, volume: np.ndarray, grid: Grid, values: np.ndarray, backend: Backend) -> np.ndarray:
        """The volume with each material's part of it times that material's value: one for each entry of the curve."""
        if self.tied:
            return volume * self.tie.look_up(volume, self.curve, values)
        table, (rest,) = self._parts(backend.asarray(volume), grid, self.kept, values[:, None], backend)
        return to_host(rest + voxel_means(table, grid, backend)[0]).astype(np.float32)

    def rays(
        self,
        volume: np.ndarray,
        grid: Grid,
        geometry: ConeBeam,
        calibration: Calibration,
        backend: Backend,
        tolerance: float,
    ) -> ModelRays:
        """The rays through the volume, which is at the fit's energy, and through the Gaussians beyond its grid."""
        lines = self.curve.lines(calibration.spectrum, LINES)
        channels, beam = self.curve.channels(lines, tolerance)
        forward = ForwardModel(
            geometry, calibration, Beam(lines.energies_kev, beam), backend, subrays_for(geometry, grid)
        )
        beyond = (np.abs(self.gaussians.centres_mm - grid.centre_mm) > grid.size_mm / 2).any(axis=1)
        table, volumes = self._parts(backend.asarray(volume), grid, np.maximum(self.kept, beyond), channels, backend)
        projections = list(map(VoxelProjector(geometry, grid, backend).of, volumes))
        cameras = backend.asarray(forward.rays.cameras())

        def paths(views: slice) -> tuple[Array, Array]:
            out = backend.project(table, cameras[views], forward.rays.detector_shape)
            subrays = forward.subrays(out)
            own = sum(each[:, 0] for each in subrays) / len(subrays)
            for channel, project in enumerate(projections):
                images = project(views)
                for subray in subrays:
                    subray[:, channel] += images
            return out, own

        return ModelRays(paths, forward, table, volumes[0])

    def project(
        self, volume: np.ndarray, grid: Grid, geometry: ConeBeam, calibration: Calibration, backend: Backend
    ) -> np.ndarray:
        """-log(I / I0), as the scanner would record those rays."""
        rays = self.rays(volume, grid, geometry, calibration, backend, 0.005)
        out = np.empty((len(geometry), *geometry.detector_shape), np.float32)
        for views in batches(geometry, backend.batch_pixels):
            out[views] = to_host(rays.forward(rays.paths(views)[0]).pixels)
        return out
