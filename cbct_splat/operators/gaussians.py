"""Gaussians as users see them, and what is done with the kernels' tables of them."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import numpy as np

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend
from cbct_splat.errors import InputError
from cbct_splat.geometry.grid import Grid

_LOWER = np.tril_indices(3)
SAMPLE_BLUR = 0.1  # voxels squared: enough for one sample a voxel to catch most of a narrow Gaussian


@dataclass(frozen=True, eq=False)
class Gaussians:
    """One row a Gaussian. Its covariance is factor @ factor.T, with a lower-triangular factor.

    `masses_mm2` is its attenuation at the fit's energy, integrated over space, and `u` its place on the material curve.
    """

    centres_mm: np.ndarray
    factors_mm: np.ndarray
    masses_mm2: np.ndarray
    u: np.ndarray

    def __post_init__(self) -> None:
        count = len(self.masses_mm2)
        shapes = tuple(np.shape(part) for part in (self.centres_mm, self.factors_mm, self.masses_mm2, self.u))
        if shapes != ((count, 3), (count, 3, 3), (count,), (count,)):
            raise InputError(f"Gaussians need the shapes (n, 3), (n, 3, 3), (n,) and (n,), not {shapes}")

    def __len__(self) -> int:
        return len(self.masses_mm2)

    @classmethod
    def from_table(cls, table: np.ndarray, u: np.ndarray) -> Gaussians:
        factors = np.zeros((table.shape[1], 3, 3), table.dtype)
        factors[:, _LOWER[0], _LOWER[1]] = table[3:9].T
        return cls(table[:3].T.copy(), factors, table[9].copy(), u)

    def table(self, *weights: np.ndarray | float) -> np.ndarray:
        """The kernels' table, with a channel of each of `weights` times the mass."""
        channels = [self.masses_mm2 * weight for weight in weights]
        return np.vstack([self.centres_mm.T, self.factors_mm[:, _LOWER[0], _LOWER[1]].T, *channels])

    @property
    def covariances_mm2(self) -> np.ndarray:
        return self.factors_mm @ self.factors_mm.transpose(0, 2, 1)

    @property
    def densities_per_mm(self) -> np.ndarray:
        """The attenuation that each adds at its own centre."""
        return self.masses_mm2 / ((2 * np.pi) ** 1.5 * np.einsum("gii->gi", self.factors_mm).prod(axis=1))


def portion(table: Array, share: Array) -> Array:
    """The table of that share of each Gaussian."""
    part = table[:, share > 0]
    part[9:] *= share[share > 0]
    return part


def voxel_means(table: Array, grid: Grid, backend: Backend) -> Array:
    """Each channel averaged over each voxel, from eight samples, so that thin walls and wires come out whole."""
    shifts = product((-grid.voxel_mm / 4, grid.voxel_mm / 4), repeat=3)
    grids = (Grid(grid.shape, grid.voxel_mm, tuple(np.add(grid.centre_mm, shift))) for shift in shifts)
    return sum(backend.voxelise(table, shifted, SAMPLE_BLUR / 4) for shifted in grids) / 8


def values_under(table: Array, volume: Array, grid: Grid, backend: Backend) -> Array:
    """The volume at six points of each Gaussian, 1.2 widths out along its own axes, (6, Gaussian)."""
    xp = backend.xp
    a, b, c, d, e, f = table[3:9]
    zero = xp.zeros_like(a)
    axes = 1.2 * xp.stack([xp.stack([a, zero, zero]), xp.stack([b, c, zero]), xp.stack([d, e, f])])
    points = (table[:3] - backend.asarray(grid.origin_mm[:, None]))[:, None] + xp.concatenate([axes, -axes], axis=1)
    indices = xp.ascontiguousarray(points[::-1]) / grid.voxel_mm
    return backend.ndimage.map_coordinates(volume, indices, order=1, mode="nearest")
