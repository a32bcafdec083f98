"""How probable a beam is, given the evidence, and the fit of its few numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.physics.materials import material
from cbct_splat.recon.calibration.evidence import Evidence
from cbct_splat.recon.calibration.first import GLARE_WIDTH, HALO_WIDTH, USUAL_GLARE
from cbct_splat.recon.statistics import ScanStatistics
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.detector import MOST_GLARE
from cbct_splat.scanner.scatter import Scatter


class Unknown(NamedTuple):
    """One of the scanner's numbers: its group, its prior spread with a stated and with a blind beam, and its bounds."""

    group: str
    spread: float
    blind_spread: float
    lowest: float
    highest: float
    nudge: float  # for its slope


UNKNOWNS = {
    "filtration": Unknown("spectrum", 4.0, 2.0, -3.0, 8.0, 0.02),  # the log of its factor
    "tilt": Unknown("spectrum", 0.15, 1.0, -3.0, 3.0, 0.02),
    "voltage": Unknown("voltage", 0.4, 0.5, -1.0, 1.0, 0.01),  # the log of its factor
    "glare": Unknown("scatter", 0.012, 0.1, 0.0, MOST_GLARE, 1e-4),  # with the halo
    "glare_width": Unknown("scatter", 0.5, 0.5, -1.0, 2.0, 0.02),  # each width is the log of a factor on the usual one
    "halo_share": Unknown("scatter", 0.15, 0.15, -0.5, 0.4, 0.01),  # of the glare, beyond a half
    "strength": Unknown("scatter", 0.1, 0.1, 0.0, 1.0, 2e-4),
    "width": Unknown("scatter", 0.4, 0.5, -0.5, 1.2, 0.02),
    "even": Unknown("scatter", 0.003, 0.05, 0.0, MOST_GLARE, 2e-5),
    "heel_down": Unknown("wedge", 0.05, 0.05, -0.3, 0.3, 0.005),  # each as the wedge's -log T at the mean energy
    "heel_across": Unknown("wedge", 0.05, 0.05, -0.3, 0.3, 0.005),
    "bowtie": Unknown("wedge", 1.0, 1.0, 0.0, 4.0, 0.02),
    "unblurring": Unknown("blur", 0.5, 0.5, -1.0, 2.0, 0.02),  # its change, as a share
}  # After them comes each material's change of hardening.
PLACE = {name: k for k, name in enumerate(UNKNOWNS)}
SHAPE_OF = {
    PLACE["glare_width"]: PLACE["glare"],
    PLACE["halo_share"]: PLACE["glare"],
    PLACE["width"]: PLACE["strength"],
}
HARDENING = Unknown("material", 0, 0, -1.2, 0.3, 0.01)
FORWARD_SCATTER = 0.1  # for each steradian, by Klein and Nishina, where Compton scatter is most of the attenuation
USUAL_SHARE = 0.45, 0.2  # of that which a real detector sees, and its spread: the object absorbs some, and a grid more
SCATTER_WIDTH = 0.15  # of the detector's longer side
THINNEST_MM = 0.1  # of aluminium
UNSTATED_FILTER = 0.25  # -log T of the window, air and cover that a stated filter usually leaves out
DARKEST = 3.0  # -log T of the thickest filter that anyone would leave unstated
WORTH = (40, 80, 40, 600)  # how many independent values each test counts for: its errors are far from independent
DENSITY_ERROR = 0.01  # of a named material in a thick solid. Thin and porous ones say less
PRICES = {"spectrum": 6.0, "scatter": 8.0, "wedge": 8.0}  # what an explanation must gain, in log likelihood


def _full_strength(geometry: ConeBeam, grid: Grid) -> float:
    """The share of the photons that the object takes from the beam which then land on the detector."""
    gap = float(np.median(np.linalg.norm(geometry.centres - grid.centre_mm, axis=1)))
    return float(np.clip(FORWARD_SCATTER * (geometry.longer_side_mm / max(gap, 1e-9)) ** 2, 0.003, 0.1))


@dataclass(frozen=True)
class Fitted:
    unknowns: np.ndarray
    cost: float
    clear_cost: float  # without the planes that cross metal
    kinds: frozenset[str]


