"""The shift and the roll under which opposite rays agree best, and how well the rays pin them down."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from cbct_splat.preprocess.opposite_rays import GROUPS, LARGEST_ROLL, Band, Pairs, Turn

SHIFT, ROLL, DRIFT = range(3)  # the parts of a pose: columns, radians and rows
MOST_STEPS, LONGEST_STEP_PX, SETTLED_GAIN = 12, 1.5, 0.004
FINEST_PX = 0.02  # rays that agree as if they were this far apart agree fully
LARGEST_DRIFT = 0.05  # of the detector's width
# Of a slope's power, the rest being noise. Few views can hide what there is of the shift's.
LEAST_TRUE_SHARES = np.array([0.25, 1e-3, 1e-3])
TRIED_ROLLS, MUCH_BETTER = 8, 0.8
ALIASING_PX = 0.03  # by which pixels misplace the rim of a bead, on which that mimics a roll
LEAST_PAIRS = 4 * GROUPS
LEAST_VARIANCE = 1e-8  # of the root of the transmission: no scan is more consistent than this
MOST_WEIGHT = 20  # of one pair, over that of a usual one
# By how much the light may be off from side to side, and from start to end. On a plain sample, either mimics a shift.
FLAT_SLOPE, DIMMING = 0.01, 0.01


@dataclass(frozen=True, eq=False)
class Match:
    """How well a pose makes opposite rays agree. Misfits are mean squared differences."""

    pose: np.ndarray
    errors: np.ndarray  # the standard error of each part of the pose
    curvatures: np.ndarray  # the share by which the misfit grows for a squared unit of each, as the others give way
    misfits: np.ndarray  # between the two ends, in each group of pairs
    unrelated: float  # the misfit between any two rays
    neighbouring: float  # and between neighbouring views, which holds the noise and what interpolation misses

    @property
    def misfit(self) -> float:
        return float(self.misfits.mean())

    @property
    def disagreement(self) -> float:
        """0 if the ends read alike, and 1 if they have nothing in common."""
        return self.misfit / self.unrelated

    @property
    def unexplained(self) -> float:
        """The share of the misfit that neither noise nor the step between views accounts for."""
        return max(1 - self.neighbouring / self.misfit, 0)


def register(turn: Turn, band: Band, pairs: Pairs, start: np.ndarray, free: np.ndarray) -> Match | None:
    """Gauss-Newton steps on the `free` parts of the pose. None if too few pairs fall on the detector."""
    pose, lever = start.astype(float), turn.levers / band.step[1]
    limits = np.array([np.inf, LARGEST_ROLL, LARGEST_DRIFT * turn.shape[1]])
    for _ in range(MOST_STEPS):
        if not (linearised := _linearised(turn, band, pairs, pose, free)):
            return None
        match, step, gain = linearised
        pose = pose + step / max(np.abs(step * lever).max() / LONGEST_STEP_PX, 1)
        pose = np.where(free, np.clip(pose, -limits, limits), pose)
        if gain < SETTLED_GAIN:
            break
    return replace(match, pose=pose)


def rolled_start(turn: Turn, band: Band, pairs: Pairs, start: np.ndarray) -> np.ndarray:
    """`start`, or the same axis with a much better roll: on fine detail, steps from afar would not reach it."""
    rolls = np.r_[start[ROLL], np.linspace(-LARGEST_ROLL, LARGEST_ROLL, TRIED_ROLLS)]
    shifts = start[SHIFT] - (rolls - start[ROLL]) * (turn.centre[0] - (turn.shape[0] - 1) / 2) / turn.aspect
    places = np.concatenate([turn.moved(pairs, *each) for each in zip(shifts, rolls, strict=True)], axis=2)
    values, seen = band.read(np.tile(pairs.views, len(rolls)), places)
    value, seen = values[0].reshape(3, len(rolls), -1).swapaxes(0, 1), seen.reshape(len(rolls), -1)
    # Each roll is held against the first, on the pairs that both see.
    squares, both = pairs.difference(value) ** 2, seen & seen[0]
    ratios = ((squares * both).sum(axis=1) + LEAST_VARIANCE) / (both @ squares[0] + LEAST_VARIANCE)
    best = np.argmin(np.where((ratios < MUCH_BETTER) & (2 * both.sum(axis=1) > seen[0].sum()), ratios, 1))
    return np.array([shifts[best], rolls[best], start[DRIFT]])


def _linearised(
    turn: Turn, band: Band, pairs: Pairs, pose: np.ndarray, free: np.ndarray
) -> tuple[Match, np.ndarray, float] | None:
    """The match at `pose`, the step from there, and the share of the misfit that it should remove."""
    (value, down, along), seen = band.read(pairs.views, turn.moved(pairs, *pose))
    if seen.sum() < LEAST_PAIRS:
        return None
    row, column = pairs.places[0], pairs.places[1] + pose[SHIFT]
    cos, sin = math.cos(pose[ROLL]), math.sin(pose[ROLL])
    down, along = cos * down + sin / turn.aspect * along, cos * along - sin * turn.aspect * down
    slopes = np.stack([along, along * row / turn.aspect - down * column * turn.aspect, down * pairs.times])[free]
    difference, common = pairs.difference(value), pairs.sum(value)

    # A sample off the axis looks taller from the nearer end, which must not pass for a roll.
    parallax = pairs.sum(down) * (row[0] + (turn.shape[0] - 1) / 2 - turn.centre[0]) * pairs.headings
    dimmed, sloped = (common * pairs.difference(each) / 4 for each in (pairs.times, column / turn.shape[1]))
    plain = _without(np.vstack([parallax, dimmed]), difference, seen)
    # Pairs count for less between two views, above all where those differ, and off the plane where the rows do.
    midway, stepped = pairs.between * (1 - pairs.between), (value[1] - value[2]) ** 2
    causes = [np.ones(len(seen)), midway, midway * stepped, pairs.tilts, (pairs.tilts * pairs.sum(down)) ** 2]
    weights = _weights(np.array(causes), plain**2, seen)
    residual, jacobian = (_without(parallax, each, weights) for each in (difference, pairs.difference(slopes)))

    normal = (jacobian * weights) @ jacobian.T
    scale = np.outer(*[np.sqrt(np.diag(normal)) + 1e-12] * 2)
    inverse = np.linalg.inv(normal / scale + 1e-6 * np.eye(len(normal))) / scale
    response = inverse @ (jacobian * weights)
    pulls = response * -residual
    # Motion and cone errors change with the direction, and a detector's flaws from patch to patch.
    scatter = np.maximum(
        _jackknife(pairs.groups, pulls, response * jacobian), _sums(pairs.patches, pulls).var(axis=1) * GROUPS
    )
    jagged = ALIASING_PX * band.step[0] * np.abs(response * pairs.sum(down) / 2)
    scatter += (_sums(pairs.patches, jagged) ** 2).sum(axis=1)
    variances = scatter + (response @ sloped * FLAT_SLOPE) ** 2 + (response @ dimmed * DIMMING) ** 2
    # The two ends are mirror images, so their slopes along the row cancel and those down it match. The rest is noise.
    stray_along, stray_down = pairs.sum(along), pairs.difference(down) / 2
    stray_roll = stray_along * row[0] / turn.aspect - stray_down * pairs.difference(column) * turn.aspect
    stray = np.stack([stray_along, stray_roll, stray_down * pairs.difference(pairs.times)])[free]
    true_share = np.clip(1 - (inverse @ stray) ** 2 @ weights / np.diag(inverse), LEAST_TRUE_SHARES[free], 1)

    least = LEAST_VARIANCE + np.mean((2 * FINEST_PX * band.step[1] * along[0, seen]) ** 2)
    total, (step, errors, curvatures) = weights @ (residual**2 + least), np.zeros((3, 3))
    step[free], errors[free] = pulls.sum(axis=1), np.sqrt(variances) / true_share
    curvatures[free] = true_share / np.diag(inverse) / total
    misfits = _sums(pairs.groups, seen * plain[None] ** 2)[0] * GROUPS / seen.sum()
    unrelated, neighbouring = float(common[seen].var()), float(stepped[seen].mean())
    match = Match(pose, errors, curvatures, misfits + least, unrelated + float(least), neighbouring + float(least))
    return match, step, step[free] @ normal @ step[free] / total


def _without(regressors: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What weighted least squares on `regressors` leaves of each of `rows`."""
    weighted = regressors * weights
    return rows - np.linalg.lstsq(weighted @ regressors.T, weighted @ rows.T, rcond=1e-9)[0].T @ regressors


def _weights(causes: np.ndarray, squares: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """One over the variance that each pair's `causes` lead one to expect, as fitted to the `squares`."""
    scale = np.linalg.norm(causes, axis=1) + 1e-30
    expected = nnls((causes / scale[:, None]).T[seen], squares[seen])[0] / scale @ causes
    return seen / (expected + squares[seen].mean() / MOST_WEIGHT + LEAST_VARIANCE)


def _sums(groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """From (row, pair) to (row, group)."""
    return np.array([np.bincount(groups, row, GROUPS) for row in rows]).reshape(-1, GROUPS)


def _jackknife(groups: np.ndarray, pulls: np.ndarray, leverages: np.ndarray) -> np.ndarray:
    """The variance of each row's sum of `pulls`, from leaving out one group at a time."""
    pull, leverage = _sums(groups, pulls), _sums(groups, leverages)
    moves = (pull - leverage * pull.sum(axis=1, keepdims=True)) / np.maximum(1 - leverage, 0.01)
    return (moves**2).sum(axis=1)
