"""The one forward model: from line integrals to the pixel that the scanner is expected to record."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.physics.materials import material
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scatter import DARKEST

COARSE_PIXEL = 0.7  # voxels: a wider pixel takes 2 x 2 rays, as one cannot follow the edge of a metal part
REACH = 4.0  # widths: beside opaque metal even the far tail of the blur is a good part of the light


class Beam(NamedTuple):
    """The spectrum's lines, and the `table` of `Backend.attenuate` for them."""

    energies_kev: np.ndarray
    table: np.ndarray


@lru_cache(16)
def gaussian_taps(variance: float) -> np.ndarray:
    """A sampled Gaussian that has this variance, in samples squared, however narrow it is."""
    if variance < 1e-6:
        return np.ones(1)
    reach = math.ceil(REACH * math.sqrt(variance))
    offsets = np.arange(-reach, reach + 1)

    def taps(width: float) -> np.ndarray:
        bell = np.exp(-0.5 * (offsets / width) ** 2)
        return bell / bell.sum()

    return taps(brentq(lambda width: taps(width) @ offsets**2 - variance, 0.1, 2 * math.sqrt(variance) + 1, xtol=1e-9))


def subrays_for(geometry: ConeBeam, grid: Grid) -> int:
    return 2 if geometry.pixel_at(grid.centre_mm).mean() > COARSE_PIXEL * grid.voxel_mm else 1


def subdivided(geometry: ConeBeam, subrays: int) -> ConeBeam:
    """The geometry of so many rays across each pixel. A detector that is one pixel high or wide stays so."""
    factors = [subrays if length > 1 else 1 for length in geometry.detector_shape]
    steps = geometry.column_steps / factors[1], geometry.row_steps / factors[0]
    return ConeBeam(np.hstack([geometry.vectors[:, :6], *steps]), tuple(np.multiply(geometry.detector_shape, factors)))


class Attenuation:
    """From line integrals to -log T of each ray, and its slope for each channel, in the spectrum at that ray's place.

    The heel's and the bow-tie's aluminium is one more channel, which the flat field has seen as well.
    """

    def __init__(self, shape: tuple[int, ...], calibration: Calibration, beam: Beam, backend: Backend) -> None:
        self.backend, self.table, self.wedge = backend, backend.asarray(beam.table), None
        if calibration.has_wedge:
            self.table = backend.asarray(np.column_stack([beam.table, material("Al").per_mm(beam.energies_kev)]))
            self.wedge = backend.asarray(calibration.wedge_mm(shape)[None, None])
            self.flat = backend.attenuate(self.wedge, backend.asarray(self.table[:, [0, -1]]))[0]

    def __call__(self, paths: Array) -> tuple[Array, Array]:
        if self.wedge is None:
            return self.backend.attenuate(paths, self.table)
        xp = self.backend.xp
        wedge = xp.broadcast_to(self.wedge, (len(paths), *self.wedge.shape[1:]))
        depths, slopes = self.backend.attenuate(xp.concatenate([paths, wedge], axis=1), self.table)
        return depths - self.flat, slopes[:, :-1]


class Expected(NamedTuple):
    """`pixels` is -log(I / I0). `adjoint` takes a loss's gradient for them, and gives that for the line integrals.

    `slopes` gives each pixel's change for an even change of each channel's line integral.
    """

    pixels: Array
    adjoint: Callable[[Array], Array]
    slopes: Callable[[], Array]


class ForwardModel:
    """The spectrum at each place, then the blur and the pixel's area on intensities, then scatter and glare.

    It takes line integrals, (view, channel, row, column), along `rays`, of which there are `subrays` across a pixel.
    """

    def __init__(
        self, geometry: ConeBeam, calibration: Calibration, beam: Beam, backend: Backend, subrays: int = 1
    ) -> None:
        self.backend, self.geometry, self.rays = backend, geometry, subdivided(geometry, subrays)
        rows, columns = self.rays.detector_shape
        self.factors = rows // geometry.detector_shape[0], columns // geometry.detector_shape[1]
        self.taps = [
            backend.asarray(np.convolve(gaussian_taps((calibration.blur_mm / pitch) ** 2 * (n > 1)), np.ones(k) / k))
            for pitch, n, k in zip(self.rays.pitch_mm, (rows, columns), self.factors, strict=True)
        ]
        self.beam, self.attenuate = beam, Attenuation(self.rays.detector_shape, calibration, beam, backend)
        self.haze = calibration.haze(geometry, self.taps[0])

    def with_calibration(self, calibration: Calibration) -> ForwardModel:
        """For another calibration of the same spectrum."""
        return ForwardModel(self.geometry, calibration, self.beam, self.backend, max(self.factors))

    def subrays(self, images: Array) -> list[Array]:
        """Views into `images` of `rays`: one for each ray of a pixel."""
        high, wide = self.factors
        return [images[..., row::high, column::wide] for row in range(high) for column in range(wide)]

    def __call__(self, paths: Array) -> Expected:
        backend, detector = self.backend, (self.taps[0], self.taps[1], self.factors)
        depths, slopes = self.attenuate(paths)
        primary = backend.detect(depths, *detector)
        recorded = self.haze(primary) + DARKEST

        def adjoint(cotangent: Array) -> Array:
            by_primary = self.haze.adjoint(primary, -cotangent / recorded)
            return slopes * backend.detect_adjoint(depths, *detector, by_primary)[:, None]

        def pixel_slopes() -> Array:
            share = self.haze.gain * (primary + DARKEST) / recorded
            return sum(self.subrays(slopes)) * (share / math.prod(self.factors))[:, None]

        return Expected(-backend.xp.log(recorded), adjoint, pixel_slopes)
