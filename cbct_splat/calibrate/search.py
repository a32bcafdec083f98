"""Which explanation of the evidence to believe: the stated beam, another spectrum, scatter, or both.

Less hardening than expected may mean a harder beam or softer materials, so the materials are uncertain in every
explanation, and the beam changes only where they cannot plausibly account for the scan.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cbct_splat.calibrate.evidence import Evidence
from cbct_splat.calibration import Calibration
from cbct_splat.physics.materials import material
from cbct_splat.scatter import Scatter

# The unknowns: the log of the filtration's factor, the tilt and the log of the voltage's factor; the glare, the log of
# its width's factor, the same two for the object's scatter, and the even scatter.
# After them comes each material's change of hardening.
GROUPS = {"spectrum": [0, 1], "voltage": [2], "scatter": [3, 4, 5, 6, 7]}
FILTRATION, WIDTHS, EVEN = 0, (4, 6), 7
SPREADS, BLIND_SPREADS = [4.0, 0.15, 0.4, 0.1, 1.0, 0.1, 0.4, 0.05], [2.0, 1.0, 0.5, 0.1, 1.0, 0.1, 0.5, 0.05]
LOWEST, HIGHEST = [-3.0, -3.0, -1.0, 0.0, -2.0, 0.0, -1.5, 0.0], [8.0, 3.0, 1.0, 0.4, 3.0, 1.0, 1.2, 0.4]
NUDGES = [0.02, 0.02, 0.01, 1e-4, 0.02, 2e-4, 0.02, 2e-5]
THINNEST_MM = 0.1  # of aluminium
DARKEST = 6.0  # -log T of the thickest filter that anyone would leave unstated
UNEXPLAINED, MOST_LEFT = 4.0, 0.6  # a disagreement of so many errors must fall to this share to count
USUAL_WIDTH = 0.15  # of the detector's longer side
WORTH = (40, 80, 40, 600)  # how many independent values each test counts for: its errors are far from independent
DENSITY_ERROR = 0.01  # of a named material in a thick solid. Thin and porous ones say less
PRICES = {"spectrum": 6.0, "scatter": 8.0}  # what an explanation must gain, in log likelihood


@dataclass(frozen=True)
class Fitted:
    unknowns: np.ndarray
    cost: float
    clear_cost: float  # without the planes that cross metal
    kinds: frozenset[str]


def _likeliest(fits: list[Fitted]) -> Fitted:
    """Scatter must show outside the metal's shadow too: inside, an unknown metal would pass for it."""
    plain = [each for each in fits if "scatter" not in each.kinds]
    shown = [each for each in fits if all(each.clear_cost < other.clear_cost for other in plain)]
    return min(plain + shown, key=lambda each: each.cost)


