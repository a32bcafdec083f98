"""The weight of each ray once it is monochromatic, and the noise that it leaves in the volume."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cbct_splat.arrays import Array, namespace, to_host
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.recon.gaussians.rays import squared_steps
from cbct_splat.scanner.noise import Noise

EDGE_ERROR, PATH_ERROR = 0.06, 0.015  # of a ray's model, for each unit of step and of path through dense Gaussians
BEYOND_SPREAD = 1.6  # times the variance of the light's spread. Undoing more would raise the noise above a pixel's
CUTOFF = 0.18  # cycles a voxel at a signal-to-noise ratio of 1. It grows as its cube root, as FDK's noise does
FULL_WEIGHT = 4.0  # up to this multiple of the typical variance


def ray_variances(
    measured: Array, slope: Array, metal: Array, noise: Noise, ceiling: float, edges: float = 1.0
) -> tuple[Array, Array]:
    """The variance of the line integrals from photons and in all. `metal` is their part through dense Gaussians."""
    xp = namespace(measured)
    photons = noise.broad**2 * xp.exp(xp.clip(measured, -1, 40)) / slope**2
    variance = photons + (edges * EDGE_ERROR) ** 2 * squared_steps(metal) + (PATH_ERROR * metal) ** 2
    return photons, xp.where(measured < ceiling, variance, np.inf)


def undone_at_once(blur: float, noise: Noise) -> float:
    """How much of a blur, in pixels squared, one step may undo: about as much as has smoothed the noise too."""
    return min(blur, BEYOND_SPREAD * noise.spread_px**2)


def sharpened(images: Array, variance: float) -> Array:
    """Undoes a blur of this variance, in pixels squared, to second order and in place."""
    for turned in (images, images.transpose(0, 2, 1)) if variance else ():
        steps = turned[:, 1:] - turned[:, :-1]
        steps *= variance / 2
        turned[:, 1:] += steps
        turned[:, :-1] -= steps
    return images


@dataclass(frozen=True)
class VolumeNoise:
    """`full_weight` is the variance up to which a ray counts fully, and `pitch` a pixel's width in voxels."""

    shadow_from: float
    full_weight: float
    of_fdk: float
    pitch: float
    cutoff: float  # in cycles a voxel

    @classmethod
    def of(
        cls,
        rays: Iterable[Sequence[Array]],
        bulk_per_mm: float,
        noise: Noise,
        across_mm: float,
        geometry: ConeBeam,
        grid: Grid,
    ) -> VolumeNoise:
        """From samples of the rays, each the model's -log T and the two `ray_variances`."""
        thinned = [[to_host(each.ravel()[:: each.size // 50_000 | 1]) for each in sample] for sample in rays]
        sampled = np.hstack(thinned)
        lit = np.isfinite(sampled[2])  # starved rays may be most of the shadow, and must not set its level
        predicted, photons, variance = sampled[:, lit] if lit.any() else sampled[[0, 1, 1]]
        shadow_from = min(0.1 * bulk_per_mm * across_mm, 0.1, 0.5 * (top := float(predicted.max())), top)
        typical = float(np.median(photons[predicted >= shadow_from]))
        full_weight = FULL_WEIGHT * max(typical, float(np.quantile(variance[predicted >= shadow_from], 0.25)))
        pitch = float(geometry.pixel_at(grid.centre_mm).mean()) / grid.voxel_mm
        of_fdk = math.pi * math.sqrt(typical * min(pitch, pitch**-2) / (12 * len(geometry))) / grid.voxel_mm
        of_fdk *= noise.pixel / noise.broad  # FDK's noise is fine-grained, and the scintillator has smoothed that
        cutoff = float(np.clip(CUTOFF * (bulk_per_mm / of_fdk) ** (1 / 3), 0.1, 0.55))
        return cls(shadow_from, full_weight, of_fdk, pitch, cutoff)

    def weights(self, variance: Array) -> Array:
        return namespace(variance).minimum(self.full_weight / variance, 1)

    def window(self, per_pixel: np.ndarray) -> np.ndarray:
        """Pass what the grid can hold and the noise allows."""
        return 1 / (1 + (per_pixel / self.pitch / self.cutoff) ** 8)
