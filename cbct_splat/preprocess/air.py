"""What air reads. A wrong level adds a constant to every ray, which a polychromatic model takes for matter.

Air is a plateau at the bright end of a view's values that reaches a side of the detector and is level there. A sample
that is wider than the detector goes on thinning towards the sides instead.
"""

from __future__ import annotations

import numpy as np

from cbct_splat.arrays import Array
from cbct_splat.errors import InputError
from cbct_splat.preprocess.cells import OPAQUE, Cells

LEAST_WIDTH = 0.01  # of the plateau, in -log T
SHADING = 0.05  # of the level: the plateau's width in images without flats, whose air is uneven
LEAST_VIEWS = 0.1  # the share that must show air
LEAST_SIDE = 0.03  # the share of the sides that must be air in such a view
LEAST_CELLS = 3  # of level air: fewer are so by chance
LEAST_LEVEL = 2e-3  # or drift: less does no harm
SOME_VIEWS = 64  # are enough for what holds for the whole scan
OUTLYING = 5.0  # times the median deviation: a cell this far off is not air
MEDIAN_ERROR = 1.86  # of the median of n values, times the root of n, for each unit of their median deviation
# How much darker than at the side air may be on the axis, if its slope went on. Of the level, this is what a cylinder
# six times as wide as the detector shows. Of the shadow, it is the glare that the shadow takes from the air beside it.
SLOPE_OF_LEVEL, SLOPE_OF_SHADOW, MOST_GLARE = 0.03, 0.1, 0.08


def _refuse_transmissions(cells: Cells) -> None:
    values, first = cells.values, cells.values[0]
    highest = cells.ranked(0.99)[0]
    if (
        np.abs(highest - 1).max() < 0.03
        and (values > highest[:, None, None] - 0.03).mean() > 0.05
        and values.min() >= 0
        and first[:, 0].mean() + first[:, -1].mean() > 2.04 * first.mean()
    ):
        raise InputError("air reads 1 and the object less, so these are transmissions I / I0: give -log(I / I0)")


