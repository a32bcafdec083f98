"""The differentiable projector by itself, for other models and optimisers."""

from __future__ import annotations

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.backends import get_backend
from cbct_splat.backends.protocol import Backend
from cbct_splat.errors import InputError
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.memory import require_memory
from cbct_splat.operators.gaussians import Gaussians
from cbct_splat.physics.curve import MaterialCurve, relative_attenuation
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.scanner.scan import batches

LINES = 12


class Projector:
    """Projects Gaussians, and gives the gradient of any loss on those projections.

    Without a spectrum the images are line integrals, and u is ignored. With one they are -log(I / I0), for masses at
    its mean energy and u on the Bezier curve from water (0) to iron (1).
    """

    def __init__(self, geometry: ConeBeam, spectrum: Spectrum | None = None, backend: str | Backend = "auto") -> None:
        self.geometry, self.backend, spectrum = geometry, get_backend(backend), spectrum or Spectrum.line(60)
        require_memory(8 * len(geometry) * np.prod(geometry.detector_shape, dtype=float), "projecting into these views")
        self.curve = MaterialCurve.bezier(spectrum.mean_kev, extended=True)
        lines = self.curve.lines(spectrum, LINES)
        curves = relative_attenuation(self.curve.basis, lines.energies_kev, spectrum.mean_kev)
        self.beam = self.backend.asarray(np.column_stack([np.log(lines.weights), curves.T]))
        self.cameras = self.backend.asarray(geometry.cameras())

    def _table(self, gaussians: Gaussians) -> Array:
        table = gaussians.table(*self.curve.shares_at(gaussians.u).T)
        if not np.isfinite(table).all() or (table[[3, 5, 8]] <= 0).any() or np.triu(gaussians.factors_mm, 1).any():
            raise InputError("Gaussians must be finite, and their factors lower-triangular with a positive diagonal")
        return self.backend.asarray(table)

    def _attenuated(self, table: Array, views: slice) -> tuple[Array, Array]:
        return self.backend.attenuate(
            self.backend.project(table, self.cameras[views], self.geometry.detector_shape), self.beam
        )

    def project(self, gaussians: Gaussians) -> np.ndarray:
        """(view, row, column)."""
        table = self._table(gaussians)
        return np.concatenate([to_host(self._attenuated(table, views)[0]) for views in batches(self.geometry)])

    def gradient(self, gaussians: Gaussians, by_pixel: Array) -> Gaussians:
        """A loss's gradient for each field of `gaussians`, given its gradient `by_pixel` of their projections."""
        backend, table, wanted = (
            self.backend,
            self._table(gaussians),
            (len(self.geometry), *self.geometry.detector_shape),
        )
        if by_pixel.shape != wanted:
            raise InputError(f"by_pixel must have the shape of the projections, {wanted}, not {by_pixel.shape}")
        total = np.zeros(table.shape)
        for views in batches(self.geometry):
            cotangent = self._attenuated(table, views)[1] * backend.asarray(by_pixel[views])[:, None]
            total += to_host(backend.project_adjoint(table, self.cameras[views], cotangent))
        curve, u = self.curve, gaussians.u
        slopes = (np.diff(curve.shares, axis=0) / np.diff(curve.u)[:, None])[np.searchsorted(curve.u[1:-1], u)]
        by_u = gaussians.masses_mm2 * (slopes.T * total[9:]).sum(axis=0) * (u >= curve.u[0]) * (u <= curve.u[-1])
        return Gaussians.from_table(np.vstack([total[:9], (curve.shares_at(u).T * total[9:]).sum(axis=0)]), by_u)
