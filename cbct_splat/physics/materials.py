"""Materials and their X-ray attenuation, from xraylib's NIST tables."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from cbct_splat.errors import InputError, within

ENERGY_RANGE_KEV = (1.0, 800.0)  # what xraylib tabulates
SOFTEST = "C2H4:0.94"  # no solid hardens the beam less than polyethylene

# Everyday names: a NIST compound or a formula, and the density in g/cm^3 where NIST gives none.
_KNOWN: dict[str, tuple[str, float | None]] = {
    "water": ("Water, Liquid", None),
    "bone": ("Bone, Cortical (ICRP)", None),
    "tissue": ("Tissue, Soft (ICRP)", None),
    "fat": ("Adipose Tissue (ICRP)", None),
    "air": ("Air, Dry (near sea level)", None),
    "pmma": ("C5H8O2", 1.19),
    "acrylic": ("C5H8O2", 1.19),
    "ptfe": ("C2F4", 2.2),
    "alumina": ("Aluminum Oxide", None),
    "quartz": ("SiO2", 2.65),
    "calcite": ("CaCO3", 2.71),
    "zirconia": ("ZrO2", 6.05),
    "amalgam": ("Hg0.25Ag0.32Sn0.11Cu0.03", 11.6),
    "cocr": ("Co1.10Cr0.55Mo0.06", 8.3),
    **dict.fromkeys(("ti6al4v", "ti-6al-4v"), ("Ti1.880Al0.222V0.079", 4.43)),  # its name counts mass, not atoms
    "steel": ("Fe", 7.85),
    "brass": ("Cu0.64Zn0.36", 8.5),
    "csi": ("Cesium Iodide", None),
    "gos": ("Gadolinium Oxysulfide", None),
    **{
        name: (symbol, None)
        for name, symbol in {
            "aluminium": "Al", "aluminum": "Al", "titanium": "Ti", "iron": "Fe", "copper": "Cu", "silver": "Ag",
            "tin": "Sn", "tantalum": "Ta", "tungsten": "W", "platinum": "Pt", "gold": "Au", "lead": "Pb",
        }.items()
    },
}  # fmt: skip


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


@cache
def material(text: str | Material) -> Material:
    """A material by name ("bone", "zirconia"), element ("Au") or formula and density in g/cm^3 ("C2H4:0.94")."""
    import xraylib

    if isinstance(text, Material):
        return text
    name, colon, stated = (part.strip() for part in str(text).partition(":"))
    source, density = _KNOWN.get(name.lower(), (name.capitalize() if name.islower() and len(name) < 3 else name, None))
    nist = {compound.lower(): compound for compound in xraylib.GetCompoundDataNISTList()}
    try:
        if source.lower() in nist:
            found = xraylib.GetCompoundDataNISTByName(nist[source.lower()])
            density = found["density"]
        else:
            found = xraylib.CompoundParser(source)
            if density is None and found["nElements"] == 1:
                density = xraylib.ElementDensity(found["Elements"][0])
        if colon:
            density = float(stated)
    except ValueError as error:
        raise InputError(
            f"cannot read the material {text!r}: give an element (Au), a formula with its density in g/cm^3 "
            f"(C2H4:0.94), a NIST compound or one of {', '.join(sorted(_KNOWN))}"
        ) from error
    if density is None:
        raise InputError(f"the formula {name} needs its density in g/cm^3, as in {name}:1.19")
    return Material(name, tuple(found["Elements"]), tuple(found["massFractions"]), density)
