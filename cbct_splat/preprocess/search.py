"""Which alignment the opposite rays favour, whether they do so clearly, and whether any fits at all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cbct_splat.preprocess.opposite_rays import GROUPS, Band, Turn, disagreement_by_shift
from cbct_splat.preprocess.registration import DRIFT, ROLL, SHIFT, Match, register, rolled_start

PAIRS = 3000
LEAST_OVERLAP, LEAST_OVERLAP_PX = 0.05, 4  # from a new axis to the detector's nearer edge; the first is of the width
MOST_VALLEYS, RIVAL_COST = 3, 3  # valleys are tried up to this many times the cost of the lowest
ROUND = 8  # a round sample's views differ by under this many times the misfit: noise alone makes it up to 4
DECISIVE = 4  # a cost this many times lower needs that many times fewer standard errors
CLEAR, LIKELY = 1.0, 0.6
RELATED = 0.4  # with a larger disagreement, the two ends do not show the same thing
# A new shift or roll must move the image's edge so far, lower the misfit by this share, and stand out by so many
# standard errors.
LEAST_MOVES_PX, LEAST_GAIN, LEAST_SIGMAS = (0.15, 0.4), 0.1, 5
# Opposite rays contradict the geometry if a third of their misfit is unexplained, and it is this share of that between
# unrelated views. Under the last, a share of the sample's whole contrast, the volume does not suffer.
UNEXPLAINED, CONTRADICTION, HARMLESS = 1 / 3, 0.25, 0.002


class Candidate(NamedTuple):
    turn: Turn
    match: Match

    @property
    def shift(self) -> float:
        return float(self.match.pose[SHIFT])

    @property
    def cost(self) -> float:
        """Agreement counts for less the fewer columns it covers: any wall or wire is symmetric about itself."""
        return self.match.disagreement / max(float(self.turn.overlap(self.shift)), 1)

    def lead(self, other: Candidate) -> float:
        """`CLEAR` or more if this one is surely the better, and `LIKELY` or more if it may well be.

        A large factor needs few of the groups to show it, as when one bead tells the two apart, and a small one
        needs all. It counts only if it is large against what this one leaves unexplained.
        """
        ours, theirs = (each.match.misfits * each.cost / each.match.misfit for each in (self, other))
        factor, floor = theirs.mean() / ours.mean(), 0.1 * ours.mean()
        if factor - 1 < max(LEAST_GAIN, 2 * self.match.unexplained) or self.match.disagreement > RELATED:
            return 0.0
        logs = np.log((theirs + floor) / (ours + floor))
        sigmas = logs.mean() * GROUPS**0.5 / (logs.std(ddof=1) + 1e-9)
        return float(sigmas * min(factor, DECISIVE) / LEAST_SIGMAS)


@dataclass(frozen=True, eq=False)
class Search:
    """In one band, for the `free` parts of a pose. The others stay as `stated`."""

    band: Band
    stated: np.ndarray
    free: np.ndarray

    def refined(self, turn: Turn, start: np.ndarray) -> Candidate | None:
        reach = max(float(turn.overlap(start[SHIFT])), 1) + 2 * self.band.step[1]
        match = register(turn, self.band, turn.pairs(self.band, reach, PAIRS), start, self.free)
        return Candidate(turn, match) if match else None

    def holding(self, *parts: int) -> Search:
        return replace(self, free=self.free & ~np.isin(np.arange(len(self.free)), parts))

    def is_near(self, shift: float, other: float) -> bool:
        return bool(abs(shift - other) <= self.band.step[1])

    def candidates(self, turns: list[Turn]) -> list[Candidate]:
        """The first has the first turn, and its axis at or near the stated one. Empty if that has no opposite rays."""
        valleys = [self._valleys(turn) if self.free[SHIFT] else [(0.0, self.stated[SHIFT])] for turn in turns]
        highest = RIVAL_COST * min((cost for each in valleys for cost, _ in each), default=0)
        starts = [
            (turn, shift)
            for turn, each in zip(turns, valleys, strict=True)
            for cost, shift in each[:MOST_VALLEYS]
            if cost <= highest
        ]
        found = [each for turn, shift in starts if (each := self.refined(turn, self._start(turn, shift)))]
        home = [each for each in found if each.turn is turns[0] and self.is_near(each.shift, self.stated[SHIFT])]
        first = home[0] if home else self.holding(SHIFT, ROLL, DRIFT).refined(turns[0], self.stated)
        return [first, *(each for each in found if each is not first)] if first else []

    def _start(self, turn: Turn, shift: float) -> np.ndarray:
        start = np.r_[shift, self.stated[1:]]
        if not self.free[ROLL]:
            return start
        rolled = rolled_start(
            turn, self.band, turn.pairs(self.band, max(float(turn.overlap(shift)), 1), PAIRS // 6), start
        )
        return np.where(self.free, rolled, start)

    def _valleys(self, turn: Turn) -> list[tuple[float, float]]:
        """The cost and the shift wherever the rays agree better than to either side, the lowest first."""
        width, step = turn.shape[1], self.band.step[1]
        steps = range(int(-turn.centre[1] / step), int((width - turn.centre[1]) / step) + 1)
        shifts, pairs = step * np.array(steps), turn.pairs(self.band, width / 2, PAIRS // 2)
        curve = disagreement_by_shift(self.band, pairs, turn.moved(pairs, 0, self.stated[ROLL]), steps)
        overlap = turn.overlap(shifts)
        allowed = (overlap >= max(LEAST_OVERLAP * width, LEAST_OVERLAP_PX)) | (np.abs(shifts) <= step)
        around = np.pad(curve, 1, mode="edge")
        lowest = allowed & (curve < around[:-2]) & (curve <= around[2:]) & (curve < 0.8)
        # Whole pixels miss a valley's floor by up to a quarter of the rise to its sides.
        floors = curve + (np.minimum(around[:-2] + around[2:], 2) / 2 - np.minimum(curve, 1)) / 4
        return sorted(zip((floors / np.maximum(overlap, 1))[lowest], shifts[lowest], strict=True))

    def choice(self, found: list[Candidate]) -> tuple[Candidate, Candidate | None]:
        """The least change that no other clearly beats, and an axis elsewhere that may be right instead."""
        home, lowest = found[0], min(found, key=lambda each: each.cost)
        if lowest.lead(home) < CLEAR:
            best, rivals = home, [each for each in found if each.lead(home) >= LIKELY]
        else:
            left = [each for each in found[1:] if lowest.lead(each) < CLEAR]
            likeliest = min(left, key=lambda each: (each.turn is not home.turn, each.cost))
            alike = [each for each in left if each.turn is likeliest.turn and likeliest.lead(each) <= 0]
            best = min(alike, key=lambda each: abs(each.shift - home.shift))
            rivals = [each for each in left if best.lead(each) < LIKELY]
        elsewhere = [each for each in rivals if not self.is_near(each.shift, best.shift)]
        return best, min(
            elsewhere, key=lambda each: (each.turn is not best.turn, abs(each.shift - home.shift)), default=None
        )

    def settled(self, found: Candidate, finer: Band | None) -> np.ndarray:
        """The pose, sharpened in `finer`. A part that neither band clearly moves is as stated."""
        search, pose, matches = self, found.match.pose.copy(), [found.match]
        for part in (ROLL, SHIFT):
            for band in [self.band, finer][len(matches) :]:
                if band and (again := replace(search, band=band).refined(found.turn, pose)):
                    matches.append(again.match)
                    pose = again.match.pose.copy()
            is_slight = abs(pose[part] - self.stated[part]) * found.turn.levers[part] < LEAST_MOVES_PX[part]
            if is_slight or not any(_is_clear(each, part, self.stated) for each in matches):
                search, pose[part] = search.holding(part), self.stated[part]
                matches = matches if is_slight else []
        return pose

    def is_round(self, found: Candidate) -> bool:
        """Whether the sample looks the same from every side, as far as the noise lets one tell."""
        return self.band.variation < ROUND * found.match.misfit

    def is_contradicted(self, found: Candidate) -> bool:
        """The rays must also disagree without the mean view and each view's mean, which hold rings and flicker."""
        if found.match.unexplained < UNEXPLAINED or found.match.disagreement < HARMLESS:
            return False
        images = self.band.images - self.band.images.mean(axis=0)
        moving = replace(
            self, band=replace(self.band, images=images - images.mean(axis=(1, 2), keepdims=True))
        ).holding(SHIFT, ROLL, DRIFT)
        return all(
            each is not None
            and each.match.unexplained > UNEXPLAINED
            and each.match.misfit > CONTRADICTION * band.variation
            for each, band in ((found, self.band), (moving.refined(found.turn, found.match.pose), moving.band))
        )