class Posterior:
    """`spreads` is the prior uncertainty of each material's hardening, and `level` the bulk's known attenuation."""

    def __init__(
        self, evidence: Evidence, now: Calibration, spreads: np.ndarray, level: float | None, stats: ScanStatistics
    ) -> None:
        self.evidence, self.now, self.level = evidence, now, level
        self.worths = (
            WORTH[0] * min(len(evidence.geometry) / 24, 1),
            *WORTH[1:-1],
            WORTH[-1] / (1 + (evidence.skin / 0.12) ** 3),
        )
        self.density_error = DENSITY_ERROR * (1 + (evidence.skin / 0.2) ** 2)
        self.filtration, self.side = max(now.stated.filtration_mm, THINNEST_MM), evidence.geometry.longer_side_mm
        self.aluminium = float(material("Al").per_mm(now.stated.mean_kev))
        table = np.array([each[1:] for each in (*UNKNOWNS.values(), *[HARDENING] * len(spreads))]).T
        self.spreads = np.r_[table[int(now.blind), : len(UNKNOWNS)], np.maximum(spreads, 1e-9)]
        self.bounds, self.nudges = (table[2], table[3]), table[4]
        self.materials = (len(UNKNOWNS) + np.flatnonzero(spreads)).tolist()
        filtration, self.prices = PLACE["filtration"], dict(PRICES)
        self.bounds[1][filtration] = self._filtration_for(DARKEST)
        if not now.blind:
            self.bounds[0][filtration] = math.log1p(-0.98 * now.stated.filtration_mm / self.filtration)
        if self.filtration == THINNEST_MM:  # no real tube is without a filter, so this one has only told its voltage
            self.prices["spectrum"] = 0.0
        elif not now.blind:
            self.spreads[filtration] = self._filtration_for(UNSTATED_FILTER)
        self.start = np.r_[self._unknowns(now), np.zeros_like(spreads)]
        self.fixed = [] if stats.scan.detector.glare is None else [PLACE["glare"]]
        self.always = [PLACE["unblurring"]] if now.blur_mm else []
        self.centre = np.zeros_like(self.start)
        self.full_strength, strength = _full_strength(evidence.geometry, stats.grid), PLACE["strength"]
        if now.blur_mm:  # a real scanner
            self.centre[[PLACE["glare"], strength]] = USUAL_GLARE, USUAL_SHARE[0] * self.full_strength
        if not now.blind:
            self.spreads[strength] = self.full_strength * (USUAL_SHARE[1] if now.blur_mm else 1)
        self.tails = np.where([each.group == "scatter" for each in UNKNOWNS.values()] + [False] * len(spreads), 3, 1e6)

    def _filtration_for(self, depth: float) -> float:
        """The unknown for the added aluminium that has this -log T."""
        stated, thicknesses = self.now.stated, np.geomspace(0.01, 300, 100)
        passed = np.exp(-np.outer(thicknesses, material("Al").per_mm(stated.energies_kev))) @ stated.weights
        return math.log1p(float(np.interp(depth, -np.log(passed + 1e-300), thicknesses)) / self.filtration)

    def _unknowns(self, now: Calibration) -> list[float]:
        scatter, glare = now.scatter, now.scatter.glare + now.scatter.halo
        values = {
            "filtration": math.log1p(now.filter_mm / self.filtration),
            "tilt": now.tilt,
            "voltage": math.log(now.stretch),
            "glare": glare,
            "glare_width": math.log(scatter.glare_width_mm / GLARE_WIDTH / self.side) if glare else 0,
            "halo_share": scatter.halo / glare - 0.5 if glare else 0,
            "strength": scatter.strength,
            "width": math.log(scatter.width_mm / SCATTER_WIDTH / self.side) if scatter.strength else 0,
            "even": scatter.even,
            "heel_down": now.heel_down_mm * self.aluminium,
            "heel_across": now.heel_across_mm * self.aluminium,
            "bowtie": now.bowtie_mm * self.aluminium,
            "unblurring": 0,
        }
        return [values[name] for name in UNKNOWNS]

    def calibration(self, unknowns: np.ndarray) -> Calibration:
        value = dict(zip(UNKNOWNS, unknowns.tolist(), strict=False))
        halo = value["glare"] * max(0.5 + value["halo_share"], 0)
        scatter = Scatter(
            glare=value["glare"] - halo,
            glare_width_mm=GLARE_WIDTH * self.side * math.exp(value["glare_width"]),
            halo=halo,
            halo_width_mm=HALO_WIDTH * self.side,
            strength=value["strength"],
            width_mm=SCATTER_WIDTH * self.side * math.exp(value["width"]),
            even=value["even"],
        )
        return replace(
            self.now,
            filter_mm=self.filtration * math.expm1(value["filtration"]),
            tilt=value["tilt"],
            stretch=math.exp(value["voltage"]),
            scatter=scatter or Scatter(),
            heel_down_mm=value["heel_down"] / self.aluminium,
            heel_across_mm=value["heel_across"] / self.aluminium,
            bowtie_mm=value["bowtie"] / self.aluminium,
        )

    def residuals(self, unknowns: np.ndarray, settle: bool = False) -> list[np.ndarray]:
        """With `settle`, the rays are solved afresh. Without, `unknowns` must be close to the last settled ones."""
        evidence, trial, hardening = self.evidence, self.calibration(unknowns), 1 + unknowns[PLACE["unblurring"] :]
        if settle:
            evidence.integrals = evidence.linearised(trial, hardening, 2)[0]
        tests, level = evidence.misfits(*evidence.linearised(trial, hardening, 1))
        known = [math.log(level / self.level) / self.density_error] if self.level and level > 0 else [0.0]
        return [*tests, np.array(known)]

    def _prior(self, unknowns: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus its log, and the precisions of the normal one that touches it here.

        It is Student's. Scatter has long tails: it is mostly slight, and now and then a hundred times that.
        """
        squares, tails = ((unknowns - self.centre) / self.spreads) ** 2, self.tails
        return float((tails + 1) / 2 @ np.log1p(squares / tails)), (tails + 1) / (tails + squares) / self.spreads**2

    def _cost(self, unknowns: np.ndarray, residuals: list[np.ndarray]) -> tuple[float, list[np.ndarray]]:
        """Minus the log posterior, and the weights of the least squares that touch it here.

        Each test's own size of error is unknown, so what counts is the ratio by which its misfit falls.
        """
        *tests, known = residuals
        cost, weights = self._prior(unknowns)[0], []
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
            if k not in SHAPE_OF or unknowns[SHAPE_OF[k]]:
                nudge = self.nudges[k] * (1 if unknowns[k] + self.nudges[k] < self.bounds[1][k] else -1)
                nudged = unknowns + nudge * (np.arange(len(unknowns)) == k)
                slopes[:, k] = (np.concatenate(self.residuals(nudged)) - base) / nudge

        def fit(kinds: frozenset[str], damping: float = 0.0) -> Fitted:
            moving, x = self.free(kinds), unknowns.copy()
            for _ in range(6):
                now = base + slopes @ (x - unknowns)
                weighted = slopes.T * np.concatenate(self._cost(x, np.split(now, cuts))[1])
                precisions = self._prior(x)[1]
                gradient, normal = (
                    weighted @ now + (x - self.centre) * precisions,
                    weighted @ slopes + np.diag(precisions),
                )
                stiffness = damping * (np.diag(normal) + 10 * precisions)
                gradient, normal = gradient + stiffness * (x - unknowns), normal + np.diag(stiffness)
                inside = [k for k in moving if x[k] != self.bounds[int(gradient[k] < 0)][k]]
                x[inside] -= np.linalg.solve(normal[np.ix_(inside, inside)], gradient[inside])
                x = np.clip(x, *self.bounds)
            return self._fitted(x, np.split(base + slopes @ (x - unknowns), cuts), kinds)

        return fit

    def free(self, kinds: frozenset[str]) -> list[int]:
        """The unknowns of those groups, and the materials'."""
        groups = enumerate(each.group for each in UNKNOWNS.values())
        return [k for k, group in groups if group in kinds and k not in self.fixed] + self.always + self.materials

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
