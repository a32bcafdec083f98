"""The uneven gains that make rings: of single pixels, of whole columns and of whole rows.

A sample that is round about the axis also leaves the same fine pattern in every view. So each kind of unevenness is
measured in the air beside the sample, or else must have no mirror image across the axis. No more than that is taken.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from cbct_splat.arrays import Array, filters, namespace, to_host
from cbct_splat.preprocess.symmetry import mirror_column, mirror_correlations

FIRST_VIEWS, MOST_VIEWS, GROUPS = 32, 192, 12  # to look for a pattern, to solve for it, and the means of those
FIRST_PIXELS = 2**23  # of small views, the first look takes as many as hold this
LEAST_VIEWS, LEAST_WIDTH = 8, 16
LEAST_SPREAD = 5e-4  # in -log T: weaker rings do not show
CLEAR = 2.3  # times the noise of the mean view: a weaker pattern cannot be taken out without putting noise in
CHANCE = 6.0  # times the noise, over the fourth root of the count: what two medians of noise never differ by
MIRRORED = 0.3  # the correlation from which a pattern may be the sample's
SPECK = 2.5  # times the spread: how far a pixel must stand out from its neighbours to be mended on its own
DOUBT = 0.5  # how far the sample moves the shared curvature, for each unit of its spread over the quiet views
MOST_WEIGHT, STEPS = 60.0, 50  # of the curvature against the pattern's size, and the solver's steps that this needs
MAD = 1.4826  # the standard deviation of normal noise, for each unit of its median size


class _Spreads(NamedTuple):
    pixels: float
    columns: float
    rows: float


def _group_means(projections: Array, views: np.ndarray, groups: int, sideways: bool) -> list[Array]:
    """The upright means of so many runs of `views`."""
    xp, step, means = namespace(projections), getattr(projections, "readers", FIRST_VIEWS // 2), []
    for run in np.array_split(views, min(groups, len(views))):
        parts = (xp.asarray(projections[run[start : start + step]], np.float32) for start in range(0, len(run), step))
        total: Array = sum(part.sum(axis=0) for part in parts)
        means.append(xp.ascontiguousarray(total.T if sideways else total) / len(run))
    return means


def _side_air(mean: np.ndarray) -> np.ndarray:
    """The pixels from each side of the detector up to the sample's shadow."""
    smooth = ndimage.uniform_filter(mean, (5, 3), mode="nearest")
    low, high = np.quantile(smooth.ravel()[:: smooth.size // 20_000 | 1], [0.02, 0.98])
    bright = smooth < low + min(0.1 * (high - low), 0.15)
    return np.logical_and.accumulate(bright, axis=1) | np.logical_and.accumulate(bright[:, ::-1], axis=1)[:, ::-1]


def _clear_spread(halves: np.ndarray, air: np.ndarray, noise_left: float, may_be_mirrored: bool = True) -> float:
    """The size of what two `halves` of the scan share in differences of unit gain, or zero if that is not clear."""
    shared, own = (halves[0] + halves[1]) / 2, (halves[0] - halves[1]) / 2
    if not (in_air := air.sum() >= LEAST_WIDTH) and not may_be_mirrored:
        return 0.0
    samples = [each[air] if in_air else each.ravel() for each in (shared, own)]
    both, noise = (MAD * float(np.median(np.abs(each[:: each.size // 50_000 | 1]))) for each in samples)
    spread = max(both**2 - noise**2, 0) ** 0.5
    if spread < max(CLEAR * noise_left * noise, CHANCE * noise / samples[0].size ** 0.25, LEAST_SPREAD):
        return 0.0
    if in_air and len(shared) == 1:
        return spread
    some = shared[:: len(shared) // 128 + 1].clip(-2 * both, 2 * both)
    return spread if np.abs(mirror_correlations(some)[1]).max() < MIRRORED else 0.0


def _spreads(halves: np.ndarray, air: np.ndarray, noise_left: float) -> _Spreads:
    """`noise_left` is the noise of the mean that is solved for, against that of these two."""
    pixels = rows = 0.0
    if halves.shape[1] >= LEAST_WIDTH // 2:  # a mixed difference is blind to what is even along the axis or across it
        mixed = np.diff(np.diff(halves, 2, axis=1), 2, axis=2) / 6
        pixels = _clear_spread(mixed, air[2:, 2:] & air[:-2, :-2] & air[2:, :-2] & air[:-2, 2:], noise_left)

    def of_lines(halves: np.ndarray, air: np.ndarray, across_axis: bool) -> float:
        rough = np.diff(halves, 4, axis=2) / 70**0.5  # a fourth difference, to which a smooth shadow adds little
        air = air[:, 4:] & air[:, 2:-2] & air[:, :-4]
        counts = air.sum(axis=0)
        in_air = counts >= min(len(air), 4)
        if in_air.sum() >= LEAST_WIDTH:
            lines, count = (rough * air).sum(axis=1) / np.maximum(counts, 1), np.median(counts[in_air])
        else:
            lines, count = np.median(rough[:, :: len(air) // 64 + 1], axis=1), min(len(air), 32) / 1.6
        spread = _clear_spread(lines[:, None], in_air[None], noise_left, across_axis)
        return spread if spread > 2 * pixels / count**0.5 else 0.0

    if halves.shape[1] >= LEAST_WIDTH:
        rows = of_lines(halves.transpose(0, 2, 1), air.T, False)
    return _Spreads(pixels, of_lines(halves, air, True), rows)


def _curvature(image: Array, axis: int) -> Array:
    """Second differences with level ends, which makes the operator its own adjoint."""
    out = namespace(image).zeros_like(image)
    earlier, later = ((*[slice(None)] * axis, part) for part in (slice(None, -1), slice(1, None)))
    steps = image[later] - image[earlier]
    out[earlier] = steps
    out[later] -= steps
    return out


def _shared_curvature(means: Sequence[Array], axis: int, spread: float) -> tuple[Array, Array]:
    """And its variance. The sample's edges move, so each pixel is judged by the views in which it is quiet."""
    smooth = filters(means[0]).uniform_filter
    shared = _curvature(sum(means) / len(means), axis)
    for _ in range(2):
        total = quiet = 0
        for mean in means:
            own = _curvature(mean, axis)
            weight = 1 / (abs(smooth((own - shared) ** 2, 3)) + (0.1 * spread) ** 2)
            total, quiet = total + weight * own, quiet + weight
        shared = total / quiet
    return shared, DOUBT**2 * len(means) / quiet


def _solved(curvatures: dict[int, tuple[Array, Array]], spread: float) -> Array:
    """The white pattern of that `spread` which best explains the shared curvature along each axis.

    Where there is more curvature than such a pattern has, or it runs on along a line, it is the sample's.
    """
    weights = {}
    for axis, (shared, variance) in curvatures.items():
        xp, smooth = namespace(shared), filters(shared).uniform_filter
        length = min(shared.shape[1 - axis], 9)
        lines = smooth(shared, (length, 1) if axis else (1, length))
        expected = 6 * spread**2
        sample = xp.maximum(smooth(shared**2, 3) - 4 * expected, smooth(lines**2, 3) - 4 * expected / length)
        sample = filters(shared).maximum_filter(xp.maximum(sample, 0), 3)
        weights[axis] = 1 / ((variance + 10 * sample) / spread**2 + 1 / MOST_WEIGHT)

    # Conjugate gradients, on the array's own device.
    residual: Array = sum(_curvature(weights[axis] * shared, axis) for axis, (shared, _) in curvatures.items())
    step, pattern, size = residual, xp.zeros_like(residual), (residual**2).sum()
    for _ in range(STEPS):
        bent = step + sum(_curvature(weight * _curvature(step, axis), axis) for axis, weight in weights.items())
        pace = size / ((step * bent).sum() + 1e-30)
        pattern, residual = pattern + pace * step, residual - pace * bent
        before, size = size, (residual**2).sum()
        step = residual + size / (before + 1e-30) * step
    return pattern


def _line_pattern(shared: Array, variance: Array, air: np.ndarray, axis: int, spread: float, pixels: float) -> Array:
    """The offsets of whole lines, from the curvature across them where the sample adds least."""
    xp, across = namespace(shared), 1 - axis
    air = ndimage.minimum_filter1d(air, 3, axis)
    # A column may be judged behind the sample, but a row there shows all that lies in one plane.
    usable = air | (air.sum(axis=0) < 2) if axis else air + 1e-9
    mean, first = 0, xp.asarray(usable, np.float32) / (variance + 6 * pixels**2)
    for scale in (0, 1 / 16, 1 / 4):  # each round cares less for what lies far from the mean
        weights = first / (1 + scale * first * (shared - mean) ** 2)
        total = weights.sum(axis=across, keepdims=True)
        mean = (weights * shared).sum(axis=across, keepdims=True) / total
    return _solved({axis: (mean, shared.shape[across] ** 0.5 / total)}, spread)


def _specks(means: Sequence[Array], spread: float) -> Array:
    """The offsets of single pixels far outside the `spread` of the rest, which the solver would take for the sample."""
    xp = namespace(means[0])
    lowest, highest = (xp.full(means[0].shape, sign * np.inf, np.float32) for sign in (1, -1))
    for mean in means:
        for axis in (0, 1):
            excess = _curvature(mean, axis) / -2
            lowest, highest = xp.minimum(lowest, excess), xp.maximum(highest, excess)
    least = xp.maximum(lowest, 0) + xp.minimum(highest, 0)  # what stands out both ways, and in all views
    off_axis = np.abs(np.arange(least.shape[1]) - mirror_column(to_host(sum(means)))) > 1.5  # where a bead would
    return least * (abs(least) > SPECK * spread) * xp.asarray(off_axis)


def ring_pattern(projections: Array, views: np.ndarray, sideways: bool) -> np.ndarray:
    """Each pixel's own offset, (row, column): zeros unless these `views` clearly share a pattern of the detector's."""
    nothing = np.zeros(projections.shape[1:], np.float32)
    if len(views) < LEAST_VIEWS or nothing.shape[not sideways] < LEAST_WIDTH:
        return nothing
    counts = int(np.clip(FIRST_PIXELS // nothing.size, FIRST_VIEWS, MOST_VIEWS)), MOST_VIEWS
    first, most = (views[:: -(-len(views) // count)] for count in counts)
    halves = np.stack([to_host(half) for half in _group_means(projections, first, 2, sideways)])
    air = _side_air(halves.mean(axis=0))
    if not any(spreads := _spreads(halves, air, (len(first) / len(most)) ** 0.5)):
        return nothing
    del halves
    means = _group_means(projections, most, GROUPS, sideways)
    pattern = _specks(means, spreads.pixels) if spreads.pixels else namespace(projections).zeros_like(means[0])
    for mean in means:
        mean -= pattern
    axes = (0, 1) if spreads.pixels or spreads.rows else (1,)
    curvatures = {axis: _shared_curvature(means, axis, max(spreads)) for axis in axes}
    del means
    for axis, spread in ((1, spreads.columns), (0, spreads.rows)):
        if spread:
            shared, variance = curvatures[axis]
            lines = _line_pattern(shared, variance, air, axis, spread, spreads.pixels)
            pattern, curvatures[axis] = pattern + lines, (shared - _curvature(lines, axis), variance)
    pattern = to_host(pattern + _solved(curvatures, spreads.pixels) if spreads.pixels else pattern)
    return np.ascontiguousarray(pattern.T if sideways else pattern) if pattern.std() > LEAST_SPREAD else nothing
