"""How each Gaussian gets its material.

One spectrum does not determine a free material: it trades against density and drifts. So by default the material
follows the attenuation around each Gaussian, along a curve with a few knots that all Gaussians share.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.grid import Grid
from cbct_splat.operators.gaussians import SAMPLE_BLUR, values_under
from cbct_splat.physics.curve import MaterialCurve
from cbct_splat.physics.material_prior import USUAL, MaterialPrior
from cbct_splat.physics.materials import SOFTEST, Material, material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.recon.gaussians.adam import Adam
from cbct_splat.recon.statistics import ScanStatistics
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.settings import Settings

MOST_LOWERED = 0.5  # in hardness, below a knot's prior
EVEN = 0.8  # the least over the most attenuation under a Gaussian that lies inside a solid part
SOLID = 0.15  # the share of a knot's mass in such Gaussians from which it may move; at twice this, all the way
APART = 0.7  # in attenuation: a usual material that is nearer than this to a named one gives way to it
LIGHT_BULK = 0.5  # of the lightest named material: a bulk under this is something else, so only metals were named


class FreeMaterial:
    """The paper's rule: each Gaussian starts at u = 0.5 and follows its own gradient.

    The unknown is the hardness along the curve. `prior` serves only for what the voxel refinement puts into voxels.
    """

    update_every = 1
    state: tuple[str, ...] = ("hardness",)  # the attributes that change during a fit

    def __init__(
        self,
        curve: MaterialCurve,
        prior: MaterialPrior,
        lines: Spectrum,
        tolerance: float,
        count: int,
        backend: Backend,
    ) -> None:
        self.curve, self.prior, self.backend = curve, prior, backend
        channels, beam = curve.channels(lines, tolerance)
        self.beam, self.along = backend.asarray(beam), backend.asarray(curve.hardness())
        self.channels = backend.asarray(channels.T[1:])
        self.slopes = backend.asarray(np.diff(channels, axis=0).T[1:] / np.diff(curve.hardness()))
        self.hardness = backend.asarray(np.full(count, np.interp(0.5, curve.u, curve.hardness())))
        self.adam = Adam(self.hardness)

    def u(self) -> np.ndarray:
        return np.interp(to_host(self.hardness), self.curve.hardness(), self.curve.u).astype(np.float32)

    def tie(self) -> MaterialPrior:
        return self.prior

    def voxel_weights(self, volume: Array) -> list[Array]:
        """Each voxel's weights on the channels after the first."""
        return [self.tie().look_up(volume, self.curve, channel) for channel in to_host(self.channels)]

    def _segments(self) -> Array:
        return self.backend.xp.searchsorted(self.along[1:-1], self.hardness)

    def apply(self, table: Array) -> None:
        """Set the table's channels after the first from each Gaussian's mass and material."""
        segment = self._segments()
        table[10:] = table[9] * (
            self.channels[:, segment] + self.slopes[:, segment] * (self.hardness - self.along[segment])
        )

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

    def soften(self, share: float) -> None:
        """Learn that the lightest material lies this far from water towards polyethylene."""

    def follow(self, origins: Array) -> None:
        self.hardness, self.adam.moments = self.hardness[origins], self.adam.moments[:, origins]


