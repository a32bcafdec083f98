"""Light that reaches a pixel by another way than its ray."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from cbct_splat.arrays import Array, namespace
from cbct_splat.errors import InputError, positive
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.scanner.scan import Scan

CELLS = 32  # along the detector's longer side: scatter is smooth
LEAST_PRIMARY = 0.02  # of a pixel's signal: where scatter would leave less, the ray says no more than this
CEILING_VIEWS = 8  # that show where the clipped pixels lie once their scatter is gone


class _Blur:
    """A wide Gaussian blur of images, by way of coarse cells. Beyond the detector its edge goes on, or else nothing."""

    def __init__(self, like: Array, geometry: ConeBeam, width_mm: float, edge_goes_on: bool) -> None:
        xp = namespace(like)
        cell, self.means, self.spreads = -(-max(geometry.detector_shape) // CELLS), [], []
        for length, pitch in zip(geometry.detector_shape, geometry.pitch_mm, strict=True):
            members = np.arange(length) // cell == np.arange(-(-length // cell))[:, None]
            borders = np.r_[0.0, members.sum(axis=1).cumsum()] - 0.5
            if edge_goes_on or length <= cell:
                borders[[0, -1]] = -np.inf, np.inf
            spread = np.diff(ndtr((borders - np.arange(length)[:, None]) / max(width_mm / pitch, cell / 2)))
            self.means.append(xp.asarray(members / members.sum(axis=1, keepdims=True), like.dtype))
            self.spreads.append(xp.asarray(spread * (spread > 1e-12), like.dtype))

    def __call__(self, images: Array) -> Array:
        return self.spreads[0] @ (self.means[0] @ images @ self.means[1].T) @ self.spreads[1].T


@dataclass(frozen=True)
class Scatter:
    """Three kinds, of which two spread as a Gaussian of their own width on the detector.

    `glare` is the share of all light that the detector and the tube's halo spread about. In the object, a ray of
    transmission T scatters `strength` x T x -log T of the open beam. `even` comes from the housing to every pixel.
    They also change the air that the scan was normalised by, which therefore reads `air` too much in -log T.
    """

    glare: float = 0.0
    glare_width_mm: float = 1.0
    strength: float = 0.0
    width_mm: float = 1.0
    even: float = 0.0
    air: float = 0.0

    def __post_init__(self) -> None:
        positive("the scatter's widths", min(self.width_mm, self.glare_width_mm))
        if not (0 <= self.glare <= 0.4 and 0 <= self.even <= 0.4 and 0 <= self.strength <= 1 and abs(self.air) < 1):
            raise InputError(
                f"{self} is out of range: glare and even are up to 0.4, strength up to 1, and air within 1 of zero"
            )

    def __bool__(self) -> bool:
        return bool(self.glare or self.strength or self.even)

    def _sent(self, primary: Array) -> Array:
        xp = namespace(primary)
        return -self.strength * primary * xp.log(xp.clip(primary, 1e-30, 1))

    def added(self, projections: Array, geometry: ConeBeam) -> Array:
        """What the detector records, given -log T of the rays alone."""
        if not self:
            return projections
        xp = namespace(projections)
        light = xp.exp(-projections)
        light += _Blur(light, geometry, self.width_mm, False)(self._sent(light))
        light += self.glare * (_Blur(light, geometry, self.glare_width_mm, True)(light) - light)
        return self.air - xp.log(light + self.even * (1 - light) + 1e-34)

    def removed(self, projections: Array, geometry: ConeBeam) -> Array:
        """The inverse of `added`, by a few fixed-point steps."""
        if not self:
            return projections
        xp = namespace(projections)
        recorded = xp.exp(self.air - projections)
        least = LEAST_PRIMARY * recorded
        recorded = light = (recorded - self.even) / (1 - self.even)
        if self.glare:
            blur = _Blur(light, geometry, self.glare_width_mm, True)
            for _ in range(2 if self.glare < 0.1 else 5):
                light = (recorded - self.glare * blur(light)) / (1 - self.glare)
        primary = light = xp.maximum(light, least)
        if self.strength:
            blur = _Blur(light, geometry, self.width_mm, False)
            for pace in (0.7, 0.9, 1.0) if self.strength < 0.1 else (0.5, 0.6, 0.7, 0.7, 0.8, 1.0):
                primary = xp.maximum(primary + pace * (light - blur(self._sent(primary)) - primary), least)
        return -xp.log(primary)

    def removed_from(self, scan: Scan) -> Scan:
        """The whole scan without this scatter. Its new ceiling is the least that a clipped pixel then reads."""
        if not self:
            return scan
        lowering = self.air
        if scan.ceiling is not None:
            images = (image[None] for image in scan.sample(CEILING_VIEWS))
            clipped = [self.removed(image, scan.geometry)[image >= scan.ceiling] for image in images]
            lowering = max((scan.ceiling - float(each.min()) for each in clipped if each.size), default=lowering)
        return scan.corrected(lambda images, _: self.removed(images, scan.geometry), lowering)
