"""The X-ray spectrum as the detector records it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cbct_splat.arrays import finite_numbers
from cbct_splat.errors import InputError, positive, within
from cbct_splat.physics.materials import ENERGY_RANGE_KEV, checked_energies, material

MOST_LINES = 5  # a tube's spectrum is never given in so few bins


@dataclass(frozen=True, eq=False, init=False)
class Spectrum:
    """Each energy's share of the signal in air. The weights may have any scale.

    Unless `has_response`, calibration adds a scintillator's response where the scan's noise shows one.
    """

    energies_kev: np.ndarray
    weights: np.ndarray
    has_response: bool

    def __init__(self, energies_kev: Any, weights: Any, has_response: bool = False) -> None:
        object.__setattr__(self, "has_response", bool(has_response))
        energies = np.atleast_1d(finite_numbers("the spectrum's energies", energies_kev))
        shares = np.atleast_1d(finite_numbers("the spectrum's weights", weights))
        if energies.ndim != 1 or energies.shape != shares.shape:
            raise InputError(
                f"a spectrum needs one weight for each energy; got shapes {energies.shape} and {shares.shape}"
            )
        if (shares < 0).any() or not shares.any():
            raise InputError("the spectrum's weights must be zero or more, and not all zero")
        used = shares > 1e-12 * shares.max()
        distinct, place = np.unique(checked_energies(energies[used]), return_inverse=True)
        object.__setattr__(self, "energies_kev", distinct)
        object.__setattr__(self, "weights", np.bincount(place, shares[used]) / shares[used].sum())

    @classmethod
    def line(cls, energy_kev: float) -> Spectrum:
        """A monochromatic beam."""
        return cls([energy_kev], [1.0])

    @classmethod
    def tube(
        cls,
        kvp: float,
        filters_mm: Mapping[str, float] | None = None,
        *,
        anode: str = "W",
        anode_angle_deg: float = 12.0,
        detector: Literal["integrating", "counting"] = "integrating",
        scintillator_mm: Mapping[str, float] | None = None,
    ) -> Spectrum:
        """A tube's spectrum from SpekPy, behind its filters and half a metre of air.

        An integrating detector weights each photon by its energy. `scintillator_mm`, such as {"CsI": 0.6}, weights it
        by its chance of being stopped; without it every photon is.
        """
        import spekpy

        kvp, anode_angle_deg = positive("kvp", kvp), within("anode_angle_deg", anode_angle_deg, 1, 90)
        if detector not in ("integrating", "counting"):
            raise InputError(f"detector must be 'integrating' or 'counting', not {detector!r}")
        try:
            tube = spekpy.Spek(kvp=kvp, th=anode_angle_deg, targ=anode.capitalize(), dk=1.0 if kvp > 50 else 0.5)
        except Exception as error:  # SpekPy raises plain exceptions
            raise InputError(
                f"SpekPy has no spectrum for a {anode} anode at {kvp:g} kV, so give one in a file (--spectrum): {error}"
            ) from error
        energies, fluence = tube.get_spectrum()
        energies, fluence = energies[energies >= ENERGY_RANGE_KEV[0]], fluence[energies >= ENERGY_RANGE_KEV[0]]
        signal = fluence * _transmission({"air": 500.0}, energies) * _transmission(filters_mm or {}, energies)
        if scintillator_mm:
            signal *= 1 - _transmission(scintillator_mm, energies)
        if not signal.any():
            raise InputError(f"nothing of a {kvp:g} kV beam gets through {filters_mm}: are the thicknesses in mm?")
        counts = detector == "counting"
        return cls(energies, signal if counts else signal * energies, counts or bool(scintillator_mm))

    @property
    def is_continuous(self) -> bool:
        """Whether this is a tube's spectrum, and not a few lines, such as a synchrotron's harmonics."""
        return len(self.weights) > MOST_LINES

    @property
    def mean_kev(self) -> float:
        return float(self.energies_kev @ self.weights)

    @property
    def filtration_mm(self) -> float:
        """About how much aluminium could be taken out of this beam before its soft end would outweigh the rest."""
        return float((np.log(2 * self.weights.max() / self.weights) / material("Al").per_mm(self.energies_kev)).min())

    def adjusted(self, filter_mm: float = 0.0, tilt: float = 0.0, stretch: float = 1.0) -> Spectrum:
        """This beam behind more or less aluminium, weighted by energy^`tilt`, at `stretch` times the voltage."""
        energies = np.clip(self.energies_kev * stretch, *ENERGY_RANGE_KEV)
        logs = np.log(self.weights) + tilt * np.log(energies) - filter_mm * material("Al").per_mm(self.energies_kev)
        return Spectrum(energies, np.exp(logs - logs.max()))

    def binned(self, count: int, edges_kev: Iterable[float] = ()) -> Spectrum:
        """`count` equally wide bins, split at the absorption edges, as a line at the mean energy of each."""
        edges = np.union1d(np.histogram_bin_edges(self.energies_kev, count), list(edges_kev))
        weights, _ = np.histogram(self.energies_kev, edges, weights=self.weights)
        moments, _ = np.histogram(self.energies_kev, edges, weights=self.weights * self.energies_kev)
        return Spectrum(moments[weights > 0] / weights[weights > 0], weights[weights > 0])

    def quadrature(self, count: int, edges_kev: Iterable[float] = ()) -> Spectrum:
        """The Gauss rule of `count` lines for this spectrum, on each side of every absorption edge that matters.

        Transmission is close to a polynomial in sqrt(E), so a handful of such lines do the work of dozens of bins.
        """
        cuts = sorted(edge for edge in set(edges_kev) if 1e-3 < self.weights[self.energies_kev < edge].sum() < 1 - 1e-3)
        bounds = np.searchsorted(self.energies_kev, cuts)
        pieces = zip(np.split(self.energies_kev, bounds), np.split(self.weights, bounds), strict=True)
        each = max(count // (len(cuts) + 1) + bool(cuts), min(count, 3))
        rules = [_gauss_rule(energies**0.5, weights, each) for energies, weights in pieces if len(energies)]
        roots, weights = np.concatenate(rules, axis=1)
        return Spectrum(np.clip(roots**2, self.energies_kev[0], self.energies_kev[-1]), weights)


def _transmission(layers_mm: Mapping[str, float], energies_kev: np.ndarray) -> np.ndarray:
    depth = np.zeros_like(energies_kev)
    for name, thickness in layers_mm.items():
        if thickness != 0:
            depth += material(name).per_mm(energies_kev) * positive(f"the thickness of {name}", thickness)
    return np.exp(-depth)


def _gauss_rule(x: np.ndarray, weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Golub and Welsch's nodes and weights for a discrete measure, by the Lanczos process."""
    if len(x) <= count:
        return x, weights
    vectors = [np.sqrt(weights / weights.sum())]
    for _ in range(count - 1):
        vector = x * vectors[-1]
        for previous in vectors * 2:  # twice is enough to stay orthogonal
            vector = vector - (vector @ previous) * previous
        vectors.append(vector / np.linalg.norm(vector))
    basis = np.array(vectors)
    nodes, rotation = np.linalg.eigh((basis * x) @ basis.T)
    return nodes, rotation[0] ** 2 * weights.sum()
