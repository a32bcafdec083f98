"""How probable a beam is, given the evidence, and the fit of its few numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cbct_splat.physics.materials import material
from cbct_splat.recon.calibration.evidence import Evidence
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scatter import Scatter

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


class Posterior:
    """`spreads` is the prior uncertainty of each material's hardening, and `level` the bulk's known attenuation."""

    def __init__(self, evidence: Evidence, now: Calibration, spreads: np.ndarray, level: float | None) -> None:
        self.evidence, self.now, self.level = evidence, now, level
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

    def residuals(self, unknowns: np.ndarray, settle: bool = False) -> list[np.ndarray]:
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

    def linear(self, unknowns: np.ndarray, residuals: list[np.ndarray], free: list[int]) -> Callable[..., Fitted]:
        """A function that fits any of the `free` unknowns to the residuals as linearised here."""
        base, cuts = np.concatenate(residuals), np.cumsum([len(each) for each in residuals])[:-1]
        slopes = np.zeros((len(base), len(unknowns)))
        for k in free:
            if k not in WIDTHS or unknowns[k - 1]:
                nudge = self.nudges[k] * (1 if unknowns[k] + self.nudges[k] < self.bounds[1][k] else -1)
                nudged = unknowns + nudge * (np.arange(len(unknowns)) == k)
                slopes[:, k] = (np.concatenate(self.residuals(nudged)) - base) / nudge

        def fit(kinds: frozenset[str], damping: float = 0.0) -> Fitted:
            moving, x = self.free(kinds), unknowns.copy()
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

    def free(self, kinds: frozenset[str]) -> list[int]:
        """The unknowns of those `GROUPS`, and the materials'."""
        return [k for kind in sorted(kinds) for k in GROUPS[kind]] + self.materials

    def _fitted(self, unknowns: np.ndarray, residuals: list[np.ndarray], kinds: frozenset[str]) -> Fitted:
        price = sum(self.prices.get(kind, 0) for kind in kinds)
        whole, clear = (self._cost(unknowns, each)[0] for each in (residuals, [np.zeros(0), *residuals[1:]]))
        return Fitted(unknowns, whole + price, clear + price, kinds)

    def fit(self, kinds: frozenset[str], start: np.ndarray) -> Fitted:
        """Levenberg and Marquardt's method."""
        free, damping = self.free(kinds), 1e-3
        x = np.where(np.isin(np.arange(len(start)), free), start, self.start)
        residuals = self.residuals(x, True)
        cost = self._cost(x, residuals)[0]
        for _ in range(12 if free else 0):
            fit, before = self.linear(x, residuals, free), cost
            for _ in range(4):
                tried = fit(kinds, damping).unknowns
                found = self.residuals(tried, True)
                if (value := self._cost(tried, found)[0]) < cost:
                    x, residuals, cost, damping = tried, found, value, damping / 5
                    break
                damping = 10 * damping + 0.01
            if before - cost < 0.15:
                break
        return self._fitted(x, residuals, kinds)
