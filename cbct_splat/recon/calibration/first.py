"""The scanner's numbers before any fit: what the user states, and what the noise shows."""

from __future__ import annotations

import math
from dataclasses import replace

from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.noise import Noise
from cbct_splat.scanner.scan import Scan
from cbct_splat.scanner.scatter import Scatter

USUAL_SCINTILLATOR_MM = 0.5  # of caesium iodide: flat panels have 0.3 to 0.7
USUAL_SPOT = 0.65  # the focal spot's blur over the scintillator's. Too wide a start is far worse than too narrow a one
USUAL_GLARE = 0.025  # flat panels have 1 to 10%
GLARE_WIDTH, HALO_WIDTH = 0.15, 0.025  # of the detector's longer side


def long_tail(scatter: Scatter, share: float, geometry: ConeBeam) -> Scatter:
    """With this share of the light spread as by a tail of 1 / r^2, which has as much in each octave of distance."""
    side = geometry.longer_side_mm
    return replace(
        scatter, glare=share / 2, glare_width_mm=GLARE_WIDTH * side, halo=share / 2, halo_width_mm=HALO_WIDTH * side
    )


def as_stated(calibration: Calibration, scan: Scan) -> Calibration:
    """With what the user knows of the detector."""
    known = scan.detector
    if known.blur_mm is not None:
        calibration = replace(calibration, blur_mm=known.blur_mm)
    if known.glare is not None:
        calibration = replace(calibration, scatter=long_tail(calibration.scatter, known.glare, scan.geometry))
    return calibration


def as_noise_shows(calibration: Calibration, scan: Scan, noise: Noise) -> Calibration:
    """Noise that neighbours share comes from a scintillator, which blurs, glares and lets hard photons pass."""
    if noise.spread_px:
        blur_mm = noise.spread_px * math.hypot(1, USUAL_SPOT) * scan.geometry.pitch_mm[1]
        scatter = long_tail(calibration.scatter, USUAL_GLARE, scan.geometry)
        calibration = replace(calibration, blur_mm=blur_mm, scatter=scatter)
        if calibration.stated.is_continuous and not (calibration.stated.has_response or calibration.blind):
            calibration = replace(calibration, scintillator_mm=USUAL_SCINTILLATOR_MM)
    return calibration