def _slope(values: np.ndarray, plateau: np.ndarray) -> tuple[float, float]:
    """How much the plateau would rise from the detector's sides to its middle, and the error of that."""
    width = values.shape[2]
    reach = max(width // 4, 2)
    values, plateau = (
        np.concatenate([each[..., : reach + 1], each[..., ::-1][..., : reach + 1]], axis=1)
        for each in (values, plateau)
    )
    runs = np.logical_and.accumulate(plateau, axis=2).sum(axis=2)
    lengths = runs.reshape(len(runs), 2, -1).mean(axis=(0, 2))
    runs *= np.repeat(lengths > lengths.max() / 2, runs.shape[1] // 2)  # the sample may all but fill one side
    span = max(int(np.median(runs[runs > 0])) // 2, 1)
    sides = runs > (span if span > 2 else 0)  # a short run is level by chance in some rows, so there all rows count
    if span * sides.any(axis=0).sum() < LEAST_CELLS:
        return np.inf, 0.0
    steps = np.arange(span + 1) - span / 2
    rises = np.where(sides, values[..., : span + 1] @ steps / (steps @ steps), np.nan)[:, sides.any(axis=0)]
    slopes = np.nanmedian(rises, axis=0) * width / 2  # of each row, on each side
    slope = float(np.median(slopes))
    return slope, MEDIAN_ERROR * float(np.median(np.abs(slopes - slope))) / len(slopes) ** 0.5


def _is_drift(values: np.ndarray, levels: np.ndarray) -> bool:
    """Whether the whole picture moves with the levels. The face of a wide plate is level too, and gives way to air."""
    steps = np.diff(levels)
    jumps = np.flatnonzero(np.abs(steps) > max(2 * LEAST_WIDTH, 0.3 * np.ptp(levels)))
    if len(jumps) and np.median(np.median(values[jumps + 1] - values[jumps], axis=(1, 2)) / steps[jumps]) < 0.5:
        return False
    shadows, levels = values.mean(axis=(1, 2)) - levels, levels - levels.mean()
    together = -float(np.mean(shadows * levels))
    return together <= max(0.5 * levels.var(), 0.7 * levels.std() * shadows.std())


def _mean(values: np.ndarray, chosen: np.ndarray, axis: int) -> np.ndarray:
    return (values * chosen).sum(axis, keepdims=True) / np.maximum(chosen.sum(axis, np.float32, keepdims=True), 1)


def _plateau_levels(values: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, float]:
    """For each view, the level of the cells that read as its `sides` do, which are NaN off the air. And its error.

    Each cell is compared with itself: where air is uneven, the level must not follow the shadow that covers a part.
    """
    values, middles = values.reshape(len(values), -1), np.nanmedian(sides, axis=1, keepdims=True)
    deviation = float(np.nanmedian(np.abs(sides - middles)))
    air, levels = np.abs(values - middles) <= OUTLYING * deviation + LEAST_LEVEL, middles
    few = slice(None, None, len(values) // SOME_VIEWS + 1)
    inner = float(np.median((values[few] - middles[few])[air[few]])) if air[few].any() else 0.0
    for _ in range(3 if middles.std() > LEAST_LEVEL and air.any() else 0):
        off = values - levels - _mean(values - levels, air, 0)
        air &= np.abs(off) <= OUTLYING * np.median(np.abs(off[air]))
        levels = levels + _mean(off, air, 1)
    error = MEDIAN_ERROR * deviation / max(np.median(air.sum(axis=1)), 1) ** 0.5
    return (levels + np.mean(middles - levels) + inner)[:, 0].astype(float), error


def seen_air(cells: Cells) -> np.ndarray | None:
    """The -log T of air in each view: zeros if it reads zero already, and None if no air is in sight."""
    _refuse_transmissions(cells)
    values, count = cells.values, len(cells.values)
    if values.shape[2] < LEAST_CELLS:
        return None
    lowest, highest = cells.ranked(0.01, 1)
    width = np.maximum(5 * cells.noise * np.exp(np.minimum(lowest, 20) / 2), LEAST_WIDTH)
    plateau = values < (lowest + width + SHADING * np.abs(lowest))[:, None, None]
    at_sides = plateau[:, :, [0, -1]] & plateau[:, :, [1, -2]]
    seen = np.flatnonzero((at_sides.mean(axis=(1, 2)) > LEAST_SIDE) & (lowest < OPAQUE))
    if not len(seen) or np.median(highest - lowest - width) < 0:  # without a shadow, the plateau may be one
        return None
    sides = np.where(at_sides, values[:, :, [0, -1]], np.nan).reshape(count, -1)
    levels, error = _plateau_levels(values[seen], sides[seen])
    if len(seen) < LEAST_VIEWS * count:
        return None
    if not (drifts := levels.std() < max(4 * error, LEAST_WIDTH / 2) or _is_drift(values[seen], levels)):
        bare = levels <= np.quantile(levels, LEAST_VIEWS)
        seen, levels = seen[bare], levels[bare]

    few, typical = seen[:: len(seen) // SOME_VIEWS + 1], float(np.median(levels))
    slope, doubt = _slope(values[few], plateau[few])
    glare = min(SLOPE_OF_SHADOW * (float(values[few].mean()) - typical), MOST_GLARE)
    allowed = SLOPE_OF_LEVEL * abs(typical) + glare + min(2 * doubt, glare)
    if not drifts:  # in some views the plateau is the sample, so in these it may be too
        allowed = SLOPE_OF_LEVEL * abs(typical) - doubt
    if not -glare - doubt - 3 * (SHADING * abs(typical) + LEAST_WIDTH) < slope < allowed:
        return None
    if drifts and levels.std() > max(4 * error, LEAST_LEVEL):
        return np.interp(np.arange(count), seen, levels)
    return np.full(count, typical if abs(typical) > max(8 * error, LEAST_LEVEL) else 0.0)


def air_levels(projections: Array, noise: float, sideways: bool = False) -> np.ndarray:
    """The -log T of air in each view: zeros where none is in sight, or it reads zero already."""
    levels = seen_air(Cells.of(projections, noise, sideways))
    return np.zeros(len(projections)) if levels is None else levels
