"""The detector's noise, with its correlation between pixels, and the level at which rays starve."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from scipy.special import ndtr

from cbct_splat.arrays import Array, to_host
from cbct_splat.scanner.scan import Scan

LEAST_NOISE = 3e-4  # no model is better than this, even on data without noise
LEAST_CEILING = 1.0  # no detector clips with a third of the light left
FEWEST_PHOTONS = 4  # under this the logarithm of a count says little
SAMPLE_PIXELS = 2**19  # enough for the noise to 1%
QUIET_SHARE = 0.3  # of the pixels, those with the least structure around them, show the correlation
LEAST_CORRELATION = 0.08  # the sample's own texture gives up to this much
WIDEST_SPREAD = 1.5  # pixels: beyond this the correlation of neighbours hardly grows, so it cannot tell the width
PIECE, FEWEST_PIECES = 6, 1000  # pixels of a row; so many such pieces give a correlation to 0.05
WHOLE_ERROR = 1.2  # the factor by which a spread's whole width may be measured too low
LONGEST_TAIL = 1.5  # a spread's whole width over its core's. An exponential one has 1.4, and texture would add more
FOLLOWING = 0.03  # of its own swing between views: noise never keeps a pixel this close to its neighbours
LAGS = np.arange(8)


def _sample(scan: Scan) -> np.ndarray:
    return to_host(scan.sample(int(np.clip(SAMPLE_PIXELS / math.prod(scan.geometry.detector_shape), 2, 16))))


def _deviation(values: np.ndarray) -> float:
    """The standard deviation of normal values about zero, from their median, which edges hardly move."""
    return 1.4826 * float(np.median(np.abs(values[:: len(values) // 100_000 + 1]))) if len(values) else 0.0


def _correlations(spread_px: float) -> np.ndarray:
    """At each of `LAGS`, of white noise that is blurred by a Gaussian and then summed over pixels."""
    width = max(math.sqrt(2) * spread_px, 1e-6)
    x = np.arange(-1, len(LAGS) + 1) / width
    covariances = np.diff(x * ndtr(x) + np.exp(-x * x / 2) / math.sqrt(2 * math.pi), 2)
    return covariances / covariances[0]


def roughness(scan: Scan) -> float:
    """The white noise in air that would differ as much from one pixel to the next. Rings and texture add to it."""
    values = _sample(scan) if scan.geometry.detector_shape[0] > 1 else to_host(scan.projections).swapaxes(0, 1)
    values = values.astype(np.float32, copy=False)
    rough = np.diff(np.diff(values, axis=1), axis=2) / 2 * np.exp(-values[:, 1:, 1:] / 2)
    return min(max(_deviation(rough[rough != 0]), LEAST_NOISE), 1.0)


def _is_mended(runs: np.ndarray) -> np.ndarray:
    """The pixels, (row, column), that only follow those beside them, as a copy or an interpolation does."""
    swings = runs - runs.mean(axis=1, keepdims=True)
    least, mended = FOLLOWING * np.abs(swings).max(axis=(0, 1)), np.zeros(runs.shape[2:], bool)
    for order, inner in ((1, slice(1, None)), (2, slice(1, -1))):
        mended[:, inner] |= np.abs(np.diff(swings, order, axis=3)).max(axis=(0, 1)) < least[:, inner]
    return mended


def _quiet_rows(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The noise of short pieces of rows, (piece, `PIECE`), from `runs` of three views: (run, view, row, column).

    Second differences between views remove the rings and most of the object. In the second array, those between rows
    remove the rest. Neither changes the correlation along the rows much. Clipped and mended pixels
    are left out.
    """
    smooth = ndimage.uniform_filter(runs.mean(axis=1), (1, 3, 3))
    structure = sum(np.gradient(smooth, axis=axis) ** 2 for axis in (1, 2) if smooth.shape[axis] > 1)
    structure = ndimage.maximum_filter(structure * np.exp(-smooth), (1, 3, PIECE + 2))
    plain = np.diff(runs, 2, axis=1)[:, 0] * np.exp(-smooth / 2) / math.sqrt(6)
    clean = ndimage.correlate1d(plain, [1, -2, 1], 1, mode="wrap") if plain.shape[1] >= 3 else plain
    plain, clean, structure = (sliding_window_view(each, PIECE, 2) for each in (plain, clean, structure))
    quiet, structure = (plain != 0).all(axis=3), structure[..., PIECE // 2]
    quiet &= ~sliding_window_view(_is_mended(runs), PIECE, 1).any(axis=2)
    quiet &= structure <= np.quantile(structure[quiet], QUIET_SHARE) if quiet.any() else False
    return plain[quiet], clean[quiet]


def _core_spread(clean: np.ndarray) -> float:
    """The Gaussian spread that would correlate neighbours as much, or 0 if they are not clearly so."""
    common, apart = (_deviation(clean[:, 0] + sign * clean[:, 1]) ** 2 for sign in (1, -1))
    correlation, widths = (common - apart) / (common + apart + 1e-30), np.linspace(0, WIDEST_SPREAD, 64)
    clear = correlation > LEAST_CORRELATION + 3 / math.sqrt(len(clean))
    return float(np.interp(correlation, [_correlations(each)[1] for each in widths], widths)) * clear


def _whole_spread(plain: np.ndarray) -> float:
    """The spread's standard deviation, tails included, from the second moment of the correlation."""
    apart = np.array([_deviation(plain[:, lag] - plain[:, 0]) ** 2 for lag in range(1, PIECE)])
    near, next_ = 1 - apart[:2] / (apart[-2:].mean() + 1e-30)
    return math.sqrt(max((near + 4 * next_) / max(1 + 2 * (near + next_), 1) - 1 / 12, 0))


@dataclass(frozen=True)
class Noise:
    """`pixel` is the standard deviation of one pixel's -log T in air. Behind the object it is exp(-log T / 2) times so.

    `spread_px` is the width over which the scintillator spreads each photon's light, which correlates neighbours.
    `axes` counts the detector's axes that are more than a pixel long.
    """

    pixel: float
    spread_px: float = 0.0
    axes: int = 2

    @classmethod
    def of(cls, scan: Scan) -> Noise:
        """From the quietest pixels of a sample of the views, or if they are too few, from the `roughness`."""
        views, (rows, columns) = len(scan.geometry), scan.geometry.detector_shape
        axes, count = 1 + (rows > 1), int(min(max(SAMPLE_PIXELS / 4 / (rows * columns), 1), views // 3))
        runs = [to_host(scan.projections[k : k + 3]) for k in np.arange(count) * (views // max(count, 1))]
        plain, clean = _quiet_rows(np.array(runs, np.float32)) if runs and columns >= PIECE else np.zeros((2, 0))
        if len(plain) < FEWEST_PIECES:
            return cls(roughness(scan), 0.0, axes)
        core = _core_spread(clean)
        pixel = _deviation(clean[:, 0]) / math.sqrt(_correlations(core)[:3] @ (6, -8, 2) if rows >= 3 else 1)
        if pixel < LEAST_NOISE / 3:  # what is left then is the object's own texture
            return cls(roughness(scan), 0.0, axes)
        whole = _whole_spread(plain)  # it is the less exact, and cannot truly be under the core's
        spread = core if whole < core < WHOLE_ERROR * whole else min(whole, LONGEST_TAIL * core)
        return cls(min(max(pixel, LEAST_NOISE), 1.0), spread, axes)

    @property
    def broad(self) -> float:
        """The white noise that would be as large over broad areas: one over the root of a pixel's photons."""
        return self.pixel * float(2 * _correlations(self.spread_px).sum() - 1) ** (self.axes / 2)

    def binned(self, factor: int) -> Noise:
        shared = 2 * _correlations(self.spread_px) @ np.maximum(1 - LAGS / factor, 0) - 1
        pixel = self.pixel * float(shared / factor) ** (self.axes / 2)
        return replace(self, pixel=pixel, spread_px=self.spread_px / factor)

    @property
    def starvation_level(self) -> float:
        """The -log T from which a ray has under `FEWEST_PHOTONS`."""
        return -math.log(FEWEST_PHOTONS * min(self.broad, 1) ** 2)


def clipping_level(images: Array) -> float | None:
    """The largest value, if too many pixels share it for chance. It shows only before they are corrected or binned."""
    top = float(images.max())
    return top if top > LEAST_CEILING and int((images == top).sum()) > max(1e-4 * images.size, 16) else None


def estimate_ceiling(scan: Scan, noise: Noise) -> float:
    """The -log T from which rays are starved or clipped. A scan that carries no ceiling is searched for one."""
    clipped = clipping_level(_sample(scan)) if scan.ceiling is None else scan.ceiling
    return min(noise.starvation_level, math.inf if clipped is None else clipped)
