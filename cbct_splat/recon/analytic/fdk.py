"""Filtered back-projection of a whole scan, with the correction for beam hardening in water."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import logsumexp

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend
from cbct_splat.errors import InputError
from cbct_splat.geometry.grid import Grid
from cbct_splat.operators.filtered import FilteredBackprojector, Window
from cbct_splat.physics.curve import relative_attenuation
from cbct_splat.physics.materials import Material, material
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scan import LARGEST_LINE_INTEGRAL, Scan

WINDOWS: dict[str, Window] = {
    "ramp": np.ones_like,
    "shepp-logan": np.sinc,
    "cosine": lambda frequency: np.cos(np.pi * frequency),
    "hamming": lambda frequency: 0.54 + 0.46 * np.cos(2 * np.pi * frequency),
    "hann": lambda frequency: np.cos(np.pi * frequency) ** 2,
}


def named_window(name: str) -> Window:
    if name not in WINDOWS:
        raise InputError(f"there is no filter window {name!r}: choose from {', '.join(WINDOWS)}")
    return WINDOWS[name]


def linearisation(
    calibration: Calibration | None, backend: Backend, medium: Material | None = None
) -> Callable[[Array], Array]:
    """The map from -log T to the line integral at the calibration's energy, for an object made of one medium."""
    if calibration is None or len(calibration.stated.weights) == 1:
        return lambda projections: projections
    spectrum = calibration.spectrum
    curve = relative_attenuation([medium or material("water")], spectrum.energies_kev, calibration.energy_kev)[0]
    lengths = np.geomspace(1e-5, 2 * LARGEST_LINE_INTEGRAL / curve.min(), 400)
    measured = -logsumexp(-np.outer(lengths, curve), b=spectrum.weights, axis=1)
    # The ratio of the two is smooth in sqrt(-log T), so the nearest of 8192 entries gives it to about 1e-4.
    scale = 8191 / LARGEST_LINE_INTEGRAL**0.5
    ratios = backend.asarray(
        np.interp(np.log(np.maximum(np.arange(8192), 0.5) / scale) * 2, np.log(measured), lengths / measured)
    )
    xp = backend.xp
    return lambda projections: projections * ratios.take((xp.sqrt(xp.abs(projections)) * scale + 0.5).astype(np.int32))


class Filtering:
    """What FDK does to the rays. It is also a `stream.Source`."""

    parts, extend = 1, True
    dtype: Any = np.float32
    smoothing: tuple[float, float] | None = None

    def __init__(
        self, calibration: Calibration | None, backend: Backend, window: Window, medium: Material | None = None
    ) -> None:
        self.linearise, self.window = linearisation(calibration, backend, medium), window

    def rays(self, measured: Array, views: slice) -> list[Array]:
        return [self.linearise(measured)]

    def block(self, grid: Grid, backproject: Callable[[int, Grid], Array]) -> Array:
        return backproject(0, grid)


def fdk_volume(scan: Scan, grid: Grid, backend: Backend, filtering: Filtering) -> Array:
    return FilteredBackprojector(scan.geometry, grid, backend, filtering.window)(
        lambda views: filtering.linearise(backend.asarray(scan.projections[views]))
    )
