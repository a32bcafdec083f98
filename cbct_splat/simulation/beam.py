"""The simulated beam: its filters, the scintillator's response, and Beer and Lambert's law.

The sum over the spectrum is written here a second time on purpose: a fault in the method's must not cancel in a test.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numba import prange

from cbct_splat.backends.cpu import lanes
from cbct_splat.jit import kernel, threaded
from cbct_splat.physics.materials import material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.simulation.flaws import Flaws

LINES = 32  # evenly spaced, and so not the lines that the fit uses
FILTER, SCINTILLATOR = "Al", "CsI"
BITS_PER_NEPER = np.float32(1 / math.log(2))
FAINTEST_BITS = -100  # against the strongest line: nothing, but still a normal float32


def absorbed(spectrum: Spectrum, scintillator_mm: float) -> Spectrum:
    """The part of the spectrum that the scintillator stops."""
    depth = scintillator_mm * material(SCINTILLATOR).per_mm(spectrum.energies_kev)
    return Spectrum(spectrum.energies_kev, spectrum.weights * -np.expm1(-depth))


def filter_mm(flaws: Flaws, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """The heel's and the bow-tie's aluminium before places on the detector, which run from 0 to 1 along each side.

    The path out of the anode goes as one over the take-off angle, which halves from the first row to the last.
    """
    return flaws.heel_mm * down / (2 - down) + flaws.bowtie_mm * np.cos(np.pi * across) ** 2


class Beam:
    """A spectrum, and the materials that it may meet."""

    def __init__(self, spectrum: Spectrum, materials: Sequence[str]) -> None:
        lines = spectrum.binned(LINES, [edge for name in materials for edge in material(name).k_edges_kev()])
        self.mean_kev = spectrum.mean_kev
        self._log_weights = np.log(lines.weights).astype(np.float32)
        per_mm = [material(name).per_mm(lines.energies_kev) for name in materials]
        self._per_mm = np.array(per_mm, np.float32).reshape(len(materials), len(lines.weights))

    def transmission(self, paths_mm: np.ndarray) -> np.ndarray:
        """The share of the signal that is left, (view, ...), after paths of (view, material, ...)."""
        views, materials, *shape = paths_mm.shape
        depths = np.empty((views, math.prod(shape)), np.float32)
        paths_mm = np.ascontiguousarray(paths_mm, np.float32).reshape(views, materials, depths.shape[1])
        _optical_depths(paths_mm, self._log_weights, self._per_mm, depths)
        return np.exp(-depths).reshape(views, *shape)


@kernel
def _view_depths(paths: np.ndarray, log_weights: np.ndarray, per_mm: np.ndarray, out: np.ndarray) -> None:
    logs = np.empty((len(log_weights), lanes.WIDTH), np.float32)
    for ray in range(0, len(out), lanes.WIDTH):
        strongest, total = lanes.spread(-np.inf), lanes.spread(0)
        for line in range(len(logs)):
            left = lanes.spread(log_weights[line])
            for kind in range(len(paths)):
                left -= per_mm[kind, line] * lanes.load(paths, (kind, ray))
            lanes.poke(logs, (line, 0), left)
            strongest = lanes.maximum(strongest, left)
        for line in range(len(logs)):
            bits = (lanes.peek(logs, (line, 0)) - strongest) * BITS_PER_NEPER
            total += lanes.exp2(lanes.maximum(bits, FAINTEST_BITS))
        lanes.store(out, (ray,), 0 - strongest - lanes.log2(total) * (1 / BITS_PER_NEPER))


@threaded
def _optical_depths(paths: np.ndarray, log_weights: np.ndarray, per_mm: np.ndarray, out: np.ndarray) -> None:
    for view in prange(len(out)):
        _view_depths(paths[view], log_weights, per_mm, out[view])
