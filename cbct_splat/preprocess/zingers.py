"""Zingers: pixels that a stray photon or a cosmic ray lights up in a single view.

The sample can only take light away, so a speck that is brighter than air is a zinger. A dimmer one may be a pore or a
gap, and counts only in a scan that is known to have zingers.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cbct_splat.arrays import Array, namespace, to_host

SIGMAS = 8  # noise that is correlated between neighbours is estimated up to twice too low
LEAST_LIGHT = 0.04  # that a zinger adds, as a share of the open beam
PLAIN = 0.2  # in -log T: the most that the neighbours of a speck may spread for it to prove that there are zingers
REACH = 3  # of the ring of pixels that a cluster is compared with
LEAST_SPECKS = 3  # in the sample, for the dim ones to be searched for in the whole scan


def _ring(reach: int) -> np.ndarray:
    offsets = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
    return offsets[:, np.abs(offsets).max(axis=0) == reach]


def _around(images: Array, places: np.ndarray, reach: int) -> np.ndarray:
    """The sorted values on a square about each of `places`, (3, pixel). NaN comes last, for those off the detector."""
    wanted = places[1:, :, None] + _ring(reach)[:, None]
    rows, columns = within = np.clip(wanted, 0, np.array(images.shape[1:])[:, None, None] - 1)
    values = to_host(images[places[0, :, None], rows, columns])
    return np.sort(np.where((within == wanted).all(axis=0), values, np.nan), axis=1)


def _rank(values: np.ndarray, share: float) -> np.ndarray:
    """A quantile of each row of `_around`."""
    return values[np.arange(len(values)), ((np.isfinite(values).sum(axis=1) - 1) * share).round().astype(int)]


def _places(mask: Array) -> np.ndarray:
    return np.stack(np.unravel_index(to_host(namespace(mask).flatnonzero(mask)), mask.shape))


class Zingers(NamedTuple):
    """`air` is the least -log T that is not a zinger's. With `dim`, they are looked for behind the sample too."""

    air: float
    noise: float
    dim: bool = False

    @classmethod
    def of(cls, images: Array, air: float, noise: float) -> Zingers:
        """From a sample of the views. Gaps in a sample line up in a few of them; zingers strike all alike."""
        every = cls(air, noise, True)
        bright, dim = every._bright(images), every._dim(images, PLAIN)
        common = len(np.unique(dim[0])) > 0.5 * len(images) and np.unique(dim[1:], axis=1).shape[1] > 0.9 * dim.shape[1]
        return cls(air, noise, bool(bright.shape[1] >= LEAST_SPECKS or common))

    def _outshines(self, own: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The square root of the light has the same noise at every level."""
        own, others = (np.exp((self.air - each) / 2) for each in (own, others))
        return (own - others > SIGMAS / 2 * self.noise * np.exp(self.air / 2)) & (own**2 - others**2 > LEAST_LIGHT)

    def _bright(self, images: Array) -> np.ndarray:
        """Specks and clusters that are brighter than air. The fringe of an edge is a line, and crosses the ring."""
        limit = self.air - LEAST_LIGHT
        if float(images.min()) >= limit:
            return np.zeros((3, 0), int)
        bright = images < limit
        bright[:, :, REACH:] &= images[:, :, REACH:] < images[:, :, :-REACH] - LEAST_LIGHT  # not a whole bright view
        places = _places(bright)
        ring = _around(images, places, REACH)
        ring = np.where(np.isnan(ring[:, -1]), ring[:, 0], ring[:, 1])  # one may be another zinger
        return places[:, self._outshines(to_host(images[tuple(places)]), np.minimum(ring, self.air))]

    def _dim(self, images: Array, roughest: float = np.inf) -> np.ndarray:
        """Single pixels that are brighter than all eight neighbours by more than those differ."""
        xp = namespace(images)
        beside = xp.minimum(images[:, 1:-1, :-2], images[:, 1:-1, 2:])
        xp.minimum(beside, images[:, :-2, 1:-1], out=beside)
        xp.minimum(beside, images[:, 2:, 1:-1], out=beside)
        beside -= images[:, 1:-1, 1:-1]
        places = _places(beside > max(LEAST_LIGHT, SIGMAS / 2 * self.noise)) + np.array([[0], [1], [1]])
        own = to_host(images[tuple(places)])
        lit = own < self.air - np.log(LEAST_LIGHT)
        own, places = own[lit], places[:, lit]
        ring = _around(images, places, 1)
        spread = ring[:, -2] - ring[:, 0]
        return places[:, self._outshines(own, ring[:, 0]) & (spread < np.minimum(ring[:, 0] - own, roughest))]

    def find(self, images: Array) -> np.ndarray:
        """The view, row and column of each, (3, zinger)."""
        places = self._bright(images)
        return np.unique(np.hstack([places, self._dim(images)]), axis=1) if self.dim else places


def without(images: Array, places: np.ndarray) -> Array:
    """Replaces the pixels at `places`, in place, by the median of their sound neighbours."""
    images[tuple(places)] = np.nan
    near, far = (_rank(_around(images, places, reach), 0.5) for reach in (1, REACH))
    images[tuple(places)] = namespace(images).asarray(np.where(np.isnan(near), far, near), np.float32)
    return images
