"""How each Gaussian gets its material.

One spectrum does not determine a free material: it trades against density and drifts. So by default the material
follows the attenuation around each Gaussian, along a curve with a few knots that all Gaussians share.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.fit.adam import Adam
from cbct_splat.gaussians import SAMPLE_BLUR, values_under
from cbct_splat.grid import Grid
from cbct_splat.physics.curve import MaterialCurve
from cbct_splat.physics.materials import Material, material

DENSEST_TISSUE = 1.1  # times water: up to here an object is taken to harden the beam as water does


def curve_for(named: Sequence[Material], bulk: float, energy_kev: float, rule: str) -> MaterialCurve:
    """The Bezier curve, or a path through the named materials.

    Where the bulk of the object is far lighter than all that were named, only the metals were: tissue joins them.
    """
    if not named:
        return MaterialCurve.bezier(energy_kev, extended=rule != "free")
    lightest = min(float(each.per_mm(energy_kev)) for each in named)
    tissues = [material("water"), material("bone")] if bulk < 0.5 * lightest else []
    return MaterialCurve.through([*(each for each in tissues if each.per_mm(energy_kev) < 0.7 * lightest), *dict.fromkeys(named)], energy_kev)


class FreeMaterial:
    """The paper's rule: each Gaussian starts at u = 0.5 and follows its own gradient.

    The unknown is the hardness along the curve, and `channels` gives each entry's weights (see `MaterialCurve`).
    """

    update_every = 1

    def __init__(self, curve: MaterialCurve, channels: np.ndarray, count: int, backend: Backend) -> None:
        self.curve, self.backend = curve, backend
        self.along = backend.asarray(curve.hardness())
        self.channels = backend.asarray(channels.T[1:])
        self.slopes = backend.asarray(np.diff(channels, axis=0).T[1:] / np.diff(curve.hardness()))
        self.hardness = backend.asarray(np.full(count, np.interp(0.5, curve.u, curve.hardness())))
        self.adam = Adam(self.hardness)

    def u(self) -> np.ndarray:
        return np.interp(to_host(self.hardness), self.curve.hardness(), self.curve.u).astype(np.float32)

    def _segments(self) -> Array:
        return self.backend.xp.searchsorted(self.along[1:-1], self.hardness)

    def apply(self, table: Array) -> None:
        """Set the table's channels after the first from each Gaussian's mass and material."""
        segment = self._segments()
        table[10:] = table[9] * (self.channels[:, segment] + self.slopes[:, segment] * (self.hardness - self.along[segment]))

    def by_hardness(self, table: Array, by_channel: Array) -> Array:
        return table[9] * (self.slopes[:, self._segments()] * by_channel).sum(axis=0)

    def update(self, table: Array, by_channel: Array, rate: float) -> None:
        """Take a step, given the gradient for the channels after the first."""
        move = self.adam.move(self.by_hardness(table, by_channel) / table[9], rate)
        self.hardness = self.backend.xp.clip(self.hardness + move, self.along[0], self.along[-1])
        self.apply(table)

    def refresh(self, table: Array) -> None:
        """Catch up with Gaussians that have moved."""
        self.apply(table)

    def follow(self, origins: Array) -> None:
        self.hardness, self.adam.moments = self.hardness[origins], self.adam.moments[:, origins]


class TiedMaterial(FreeMaterial):
    """Material from attenuation: between two knots, a point is a blend of their two materials.

    The knots start at water, bone, titanium and iron, or at the named materials. Bone and these metals are about as
    hard as solids of their attenuation come, while plastics, ceramics and rock are softer. So with `fitted`, the data
    may lower a knot. They may not raise one: an edge that the Gaussians cannot resolve would pass for hardening.
    """

    update_every = 5

    def __init__(self, curve: MaterialCurve, channels: np.ndarray, named: bool, fitted: bool, grid: Grid, backend: Backend) -> None:
        super().__init__(curve, channels, 0, backend)
        anchors = curve.basis if named else [material(name) for name in ("water", "bone", "Ti", "Fe")]
        levels = np.array([each.per_mm(curve.energy_kev) * (DENSEST_TISSUE if each is material("water") else 1) for each in anchors])
        start = np.interp([curve.nearest_u(each) for each in anchors], curve.u, curve.hardness())
        levels = np.maximum.accumulate(levels * (1 + 1e-4 * np.arange(len(levels))))
        if not named:  # dense ceramics lie between bone and titanium
            middle = np.sqrt(levels[1] * levels[2])
            levels, start = np.insert(levels, 2, middle), np.insert(start, 2, np.interp(middle, levels, levels * start) / middle)
        self.levels, self.grid, self.fitted = levels, grid, fitted and not named
        self.knots, self.highest, self.lowest = (backend.asarray(v) for v in (start, start, np.maximum(start - 0.5, -0.15)))
        self.adam = Adam(self.knots)
        self.blend: Array = None  # (knot, Gaussian)

    def _retie(self, table: Array) -> None:
        self.hardness = (self.knots[:, None] * self.blend).sum(axis=0)
        self.apply(table)

    def refresh(self, table: Array) -> None:
        xp, edges = self.backend.xp, np.r_[0, self.levels].tolist()
        volume = self.backend.voxelise(table[:10], self.grid, SAMPLE_BLUR)[0]
        around = xp.clip(values_under(table, volume, self.grid, self.backend), 1e-6 * edges[1], edges[-1])
        past = [xp.clip((around - low) / (high - low), 0, 1) for low, high in zip(edges, edges[1:], strict=False)] + [0]
        self.blend = xp.stack([((past[k] - past[k + 1]) * (level / around)).mean(axis=0) for k, level in enumerate(edges[1:])])
        self._retie(table)

    def update(self, table: Array, by_channel: Array, rate: float) -> None:
        if self.fitted:
            move = self.adam.move((self.blend * self.by_hardness(table, by_channel)).sum(axis=1), rate)
            self.knots = self.backend.xp.clip(self.knots + move, self.lowest, self.highest)
            self._retie(table)

    def follow(self, origins: Array) -> None:
        self.hardness, self.blend = self.hardness[origins], self.blend[:, origins]
