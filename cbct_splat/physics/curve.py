"""The one-parameter family of materials that the Gaussians choose from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.physics.materials import Material, material
from cbct_splat.physics.spectrum import Spectrum

BEYOND = 0.3  # how far a line from water to bone or a metal goes on, in its own length, to reach any plastic


def relative_attenuation(basis: Sequence[Material], energy_kev: Any, reference_kev: float) -> np.ndarray:
    """Each material's attenuation at `energy_kev` over that at `reference_kev`, (material, ...)."""
    return np.array([each.per_mm(energy_kev) / each.per_mm(reference_kev) for each in basis])


@dataclass(frozen=True, eq=False)
class MaterialCurve:
    """A path through mixtures of the `basis` materials, tabulated and linear between its entries.

    `shares[k]` says how much of the attenuation at `energy_kev` each basis material gives at the parameter `u[k]`.
    So a change of material changes how the beam hardens and leaves the picture at `energy_kev` alone.
    """

    basis: tuple[Material, ...]
    energy_kev: float
    u: np.ndarray
    shares: np.ndarray

    def __post_init__(self) -> None:
        if self.shares.shape != (self.u.size, len(self.basis)):
            raise InputError(f"a curve of {len(self.basis)} materials cannot have shares of shape {self.shares.shape}")

    @classmethod
    def bezier(cls, energy_kev: float, extended: bool = False) -> MaterialCurve:
        """The quadratic Bezier curve on the mass attenuation of water (u = 0), aluminium and iron (u = 1).

        `extended` continues it in a straight line at both ends, for plastics and for metals past iron.
        """
        basis = tuple(material(name) for name in ("water", "Al", "Fe"))
        u = np.linspace(0, 1, 65)
        shares = np.stack([(1 - u) ** 2, 2 * (1 - u) * u, u**2], axis=1)
        shares *= [each.per_mm(energy_kev) / each.density_g_cm3 for each in basis]
        shares /= shares.sum(axis=1, keepdims=True)
        if extended:
            beyond = BEYOND * (shares[-1] - shares[0])
            u, shares = np.r_[-BEYOND, u, 1 + BEYOND], np.vstack([shares[0] - beyond, shares, shares[-1] + beyond])
        return cls(basis, energy_kev, u, shares)

    @classmethod
    def through(
        cls, materials: Sequence[Material], energy_kev: float, denser: Sequence[Material] = (), softer: bool = False
    ) -> MaterialCurve:
        """Straight lines from each of `materials` to the next, least attenuating first. u runs evenly from 0 to 1.

        It goes on in the same steps to any `denser` ones. `softer` continues the first line backwards, for plastics.
        """
        basis = tuple(sorted([*materials, *denser], key=lambda each: float(each.per_mm(energy_kev))))
        shares = np.eye(len(basis)) if len(basis) > 1 else np.ones((2, 1))
        u = np.arange(len(shares)) / max(len(materials) - 1, 1)
        if softer:
            u, shares = np.r_[-BEYOND * u[1], u], np.vstack([shares[0] - BEYOND * (shares[1] - shares[0]), shares])
        return cls(basis, energy_kev, u, shares)

    def shares_at(self, u: np.ndarray) -> np.ndarray:
        """(len(u), basis)."""
        return np.stack([np.interp(u, self.u, column) for column in self.shares.T], axis=1)

    def _nearby_kev(self) -> np.ndarray:
        return np.clip(self.energy_kev * np.geomspace(0.75, 1.6, 12), 1, 800)

    def hardness(self) -> np.ndarray:
        """The distance along the curve to each entry, in units of that from water to iron.

        Unlike u it mixes linearly: a blend of two neighbouring materials has their mean hardness.
        """
        energies = self._nearby_kev()
        shapes = self.shares @ relative_attenuation(self.basis, energies, self.energy_kev)
        water, iron = relative_attenuation([material("water"), material("Fe")], energies, self.energy_kev)
        steps = np.linalg.norm(np.diff(shapes, axis=0), axis=1) / np.linalg.norm(iron - water)
        distance = np.r_[0, np.cumsum(np.maximum(steps, 1e-5))]
        return distance - np.interp(0, self.u, distance)

    def nearest_u(self, target: Material) -> float:
        """The point of the curve whose dependence on energy is closest to that of `target`."""
        u = np.union1d(np.linspace(self.u[0], self.u[-1], 801), self.u)
        shapes = relative_attenuation([*self.basis, target], self._nearby_kev(), self.energy_kev)
        return float(u[np.argmin(((self.shares_at(u) @ shapes[:-1] - shapes[-1]) ** 2).sum(axis=1))])

    def lines(self, spectrum: Spectrum, count: int, uniform: bool = False) -> Spectrum:
        """About `count` lines that stand for `spectrum` in these materials. One line is the monochromatic model."""
        if uniform or count == 1:
            return spectrum.binned(count)
        return spectrum.quadrature(count, [edge for each in self.basis for edge in each.k_edges_kev()])

    def channels(self, lines: Spectrum, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """The fewest line integrals that describe any ray through these materials, for a beam of `lines`.

        Returns each entry's weight on each channel, (entry, channel), and the beam's table, (line, 1 + channel): the
        line's log weight, then each channel's attenuation there. Channel 0 has weight 1, so its line integral is that
        of the attenuation at `energy_kev`. The others are the principal ways in which the materials differ from the
        first, until what is left is under `tolerance` for each.
        """
        curves = relative_attenuation(self.basis, lines.energies_kev, self.energy_kev)
        differences = self.shares[:, 1:] @ (curves[1:] - curves[0])
        matters = lines.weights * np.exp(curves[0].min() - curves[0])  # soft lines are gone after a short path
        left, sizes, _ = np.linalg.svd(differences * np.sqrt(matters / matters.sum()), full_matrices=False)
        remainder = np.sqrt(np.cumsum(((left * sizes) ** 2)[:, ::-1], axis=1)[:, ::-1].max(axis=0))
        kept = left[:, remainder > max(tolerance, 1e-9)]
        scale = np.abs(kept).max(axis=0)
        weights = np.column_stack([np.ones(len(kept)), kept / scale * (np.abs(kept / scale) > 1e-9)])
        return weights, np.column_stack([np.log(lines.weights), curves[0], differences.T @ kept * scale])
