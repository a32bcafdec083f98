"""A few small copies of a stack's images, by which a scan of any size is judged in a moment."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from cbct_splat.errors import InputError
from cbct_splat.io.images.stack import Role, Stack
from cbct_splat.scanner.scan import LEAST_LINE_INTEGRAL, bin_means

VIEWS = 7  # enough to outvote one that is blank
SIDE, THUMBNAIL_SIDE = 256, 64  # the most pixels


def spread_over(views: np.ndarray) -> np.ndarray:
    """Some of `views`, evenly spaced over their middle half, as the ends may be flats."""
    return views[np.unique((np.linspace(0.25, 0.75, VIEWS) * len(views)).astype(int))]


def thinned(image: np.ndarray) -> np.ndarray:
    """Every so many pixels, which keep their noise and their extremes."""
    rows, columns = (-(-length // SIDE) for length in image.shape)
    return image[::rows, ::columns].copy()


def averaged(images: np.ndarray) -> np.ndarray:
    return bin_means(images, -(-max(images.shape[1:]) // THUMBNAIL_SIDE))


def _wraps_around(counts: np.ndarray) -> bool:
    """Whether these are unsigned 16-bit counts that were taken for signed, so that the bright half is negative."""
    if not -(2**15) <= counts.min() < -(2**13) or counts.max() >= 2**15:
        return False
    return bool(np.abs(np.diff(counts % 2**16)).sum() < np.abs(np.diff(counts)).sum())


class Sample:
    """Reads each image that it is asked about once."""

    def __init__(self, stack: Stack, is_logged: bool) -> None:
        self.stack, self.is_logged = stack, is_logged
        views = np.flatnonzero(stack.roles == Role.VIEW)
        if not len(views):
            raise InputError(f"all the images from {stack.name(0)} on are marked as flats or darks")
        self.usual = spread_over(views)
        self._pixels = {int(index): thinned(stack.read(index)) for index in self.usual}
        self._is_wrapped = not is_logged and _wraps_around(np.array(list(self._pixels.values())))
        self._shadows: dict[int, np.ndarray] = {}

    def unsigned(self, image: np.ndarray) -> np.ndarray:
        """In place."""
        return np.add(image, 2**16, out=image, where=image < 0) if self._is_wrapped else image

    def pixels(self, index: int) -> np.ndarray:
        if index not in self._pixels:
            self._pixels[index] = thinned(self.stack.read(index))
        return self.unsigned(self._pixels[index])

    def light(self, index: int) -> np.ndarray:
        """A thumbnail of the intensity."""
        pixels = self.pixels(index).astype(float)
        light = np.exp(-np.maximum(pixels, LEAST_LINE_INTEGRAL)) if self.is_logged else pixels
        return averaged(np.nan_to_num(light, posinf=0, neginf=0)[None])[0]

    def shadow(self, index: int) -> np.ndarray:
        """A smooth thumbnail of -log I, up to a constant. The darkest parts, which are mostly noise, are cut off."""
        if index not in self._shadows:
            light = ndimage.uniform_filter(self.light(index), 3)
            self._shadows[index] = -np.log(np.maximum(light, max(0.02 * light.mean(), 1e-30)))
        return self._shadows[index]

    def distance(self, first: int, second: int) -> float:
        """How unlike two images are, whatever their exposures and a few stray pixels."""
        change = self.shadow(first) - self.shadow(second)
        return float(np.clip(change, *np.quantile(change, [0.005, 0.995])).std())