class TiedMaterial(FreeMaterial):
    """Material from attenuation: between two knots, a point is a blend of their two materials.

    The knots start at water, bone, titanium and iron, or at the named materials. Bone and these metals are about as
    hard as solids of their attenuation come, while plastics, ceramics and rock are softer. So the data may lower
    the `fitted` knots. They may not raise one: an edge that the Gaussians cannot resolve would pass for hardening.
    """

    update_every = 5
    state = ("hardness", "knots", "lowest", "highest", "blend")

    def __init__(
        self,
        curve: MaterialCurve,
        prior: MaterialPrior,
        lines: Spectrum,
        tolerance: float,
        fitted: Sequence[bool],
        grid: Grid,
        backend: Backend,
    ) -> None:
        super().__init__(curve, prior, lines, tolerance, 0, backend)
        self.grid, self.fitted = grid, any(fitted)
        self.knots = self.highest = backend.asarray(prior.hardness.copy())
        self.room = backend.asarray(np.minimum(MOST_LOWERED * np.array(fitted), prior.hardness - prior.hardness[0]))
        self.lowest = self.highest
        self.adam = Adam(self.knots)
        self.blend: Array = None  # (knot, Gaussian)

    def tie(self) -> MaterialPrior:
        return MaterialPrior(self.prior.levels_per_mm, to_host(self.knots).astype(np.float64))

    def _retie(self, table: Array) -> None:
        self.hardness = (self.knots[:, None] * self.blend).sum(axis=0)
        self.apply(table)

    def refresh(self, table: Array) -> None:
        volume = self.backend.voxelise(table[:10], self.grid, SAMPLE_BLUR)[0]
        xp, around = self.backend.xp, values_under(table, volume, self.grid, self.backend)
        self.blend = xp.stack(self.prior.blend(around)).mean(axis=1)
        # Only a knot that stands for a solid part is a material. The others only see the edges of denser things.
        masses, even = self.blend * table[9], around.min(axis=0) > EVEN * around.max(axis=0)
        solid = (masses * even).sum(axis=1) / (masses.sum(axis=1) + 1e-30)
        self.lowest = self.highest - self.room * xp.clip(solid / SOLID - 1, 0, 1)
        self._retie(table)

    def update(self, table: Array, by_channel: Array, rate: float) -> None:
        if self.fitted:
            move = self.adam.move((self.blend * self.by_hardness(table, by_channel)).sum(axis=1), rate)
            self.knots = self.backend.xp.clip(self.knots + move, self.lowest, self.highest)
            self._retie(table)

    def soften(self, share: float) -> None:
        if share and self.fitted:
            softest = np.interp(self.curve.nearest_u(material(SOFTEST)), self.curve.u, self.curve.hardness())
            self.knots[0] = self.lowest[0] = self.highest[0] = share * min(float(softest), 0)

    def follow(self, origins: Array) -> None:
        self.hardness, self.blend = self.hardness[origins], self.blend[:, origins]


def named_curve(named: Sequence[Material], energy_kev: float, stats: ScanStatistics, extended: bool) -> MaterialCurve:
    """A path through the `named` materials, and through the usual ones for what these cannot stand for.

    People name the plastic and forget its screws, or the gold and not the steel. So a lighter bulk, and if `extended`
    any denser part, is read as it would be without names. Under a named bulk, what is lighter is its edges and pores.
    """
    levels = [float(each.per_mm(energy_kev)) for each in named]
    usual = {each: float(each.per_mm(energy_kev)) for each in map(material, USUAL)}
    only_metals = stats.bulk_per_mm < LIGHT_BULK * min(levels)
    lighter = [each for each, level in usual.items() if only_metals and level < APART * min(levels)]
    shows_more = only_metals or APART * stats.peak_per_mm > stats.bulk_per_mm  # than one material and its rims
    denser = [each for each, level in usual.items() if extended and shows_more and APART * level > max(levels)]
    return MaterialCurve.through([*lighter, *dict.fromkeys(named)], energy_kev, denser, extended and bool(lighter))


def material_rule(
    named: Sequence[Material],
    calibration: Calibration,
    count: int,
    stats: ScanStatistics,
    settings: Settings,
    backend: Backend,
) -> FreeMaterial:
    """The rule that `settings` asks for, on the Bezier curve or on a path through the `named` materials."""
    energy, spectrum, tied = calibration.energy_kev, calibration.spectrum, settings.material != "free"
    curve = named_curve(named, energy, stats, tied) if named else MaterialCurve.bezier(energy, tied)
    prior = MaterialPrior.for_basis(curve) if named else MaterialPrior.for_tissue_and_metal(curve)
    if calibration.blind:  # neither energies nor lengths are known, so the bulk takes the place of water
        prior = replace(prior, levels_per_mm=prior.levels_per_mm * stats.bulk_per_mm / material("water").per_mm(energy))
    lines = curve.lines(spectrum, settings.energies, settings.uniform_energies)
    if not tied:
        return FreeMaterial(curve, prior, lines, settings.channel_tolerance, count, backend)
    unnamed = [each not in named for each in curve.basis] if named else [True] * len(prior.hardness)
    fitted = [settings.material == "fitted" and each for each in unnamed]
    return TiedMaterial(curve, prior, lines, settings.channel_tolerance, fitted, stats.grid, backend)
