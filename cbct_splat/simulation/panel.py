"""A simulated flat panel: from the X-rays that reach it to the frames that it reads out."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import fft, optimize

from cbct_splat.simulation.flaws import Flaws

RAYS_PER_PIXEL = 4  # along each side, so that a wire of half a pixel always meets two
REACH = 5  # of a blur, in standard deviations: an exponential one has 0.2% of its light beyond
GLARE_CORE = 0.04  # of the detector's longer side. Half of the glare lands within 1.7 times this
RELEASE = 0.6  # the share of the trapped charge that comes out with each frame
LEAST_COUNT = 0.5  # what a pixel that counts nothing is taken to read, so that it has a logarithm


class Panel:
    """Takes images of RAYS_PER_PIXEL^2 rays a pixel, as shares of the open beam, in the order of the scan.

    `air` is that image with no object. With `photons` None there is no noise of any kind.
    """

    def __init__(self, flaws: Flaws, air: np.ndarray, photons: float | None, rng: np.random.Generator) -> None:
        self._flaws, self._photons, self._rng = flaws, photons, rng
        self._spot = _blur_kernel(_flat_topped, flaws.focal_spot_px * RAYS_PER_PIXEL)
        self._spread = _blur_kernel(_exponential, flaws.light_spread_px * RAYS_PER_PIXEL)
        self._glare = _glare_kernel(*(length // RAYS_PER_PIXEL for length in air.shape))
        self._trapped: np.ndarray | None = None
        exact, noisy = self._light(air[None], None), self._read(self._light(air[None], photons))
        self._flat = self._floored(exact + flaws.flat_noise * (noisy - exact))

    def transmission(self, rays: np.ndarray) -> np.ndarray:
        """The next frames over the flat field, (view, row, column)."""
        return self._floored(self._read(self._lagged(self._light(rays, self._photons)))) / self._flat

    def _light(self, rays: np.ndarray, photons: float | None) -> np.ndarray:
        rays = _convolved(rays, self._spot, extend=True)
        if photons is not None:
            rays = self._rng.poisson(rays * (photons / RAYS_PER_PIXEL**2)) * (RAYS_PER_PIXEL**2 / photons)
        rays = _convolved(rays, self._spread, extend=True)
        views, rows, _ = rays.shape
        light = rays.reshape(views, rows // RAYS_PER_PIXEL, RAYS_PER_PIXEL, -1, RAYS_PER_PIXEL).mean(axis=(2, 4))
        return light + self._flaws.glare * (_convolved(light, self._glare, extend=False) - light)

    def _lagged(self, frames: np.ndarray) -> np.ndarray:
        """The panel has seen the first view for long when the scan starts."""
        lag = self._flaws.lag
        trapped = frames[0] * lag / RELEASE if self._trapped is None else self._trapped
        out = np.empty_like(frames)
        for view, frame in enumerate(frames):
            out[view] = (1 - lag) * frame + RELEASE * trapped
            trapped = (1 - RELEASE) * trapped + lag * frame
        self._trapped = trapped
        return out

    def _read(self, frames: np.ndarray) -> np.ndarray:
        if self._photons is None:
            return frames
        return frames + self._rng.normal(0, self._flaws.read_noise / self._photons, frames.shape)

    def _floored(self, frames: np.ndarray) -> np.ndarray:
        return np.maximum(frames, LEAST_COUNT / self._photons if self._photons else np.finfo(np.float32).tiny)


def _flat_topped(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """A focal spot: a square with soft edges."""
    return np.exp(-(x**4) - y**4)


def _exponential(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Light that diffuses in a scintillator: a sharper peak than a Gaussian's, and a longer foot."""
    return np.exp(-np.hypot(x, y))


def _blur_kernel(profile: Callable[[np.ndarray, np.ndarray], np.ndarray], deviation: float) -> np.ndarray:
    """The profile, stretched until its samples have this standard deviation along each side."""
    steps = np.arange(-np.ceil(REACH * deviation), np.ceil(REACH * deviation) + 1)

    def sampled(width: float) -> np.ndarray:
        values = profile(steps[:, None] / width, steps / width)
        return values / values.sum()

    narrow, wide = 1e-3, 1 + REACH * deviation  # all in one sample, and wider than either profile needs
    return sampled(optimize.brentq(lambda width: sampled(width).sum(axis=0) @ steps**2 - deviation**2, narrow, wide))


def _glare_kernel(rows: int, columns: int) -> np.ndarray:
    """It falls as the cube of the distance, as light from a source above a plane does, and spans the whole panel."""
    y, x = np.ogrid[1 - rows : rows, 1 - columns : columns]
    values = (x**2 + y**2 + (GLARE_CORE * max(rows, columns)) ** 2) ** -1.5
    return values / values.sum()


def _convolved(images: np.ndarray, kernel: np.ndarray, extend: bool) -> np.ndarray:
    """Beyond the edges the images go on as they end if `extend`, or else are dark."""
    if kernel.size == 1:
        return images
    (_, rows, columns), (high, wide) = images.shape, np.array(kernel.shape) // 2
    padded = np.pad(images.astype(float), ((0, 0), (high, high), (wide, wide)), "edge" if extend else "constant")
    lengths = [fft.next_fast_len(length, real=True) for length in padded.shape[1:]]
    whole = fft.irfft2(fft.rfft2(padded, lengths) * fft.rfft2(kernel, lengths), lengths)
    return np.maximum(whole[:, 2 * high : 2 * high + rows, 2 * wide : 2 * wide + columns], 0)
