"""Gaussians onto a forward model's rays, of which only the dense ones need more than one a pixel."""

from __future__ import annotations

from cbct_splat.arrays import Array
from cbct_splat.operators.forward import ForwardModel


class Splatter:
    """Where a pixel has several rays, the Gaussians that are `dense` are drawn on each, and the others once for all."""

    def __init__(self, model: ForwardModel) -> None:
        self.model, self.backend = model, model.backend
        self.cameras, self.fine_cameras = (
            self.backend.asarray(each.cameras()) for each in (model.geometry, model.rays)
        )

    def __call__(self, table: Array, dense: Array, views: slice) -> Array:
        """The line integrals, (view, channel, row, column)."""
        model, backend = self.model, self.backend
        if model.factors == (1, 1):
            return backend.project(table, self.cameras[views], model.geometry.detector_shape)
        paths = backend.project(table[:, dense], self.fine_cameras[views], model.rays.detector_shape)
        light = backend.project(table[:, ~dense], self.cameras[views], model.geometry.detector_shape)
        for subray in model.subrays(paths):
            subray += light
        return paths

    def adjoint(self, table: Array, dense: Array, views: slice, cotangent: Array) -> Array:
        """The gradient of sum(cotangent * self(table))."""
        model, backend = self.model, self.backend
        if model.factors == (1, 1):
            return backend.project_adjoint(table, self.cameras[views], cotangent)
        gradient, summed = backend.xp.empty_like(table), sum(model.subrays(cotangent))
        gradient[:, dense] = backend.project_adjoint(table[:, dense], self.fine_cameras[views], cotangent)
        gradient[:, ~dense] = backend.project_adjoint(table[:, ~dense], self.cameras[views], summed)
        return gradient