def _is_clear(match: Match, part: int, stated: np.ndarray) -> bool:
    change = abs(match.pose[part] - stated[part])
    return bool(
        match.disagreement < RELATED
        and change > LEAST_SIGMAS * match.errors[part]
        and change**2 * match.curvatures[part] > max(LEAST_GAIN, match.unexplained / 2)
    )


class Verdict(NamedTuple):
    pose: np.ndarray
    best: Candidate
    rival: Candidate | None  # it fits about as well, and gives another volume
    is_contradicted: bool


def verdict(central: Search, turns: list[Turn], finer: Band | None, tall: Callable[[], Band] | None) -> Verdict | None:
    """None without opposite rays. The `tall` band is read only if the central one leaves something open."""
    search, found = central, central.candidates(turns)
    is_blank = all(each.match.disagreement > RELATED and each.match.unexplained < UNEXPLAINED for each in found)
    if tall and found and is_blank:
        search, finer = replace(central, band=tall()).holding(ROLL, DRIFT), None
        found = search.candidates(turns)
    if not found:
        return None
    best, rival = search.choice(found)
    is_contradicted = search.is_contradicted(best)

    twins = [each for each in found if each.turn is not best.turn and search.is_near(each.shift, best.shift)]
    if twins and not is_contradicted:
        twin = min(twins, key=lambda each: each.cost)
        best, twin = (best, twin) if best.turn is turns[0] else (twin, best)
        lead, is_round = twin.lead(best) - best.lead(twin), search.is_round(best)
        if tall and -CLEAR < lead < CLEAR * (1 + is_round):
            # A sample that is round in the orbit's plane shows the direction only above and below it.
            whole = replace(search, band=tall()).holding(SHIFT, DRIFT)
            ours, theirs = (whole.refined(each.turn, best.match.pose) for each in (best, twin))
            if ours and theirs:
                lower = min(ours, theirs, key=lambda each: each.cost)
                lead, is_round = max(lead, theirs.lead(ours)) - ours.lead(theirs), is_round and whole.is_round(lower)
                is_contradicted = lower.match.disagreement > CONTRADICTION and whole.is_contradicted(lower)
        if lead >= CLEAR * (1 + is_round):  # on a round sample, only noise is likely to lean either way
            best = twin
        elif lead >= LIKELY and not is_round:
            rival = rival or twin
    return Verdict(search.settled(best, finer), best, rival, is_contradicted)
