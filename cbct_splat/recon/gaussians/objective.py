"""What the Gaussians are fitted to: the loss on a few views, and its gradient."""

from __future__ import annotations

import math

import numpy as np

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend, LossRule
from cbct_splat.geometry.grid import Grid
from cbct_splat.operators.forward import ForwardModel
from cbct_splat.operators.gaussians import SAMPLE_BLUR
from cbct_splat.operators.subrays import Splatter
from cbct_splat.recon.gaussians.opaque import OpaqueParts
from cbct_splat.recon.gaussians.rays import Rays
from cbct_splat.settings import Settings

KNEE = 3.0  # expected errors: beyond this the loss grows like L1
L1_KNEE = 1e-5  # of -log T, for rays without weights: L1 in all but name
TV_BLOCK = 32  # voxels a side
TV_SIDE_MM = 50.0  # the weight of TV is for 1/mm in a volume of this size, and is scaled to others


class Objective:
    """misfit + ssim_weight (1 - SSIM), summed over the pixels, + as many times tv_weight x the mean TV of a block.

    The prior on `opaque` parts adds to the gradient alone.
    """

    def __init__(
        self,
        rays: Rays,
        model: ForwardModel,
        grid: Grid,
        settings: Settings,
        backend: Backend,
        opaque: OpaqueParts | None = None,
    ) -> None:
        self.splatter = Splatter(model)
        self.rays, self.model, self.grid, self.settings, self.backend = rays, model, grid, settings, backend
        self.rule = LossRule(KNEE if settings.ray_weights else L1_KNEE, settings.sharpness, rays.ceiling)
        self.peak, self.opaque = float(rays.measured.max()), opaque

    def __call__(self, table: Array, dense: Array, views: slice, step: int) -> tuple[Array, Array]:
        """The loss of each view, and the gradient of their sum."""
        backend, rays, settings = self.backend, self.rays, self.settings
        predicted, adjoint, _ = self.model(self.splatter(table, dense, views))
        loss, cotangent = backend.misfit(predicted, rays.measured[views], rays.weights[views], self.rule)
        if settings.ssim_weight:
            value, by_pixel = backend.dissimilarity(predicted, rays.measured[views], self.peak)
            loss += settings.ssim_weight * value
            cotangent += settings.ssim_weight * by_pixel
        gradient = self.splatter.adjoint(table, dense, views, adjoint(cotangent))
        if settings.tv_weight:
            value, by_table = self._variation(table, np.random.default_rng([settings.seed, step]))
            weight = settings.tv_weight * predicted[0].size
            loss += weight * value
            gradient[:10] += weight * len(loss) * by_table
        if self.opaque:
            gradient[:10] += len(loss) * self.opaque.gradient(table[:10])
        return loss, gradient

    def _variation(self, table: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        shape = np.minimum(self.grid.shape, TV_BLOCK)
        block = self.grid.block(rng.integers(np.zeros(3, int), np.array(self.grid.shape) - shape + 1), shape)
        value, by_voxel = self.backend.variation(self.backend.voxelise(table[:10], block, SAMPLE_BLUR)[0])
        scale = float(self.grid.size_mm.max()) / TV_SIDE_MM / (3 * math.prod(block.shape))
        return scale * value, scale * self.backend.voxelise_adjoint(table[:10], block, by_voxel[None], SAMPLE_BLUR)
