"""Light that reaches a pixel by another way than its ray."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import ndtr

from cbct_splat.arrays import Array, namespace
from cbct_splat.errors import InputError, positive
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.scanner.detector import MOST_GLARE

CELLS = 32, 64  # along the detector's longer side, for wide and for narrow spreads: scatter is smooth
NARROW = 1 / 16  # of that side
LEAST_PRIMARY = 0.02  # of a pixel's signal: where scatter would leave less, the ray says no more than this
DARKEST = 1e-30  # of the open beam: its logarithm and its inverse stay within float32


@lru_cache(64)
def _axis_tables(length: int, cell: int, width_px: float, edge_goes_on: bool) -> tuple[np.ndarray, np.ndarray]:
    """The matrices from pixels to the means of cells, and from those back to pixels."""
    members = np.arange(length) // cell == np.arange(-(-length // cell))[:, None]
    borders = np.r_[0.0, members.sum(axis=1).cumsum()] - 0.5
    if edge_goes_on or length <= cell:
        borders[[0, -1]] = -np.inf, np.inf
    spread = np.diff(ndtr((borders - np.arange(length)[:, None]) / max(width_px, cell / 2)))
    return members / members.sum(axis=1, keepdims=True), spread * (spread > 1e-12)


class _Spread:
    """A wide Gaussian blur of images, by way of coarse cells. Beyond the detector its edge goes on, or else nothing."""

    def __init__(self, like: Array, geometry: ConeBeam, width_mm: float, edge_goes_on: bool) -> None:
        xp, shape, pitches = namespace(like), geometry.detector_shape, geometry.pitch_mm
        cell = -(-max(shape) // CELLS[bool(width_mm < NARROW * geometry.longer_side_mm)])
        tables = [
            _axis_tables(n, cell, width_mm / pitch, edge_goes_on) for n, pitch in zip(shape, pitches, strict=True)
        ]
        self.means, self.spreads = ([xp.asarray(each[k], like.dtype) for each in tables] for k in range(2))

    def __call__(self, images: Array) -> Array:
        return self.spreads[0] @ (self.means[0] @ images @ self.means[1].T) @ self.spreads[1].T

    def adjoint(self, images: Array) -> Array:
        return self.means[0].T @ (self.spreads[0].T @ images @ self.spreads[1]) @ self.means[1]


@dataclass(frozen=True)
class Scatter:
    """Four kinds, of which three spread as a Gaussian of their own width on the detector.

    `glare` and `halo` are the shares of all light that the detector spreads far and near: two widths stand for a long
    tail. In the object, a ray of transmission T scatters `strength` x T x -log T of the open beam. `even` comes from
    the housing to every pixel. They also change the air that the scan was normalised by, which therefore reads `air`
    too much in -log T.
    """

    glare: float = 0.0
    glare_width_mm: float = 1.0
    strength: float = 0.0
    width_mm: float = 1.0
    even: float = 0.0
    air: float = 0.0
    halo: float = 0.0
    halo_width_mm: float = 1.0

    def __post_init__(self) -> None:
        positive("the scatter's widths", min(self.width_mm, self.glare_width_mm, self.halo_width_mm))
        shares = all(0 <= each <= MOST_GLARE for each in (self.glare, self.halo, self.even))
        if not (shares and 0 <= self.strength <= 1 and abs(self.air) < 1):
            raise InputError(
                f"{self} is out of range: glare, halo and even are up to {MOST_GLARE}, strength up to 1, "
                "and air within 1 of zero"
            )

    def __bool__(self) -> bool:
        return bool(self.glare or self.halo or self.strength or self.even or self.air)


class Haze:
    """A `Scatter` at work on one detector, from the primary light to the recorded.

    Light counts as a share of the open beam at its own pixel, and `open_beam` says how bright that is.
    """

    def __init__(self, scatter: Scatter, geometry: ConeBeam, open_beam: Array) -> None:
        self.scatter, self.xp, self.open_beam = scatter, namespace(open_beam), open_beam
        tails = (scatter.glare, scatter.glare_width_mm), (scatter.halo, scatter.halo_width_mm)
        self.tails = [(share, _Spread(open_beam, geometry, width, True)) for share, width in tails if share]
        self.from_object = _Spread(open_beam, geometry, scatter.width_mm, False) if scatter.strength else None
        self.core, self.level = 1 - scatter.glare - scatter.halo, float(np.exp(-scatter.air))
        self.flat = self.core * open_beam + self._glare(open_beam)  # the flat field has glare too

    @property
    def gain(self) -> Array:
        """The share of the primary light that its own pixel records."""
        return self.level * (1 - self.scatter.even) * self.core * self.open_beam / self.flat

    def _depth(self, primary: Array) -> Array:
        return -self.xp.log(self.xp.clip(primary, DARKEST, 1))

    def _scattered(self, primary: Array) -> Array:
        if not self.from_object:
            return 0
        return self.scatter.strength * self.from_object(self.open_beam * primary * self._depth(primary))

    def _glare(self, light: Array) -> Array:
        return sum(share * spread(light) for share, spread in self.tails)

    def __call__(self, primary: Array) -> Array:
        if not self.scatter:
            return primary
        light, even = self.open_beam * primary + self._scattered(primary), self.scatter.even
        return (self.core * light + self._glare(light)) * (self.level * (1 - even) / self.flat) + self.level * even

    def adjoint(self, primary: Array, cotangent: Array) -> Array:
        """The gradient of sum(cotangent * self(primary))."""
        if not self.scatter:
            return cotangent
        cotangent = self.level * (1 - self.scatter.even) / self.flat * cotangent
        cotangent = self.core * cotangent + sum(share * spread.adjoint(cotangent) for share, spread in self.tails)
        if self.from_object:
            slope = self.scatter.strength * (self._depth(primary) - 1) * (primary < 1)
            cotangent += slope * self.from_object.adjoint(cotangent)
        return self.open_beam * cotangent

    def primary(self, recorded: Array) -> Array:
        """The inverse, by fixed-point steps: more of them, and shorter ones, where the scatter is strong."""
        scatter, xp = self.scatter, self.xp
        least = LEAST_PRIMARY * recorded / self.level + DARKEST
        recorded = light = (recorded / self.level - scatter.even) * (self.flat / (1 - scatter.even))
        for _ in range(0 if not self.tails else 2 if self.core > 0.9 else 5):
            light = (recorded - self._glare(light)) / self.core
        primary = light = xp.maximum(light / self.open_beam, least)
        paces = (0.7, 0.9, 1.0) if scatter.strength < 0.1 else (0.5, 0.6, 0.7, 0.7, 0.8, 1.0)
        for pace in paces if self.from_object else ():
            primary = xp.maximum(primary + pace * (light - self._scattered(primary) / self.open_beam - primary), least)
        return primary