class Search:
    """`spreads` is the prior uncertainty of each material's hardening, and `level` the bulk's known attenuation.

    If the beam is `known`, only the materials are fitted.
    """

    def __init__(
        self, evidence: Evidence, now: Calibration, spreads: np.ndarray, level: float | None, known: bool
    ) -> None:
        self.evidence, self.now, self.level, self.known = evidence, now, level, known
        self.worths = (
            WORTH[0] * min(len(evidence.geometry) / 24, 1),
            *WORTH[1:-1],
            WORTH[-1] / (1 + (evidence.skin / 0.12) ** 3),
        )
        self.density_error = DENSITY_ERROR * (1 + (evidence.skin / 0.2) ** 2)
        geometry, self.filtration = evidence.geometry, max(now.stated.filtration_mm, THINNEST_MM)
        self.width = USUAL_WIDTH * float(np.multiply(geometry.pitch_mm, geometry.detector_shape).max())
        self.spreads = np.r_[BLIND_SPREADS if now.blind else SPREADS, np.maximum(spreads, 1e-9)]
        self.materials = (len(SPREADS) + np.flatnonzero(spreads)).tolist()
        self.bounds = np.r_[LOWEST, np.full(len(spreads), -1.2)], np.r_[HIGHEST, np.full(len(spreads), 0.3)]
        self.bounds[1][FILTRATION] = math.log1p(
            DARKEST / float(material("Al").per_mm(now.stated.mean_kev)) / self.filtration
        )
        if not now.blind:
            self.bounds[0][FILTRATION] = math.log1p(-0.98 * now.stated.filtration_mm / self.filtration)
        # No real tube is without a filter, so one that is stated so has only told its voltage.
        self.prices = PRICES | ({"spectrum": 0.0} if self.filtration == THINNEST_MM else {})
        self.nudges = np.r_[NUDGES, np.full(len(spreads), 0.01)]
        scatter, widths = now.scatter, np.log(np.divide([now.scatter.glare_width_mm, now.scatter.width_mm], self.width))
        self.start = np.r_[
            math.log1p(now.filter_mm / self.filtration), now.tilt, math.log(now.stretch),
            scatter.glare, widths[0] * bool(scatter), scatter.strength, widths[1] * bool(scatter), scatter.even,
            np.zeros_like(spreads),
        ]  # fmt: skip

    def calibration(self, unknowns: np.ndarray) -> Calibration:
        filtration, tilt, voltage, glare, _, strength, _, even = unknowns[: len(SPREADS)].tolist()
        widths = (self.width * np.exp(unknowns[list(WIDTHS)])).tolist()
        scatter = Scatter(glare, widths[0], strength, widths[1], even) if glare or strength or even else Scatter()
        added = self.filtration * math.expm1(filtration)
        return replace(self.now, filter_mm=added, tilt=tilt, stretch=math.exp(voltage), scatter=scatter)

    def _residuals(self, unknowns: np.ndarray, settle: bool = False) -> list[np.ndarray]:
        """With `settle`, the rays are solved afresh. Without, `unknowns` must be close to the last settled ones."""
        evidence, trial, hardening = self.evidence, self.calibration(unknowns), 1 + unknowns[len(SPREADS) :]
        if settle:
            evidence.integrals = evidence.linearised(trial, hardening, 2)[0]
        tests, level = evidence.misfits(*evidence.linearised(trial, hardening, 1))
        known = [math.log(level / self.level) / self.density_error] if self.level and level > 0 else [0.0]
        return [*tests, np.array(known)]

    def _cost(self, unknowns: np.ndarray, residuals: list[np.ndarray]) -> tuple[float, list[np.ndarray]]:
        """Minus the log posterior, and the weights of the least squares that touch it here.

        Each test's own size of error is unknown, so what counts is the ratio by which its misfit falls.
        """
        *tests, known = residuals
        cost, weights = 0.5 * float(((unknowns / self.spreads) ** 2).sum()), []
        for test, worth in zip(tests, self.worths, strict=True):
            sizes, worth = np.hypot(test, 0.5), min(worth, len(test) // 8)
            cost += worth * math.log(sizes.mean()) if worth else 0
            weights.append(worth / sizes.sum() / sizes if worth else 0 * sizes)
        return cost + 30 * float(np.log1p(known**2 / 60).sum()), [*weights, 1 / (1 + known**2 / 60)]

    def _linear(self, unknowns: np.ndarray, residuals: list[np.ndarray], free: list[int]) -> Callable[..., Fitted]:
        """A function that fits any of the `free` unknowns to the residuals as linearised here."""
        base, cuts = np.concatenate(residuals), np.cumsum([len(each) for each in residuals])[:-1]
        slopes = np.zeros((len(base), len(unknowns)))
        for k in free:
            if k not in WIDTHS or unknowns[k - 1]:
                nudge = self.nudges[k] * (1 if unknowns[k] + self.nudges[k] < self.bounds[1][k] else -1)
                nudged = unknowns + nudge * (np.arange(len(unknowns)) == k)
                slopes[:, k] = (np.concatenate(self._residuals(nudged)) - base) / nudge

        def fit(kinds: frozenset[str], damping: float = 0.0) -> Fitted:
            moving, x = self._free(kinds), unknowns.copy()
            for _ in range(6):
                now = base + slopes @ (x - unknowns)
                weighted = slopes.T * np.concatenate(self._cost(x, np.split(now, cuts))[1])
                gradient, normal = weighted @ now + x / self.spreads**2, weighted @ slopes + np.diag(self.spreads**-2)
                stiffness = damping * (np.diag(normal) + 10 / self.spreads**2)
                gradient, normal = gradient + stiffness * (x - unknowns), normal + np.diag(stiffness)
                inside = [k for k in moving if x[k] != self.bounds[int(gradient[k] < 0)][k]]
                x[inside] -= np.linalg.solve(normal[np.ix_(inside, inside)], gradient[inside])
                x = np.clip(x, *self.bounds)
            return self._fitted(x, np.split(base + slopes @ (x - unknowns), cuts), kinds)

        return fit

    def _free(self, kinds: frozenset[str]) -> list[int]:
        return [k for kind in sorted(kinds) for k in GROUPS[kind]] + self.materials

    def _fitted(self, unknowns: np.ndarray, residuals: list[np.ndarray], kinds: frozenset[str]) -> Fitted:
        price = sum(self.prices.get(kind, 0) for kind in kinds)
        whole, clear = (self._cost(unknowns, each)[0] for each in (residuals, [np.zeros(0), *residuals[1:]]))
        return Fitted(unknowns, whole + price, clear + price, kinds)

    def _explanations(self) -> list[frozenset[str]]:
        """The simplest comes first. What an earlier round has accepted stays."""
        if self.known:
            return [frozenset()]
        beams: list[set[str]] = [{"spectrum", "voltage"}] if self.now.blind else [set(), {"spectrum"}]
        beams = beams if len(self.now.stated.weights) > 2 else [set()]
        beams = beams[-1:] if self.now.changes_spectrum else beams
        scatters = [{"scatter"}] if self.now.scatter else [set(), {"scatter"}]
        return [frozenset(beam | scatter) for scatter in scatters for beam in beams]

    def glance(self) -> Fitted:
        """The likeliest explanation after one linear step."""
        explanations = self._explanations()
        fit = self._linear(self.start, self._residuals(self.start, True), self._free(explanations[-1]))
        return _likeliest([fit(kinds) for kinds in explanations])

    def softening(self, found: Fitted) -> float:
        """How far the first material is from its knot towards polyethylene, if the scan shows that beyond doubt."""
        first = len(SPREADS)
        if first not in self.materials or found.unknowns[first] > -0.25:
            return 0.0
        free = self._fit(found.kinds, found.unknowns)
        self.materials.remove(first)
        fixed = self._fit(found.kinds, free.unknowns)
        self.materials.insert(0, first)
        return min(-float(free.unknowns[first]), 1.0) * (fixed.cost - free.cost > PRICES["spectrum"])

    def _fit(self, kinds: frozenset[str], start: np.ndarray) -> Fitted:
        """Levenberg and Marquardt's method."""
        free, damping = self._free(kinds), 1e-3
        x = np.where(np.isin(np.arange(len(start)), free), start, self.start)
        residuals = self._residuals(x, True)
        cost = self._cost(x, residuals)[0]
        for _ in range(12 if free else 0):
            fit, before = self._linear(x, residuals, free), cost
            for _ in range(4):
                tried = fit(kinds, damping).unknowns
                found = self._residuals(tried, True)
                if (value := self._cost(tried, found)[0]) < cost:
                    x, residuals, cost, damping = tried, found, value, damping / 5
                    break
                damping = 10 * damping + 0.01
            if before - cost < 0.15:
                break
        return self._fitted(x, residuals, kinds)

    def _likeliest_fit(self) -> Fitted:
        fits: list[Fitted] = []
        for kinds in self._explanations():
            simpler = [each for each in fits if each.kinds and each.kinds < kinds]
            fits.append(self._fit(kinds, min(simpler, key=lambda each: each.cost).unknowns if simpler else self.start))
        if len(self.evidence.solids) and not self.now.scatter:
            # In one material, a soft beam can mimic a hard one with much scatter. Look in that valley too.
            other = self.start.copy()
            other[FILTRATION] = math.log1p(2 / self.filtration)
            other[EVEN] = min(0.5 * self.evidence.darkest, 0.1)
            fits.append(self._fit(fits[-1].kinds, other))
        return _likeliest(fits)

    def best(self) -> Fitted:
        """The likeliest explanation.

        Views may also disagree for reasons outside the model, such as a drifting tube. A beam that merely amplifies
        that less is no better, so a large disagreement is set aside unless most of it can be explained.
        """
        found = self._likeliest_fit()
        after, before = (
            np.abs(np.concatenate(self._residuals(each, True)[:2])) for each in (found.unknowns, 0 * self.start)
        )
        if found.kinds and len(after) and np.median(after) > UNEXPLAINED and after.sum() > MOST_LEFT * before.sum():
            self.worths = (0, 0, *self.worths[2:])
            return self._likeliest_fit()
        return found
