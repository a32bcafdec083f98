"""Materials and their X-ray attenuation, from xraylib's NIST tables."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from cbct_splat.errors import InputError, within
from cbct_splat.physics.formulas import alloy_by_weight, check_is_formula, element_symbol, is_compound, mass_fractions
from cbct_splat.physics.material_names import NAMES, Composition

ENERGY_RANGE_KEV = (1.0, 800.0)  # what xraylib tabulates
SOFTEST = "C2H4:0.94"  # no solid hardens the beam less than polyethylene
LONGEST_NAME = 500  # characters


@dataclass(frozen=True)
class Material:
    """A mixture of elements, by atomic number and share of the mass."""

    name: str
    elements: tuple[int, ...]
    mass_fractions: tuple[float, ...]
    density_g_cm3: float

    def __post_init__(self) -> None:
        within(f"the density of {self.name}", self.density_g_cm3, 1e-6, 100)
        known = len(self.elements) == len(self.mass_fractions) and all(1 <= z <= 98 for z in self.elements)
        if not (known and abs(sum(self.mass_fractions) - 1) < 0.01):
            raise InputError(f"{self.name} must be made of elements up to californium, in shares that add up to 1")

    def per_mm(self, energy_kev: Any) -> np.ndarray:
        """The linear attenuation coefficient, coherent scattering included, in the shape of `energy_kev`."""
        import xraylib

        energies = checked_energies(energy_kev)
        by_element = [[xraylib.CS_Total(z, energy) for z in self.elements] for energy in energies.ravel().tolist()]
        return (np.array(by_element) @ self.mass_fractions).reshape(energies.shape) * self.density_g_cm3 / 10

    def k_edges_kev(self) -> list[float]:
        """The K edges of its elements from aluminium up."""
        import xraylib

        return [xraylib.EdgeEnergy(z, xraylib.K_SHELL) for z in self.elements if z >= 13]


def checked_energies(energy_kev: Any) -> np.ndarray:
    energies = np.asarray(energy_kev, np.float64)
    low, high = ENERGY_RANGE_KEV
    outside = ~((energies >= low) & (energies <= high))
    if outside.any():
        raise InputError(f"energies must be in keV, from {low:g} to {high:g}; got {energies[outside].flat[0]:g}")
    return energies


def _with_points(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d)", ".", text)


def _plain(name: str) -> str:
    return re.sub(r"[\s_/,\u2010-\u2015-]", "", _with_points(name)).casefold()


@cache
def _spellings() -> dict[str, str]:
    """The everyday names and NIST's, by their plain spelling."""
    import xraylib

    return {_plain(name): name for name in (*xraylib.GetCompoundDataNISTList(), *NAMES)}


def _meaning(name: str) -> tuple[Composition, float | None]:
    """A name as it is listed comes first, then a formula that its case marks as one, then a name in any case."""
    listed = name if name in NAMES else None if is_compound(name) else _spellings().get(_plain(name))
    if listed:
        return NAMES.get(listed, (listed, None))
    if symbol := element_symbol(name):
        return symbol, None
    name = _with_points(name)
    if alloy := alloy_by_weight(name):  # each metal keeps its own volume
        return alloy, sum(alloy.values()) / sum(share / material(each).density_g_cm3 for each, share in alloy.items())
    check_is_formula(name)
    return name, None


def _tabulated(composition: Composition) -> tuple[dict[int, float], float | None]:
    """The mass fractions by atomic number, and the density where xraylib has one."""
    import xraylib

    if not isinstance(composition, str):
        return mass_fractions(composition), None
    if composition in xraylib.GetCompoundDataNISTList():
        found = xraylib.GetCompoundDataNISTByName(composition)
        return dict(zip(found["Elements"], found["massFractions"], strict=True)), found["density"]
    shares = mass_fractions({composition: 1})
    return shares, xraylib.ElementDensity(*shares) if len(shares) == 1 else None


@cache
def material(text: str | Material) -> Material:
    """A material by name ("bone", "PEEK"), element ("Au"), alloy by weight ("Sn63Pb37") or formula ("C2H4:0.94").

    The density in g/cm^3 follows a colon. A formula needs it, and any other material may have it.
    """
    if isinstance(text, Material):
        return text
    if len(str(text)) > LONGEST_NAME:
        raise InputError(f"cannot read the material {str(text)[:20]!r}..., which is over {LONGEST_NAME} characters")
    name, colon, stated = (part.strip() for part in str(text).partition(":"))
    composition, usual = _meaning(name)
    try:
        shares, tabulated = _tabulated(composition)
        density = float(re.sub(r" ?g/c(m\^?[3\xb3]|c)$", "", stated).replace(",", ".")) if colon else usual or tabulated
    except (ValueError, TypeError) as error:
        close = [_spellings()[each] for each in difflib.get_close_matches(_plain(name), _spellings(), 3, 0.7)]
        raise InputError(
            f"cannot read the material {text!r}: give a name ({', '.join(close or ['PEEK', 'bone', 'steel'])}), an "
            "element (Au), an alloy by weight (Sn63Pb37), or a formula with its density in g/cm^3 (C2H4:0.94)"
        ) from error
    if density is None:
        raise InputError(f"{name} is read as a formula by atoms, which needs its density in g/cm^3 after a colon")
    is_symbol = composition == name.capitalize() and len(shares) == 1
    return Material(name.capitalize() if is_symbol else name, tuple(shares), tuple(shares.values()), density)
