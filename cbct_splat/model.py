"""What a fit has learnt beyond the volume: which material is where, and what finer than a voxel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cbct_splat.arrays import to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.gaussians import SAMPLE_BLUR, Gaussians, voxel_means
from cbct_splat.geometry import ConeBeam
from cbct_splat.grid import Grid
from cbct_splat.physics.curve import MaterialCurve, relative_attenuation
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.projectors import VoxelProjector
from cbct_splat.scan import batches


@dataclass(frozen=True, eq=False)
class Model:
    """`kept` is the share of each Gaussian that is in the volume as it stands. The detail pass refined the rest."""

    gaussians: Gaussians
    curve: MaterialCurve
    kept: np.ndarray

    def local_mean(self, values: np.ndarray, default: float, grid: Grid, backend: Backend) -> np.ndarray:
        """At each voxel, the mean of the Gaussians' `values` by attenuation, and `default` where there are none."""
        both = self.gaussians.table(1.0, values - default)
        kept, rest = (backend.asarray(np.vstack([both[:9], both[9:] * share])[:, share > 0]) for share in (self.kept, 1 - self.kept))
        mass, excess = voxel_means(kept, grid, backend) + backend.voxelise(rest, grid, SAMPLE_BLUR)
        return to_host(default + excess / (mass + 1e-6 * float(mass.mean()) + 1e-30)).astype(np.float32)

    def energy_ratio(self, energy_kev: float, grid: Grid, backend: Backend) -> np.ndarray:
        """Each voxel's attenuation at `energy_kev` over that at the fit's energy."""
        ratios = relative_attenuation(self.curve.basis, energy_kev, self.curve.energy_kev)
        return self.local_mean(self.curve.shares_at(self.gaussians.u) @ ratios, float(ratios[0]), grid, backend)

    def project(self, volume: np.ndarray, grid: Grid, geometry: ConeBeam, spectrum: Spectrum, backend: Backend) -> np.ndarray:
        """-log T through `volume`, which is at the fit's energy, and through the Gaussians that lie beyond its grid."""
        channels, beam = self.curve.channels(self.curve.lines(spectrum, 12), 0.002)
        beyond = (np.abs(self.gaussians.centres_mm - grid.centre_mm) > grid.size_mm / 2).any(axis=1)
        weights = (np.interp(self.gaussians.u, self.curve.u, column) for column in channels.T[1:])
        table = backend.asarray(self.gaussians.table(np.maximum(self.kept, beyond), *weights))
        rest = backend.asarray(volume) - voxel_means(table[:10, table[9] > 0], grid, backend)[0]
        projector, cameras = VoxelProjector(geometry, grid, backend), backend.asarray(geometry.cameras())
        out = np.empty((len(geometry), *geometry.detector_shape), np.float32)
        for views in batches(geometry, backend.batch_pixels):
            paths = backend.project(table, cameras[views], geometry.detector_shape)
            paths[:, 0] += projector(rest, views)
            out[views] = to_host(backend.attenuate(paths, backend.asarray(beam))[0])
        return out
