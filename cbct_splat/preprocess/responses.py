"""How each pixel responds over a sample of the views, and which ones that makes suspect."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property

import numpy as np
from scipy import ndimage

from cbct_splat.arrays import Array, namespace, to_host
from cbct_splat.preprocess.pixels import mender
from cbct_splat.preprocess.symmetry import mirror_column
from cbct_splat.scanner.noise import LEAST_NOISE, Noise

LEAST_STEP = 0.1  # in -log T: a smaller one is left to the ring correction
LARGE_STEP = 1.0  # no layer of a wound cell makes this one, and is level on both sides of it
QUIET = 0.25  # of the spread that photons or the neighbours have: a pixel with less does not respond
DIM = 3.0  # in -log T over the bright parts: a twentieth of their light
NEARLY_STARVED = 2.0  # in -log T under starvation: read noise alone reaches this
NO_LIGHT = 9.0  # in -log T: a few counts of 16 bits, however little noise there is
LINE_WINDOW = 9  # pixels: the median of these is blind to a line up to four wide
SPECK = 4  # pixels: so few are quiet by chance
BAD_LINE = 0.6  # the share of its pixels from which a whole line is bad


def _level_and_spread(images: Array) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's mean and about its deviation, without its lowest and highest value, which may be a zinger's."""
    xp = namespace(images)
    lowest, low, high, highest = (xp.full(images.shape[1:], sign * np.inf, np.float32) for sign in (1, 1, -1, -1))
    for image in images:
        low, lowest = xp.minimum(low, xp.maximum(lowest, image)), xp.minimum(lowest, image)
        high, highest = xp.maximum(high, xp.minimum(highest, image)), xp.maximum(highest, image)
    return to_host((images.sum(axis=0) - lowest - highest) / (len(images) - 2)), to_host((high - low) / 2)


def excess(image: np.ndarray) -> np.ndarray:
    """Over the median along the row. SciPy's filter is far faster on one long line."""
    reach = LINE_WINDOW // 2
    padded = np.pad(image, ((0, 0), (reach, reach)), "reflect")
    return image - ndimage.median_filter(padded.ravel(), LINE_WINDOW).reshape(padded.shape)[:, reach:-reach]


def _thinned(image: np.ndarray) -> np.ndarray:
    return image.ravel()[:: image.size // 20_000 | 1]


class Sign(Enum):
    """What made pixels suspect."""

    SILENCE = auto()  # they have less noise than photons do
    STILLNESS = auto()  # they stay dark, or change far less than those around them
    CONTRAST = auto()  # they stand out


class Responses:
    """The `level` and the `spread` of each pixel over upright `images`. Defects are mended as they are found."""

    def __init__(self, images: Array, axis_column: float, noise: float) -> None:
        self.images, self.stated_axis = images, axis_column
        self.level, self.spread = _level_and_spread(images)
        self.bad = np.zeros(self.level.shape, bool)
        gain = np.exp(np.minimum(self.level, 20) / 2)
        in_air = _thinned(self.spread) / _thinned(gain)
        # Uneven gains look like noise within one image, but not from view to view.
        over_time = 1.4 * float(np.quantile(in_air[in_air > 0], 0.25)) if np.median(in_air) else 0.0
        noise = max(min(noise, over_time), LEAST_NOISE)
        self.photon_noise, self.starved = noise * gain, min(Noise(noise).starvation_level - NEARLY_STARVED, NO_LIGHT)
        self.bright = float(np.quantile(_thinned(self.level), 0.1))

    @cached_property
    def axes(self) -> np.ndarray:
        """The column of the axis as it was stated, and as the sample shows it. A lone wire is the sample."""
        broad, blind = self.level.copy(), (self.spread == 0) | (self.level > self.starved)
        if 0 < blind.mean() < 0.5:  # a dead patch is its own mirror image
            mender(blind)(broad[None])
        broad -= excess(broad)
        low, usual, high = np.quantile(_thinned(broad), [0.02, 0.9, 0.98])
        shown = np.minimum(broad, max(usual, low + LARGE_STEP)) if high - low > LEAST_STEP / 2 else self.level
        return np.array([self.stated_axis, mirror_column(shown)])

    def suspects(self) -> Iterator[tuple[np.ndarray, Sign, tuple[int, ...], int]]:
        """Each kind with its sign, the axes along which it must end abruptly, and its least size."""
        height = len(self.level)
        area, line = min(SPECK, height) + 1, min(LINE_WINDOW, height)
        yield self.spread == 0, Sign.SILENCE, (0, 1), 1
        yield self.level > self.bright + DIM, Sign.STILLNESS, (0, 1), area
        yield self.level > self.starved, Sign.STILLNESS, (0, 1), area
        quiet, dark = self.spread < 2 * QUIET * self.photon_noise, self.level > self.bright + LARGE_STEP
        quiet |= ndimage.binary_closing(quiet)
        for tone in (dark, ~dark):  # apart, so that air that is quiet by chance does not join a dead area
            yield quiet & tone, Sign.SILENCE, (0, 1), area
        window = [max(length // 4, 1) | 1 for length in self.level.shape]
        yield self.spread < QUIET * ndimage.grey_closing(self.spread, window), Sign.STILLNESS, (0, 1), area

        along, down = excess(self.level), excess(self.level.T).T if height >= LINE_WINDOW else None
        limit = np.clip(LEAST_STEP + 3 * self.photon_noise, 9 * float(np.median(np.abs(_thinned(along)))), DIM)
        for sign in (1, -1):
            yield (across := sign * along > limit), Sign.CONTRAST, (1,), line
            if down is not None:
                yield (upwards := sign * down > limit), Sign.CONTRAST, (0,), line
                yield across & upwards, Sign.CONTRAST, (0, 1), 1

    def mend(self, found: np.ndarray) -> None:
        """A line that is mostly bad is so all along: one that the flats have levelled shows only behind the sample."""
        bad = self.bad | found
        if min(bad.shape) >= LINE_WINDOW:
            bad |= (bad.mean(axis=0) > BAD_LINE) | (bad.mean(axis=1, keepdims=True) > BAD_LINE)
        if not bad.all():
            self.bad, mend = bad, mender(bad)
            self.level, self.spread, self.photon_noise = mend(np.stack([self.level, self.spread, self.photon_noise]))
