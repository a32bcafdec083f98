"""The prior that ties material to attenuation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cbct_splat.arrays import Array, namespace
from cbct_splat.errors import InputError
from cbct_splat.physics.curve import MaterialCurve
from cbct_splat.physics.materials import material

USUAL = "water", "bone", "Ti", "Fe"  # what a part is taken for, by its attenuation, unless its material is named
DENSEST_TISSUE = 1.1  # times water: up to here an object is taken to harden the beam as water does


@dataclass(frozen=True, eq=False)
class MaterialPrior:
    """Knots, each an attenuation in 1/mm and a hardness along a `MaterialCurve`.

    A point that attenuates between two knots is a blend of their materials by volume. Below the first it is a blend
    with air, and above the last a denser form of that one.
    """

    levels_per_mm: np.ndarray
    hardness: np.ndarray

    def __post_init__(self) -> None:
        levels = self.levels_per_mm
        paired = levels.ndim == 1 and levels.shape == self.hardness.shape and len(levels)
        if not (paired and (np.diff(levels, prepend=0) > 0).all() and 1e-20 < levels[0] <= levels[-1] < 1e20):
            raise InputError("a tie needs attenuations that rise from above zero, and a hardness for each")

    @classmethod
    def for_tissue_and_metal(cls, curve: MaterialCurve) -> MaterialPrior:
        """Water, bone, titanium and iron, and a knot between bone and titanium, where dense ceramics lie."""
        anchors = [material(name) for name in USUAL]
        levels = np.array([each.per_mm(curve.energy_kev) for each in anchors]) * [DENSEST_TISSUE, 1, 1, 1]
        for k in range(1, len(levels)):  # between their K edges, a lighter one attenuates more than the next
            levels[k] = max(levels[k], 1.01 * levels[k - 1])
        hardness = np.interp([curve.nearest_u(each) for each in anchors], curve.u, curve.hardness())
        middle = np.sqrt(levels[1] * levels[2])
        return cls(
            np.insert(levels, 2, middle), np.insert(hardness, 2, np.interp(middle, levels, levels * hardness) / middle)
        )

    @classmethod
    def for_basis(cls, curve: MaterialCurve) -> MaterialPrior:
        """A knot for each material of `MaterialCurve.through`."""
        levels = np.array([each.per_mm(curve.energy_kev) for each in curve.basis])
        return cls(levels * (1 + 1e-4 * np.arange(len(levels))), curve.hardness()[(curve.shares == 1).argmax(axis=0)])

    def blend(self, attenuation: Array) -> list[Array]:
        """Each knot's share of the attenuation. The shares add up to 1."""
        xp, edges = namespace(attenuation), np.r_[0, self.levels_per_mm].tolist()
        value = xp.clip(attenuation, 1e-6 * edges[1], edges[-1])
        past = [xp.clip((value - edges[k]) / (edges[k + 1] - edges[k]), 0, 1) for k in range(len(edges) - 1)] + [0]
        return [(past[k] - past[k + 1]) * (level / value) for k, level in enumerate(edges[1:])]

    def look_up(self, attenuation: Array, curve: MaterialCurve, values: np.ndarray) -> Array:
        """For each attenuation, the value of its material, given one for each entry of `curve`."""
        xp, steps = namespace(attenuation), 2**14
        top = float(self.levels_per_mm[-1])  # the table is even in the square root of the attenuation
        hardness = self.hardness @ np.array(self.blend(top * np.linspace(0, 1, steps + 1) ** 2))
        table = xp.asarray(np.interp(hardness, curve.hardness(), values), attenuation.dtype)
        return table.take((xp.sqrt(xp.clip(attenuation / top, 0, 1)) * steps + 0.5).astype(np.int32))
