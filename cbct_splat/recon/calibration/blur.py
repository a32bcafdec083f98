"""The scanner's blur, as an unknown of the fit's own objective.

A scanner blurs intensities, not line integrals, so beside metal no sharp or blurred object explains the rays but with
the true width. The scintillator's share shows in the noise; the focal spot's shows only here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.recon.gaussians.fit import REPORT_EVERY, GaussianFit, dense_share

SAMPLE_PIXELS, FEWEST_VIEWS = 10**5, 4  # for a step, and as many held out
NUDGE = 0.01  # of each unknown, for its slope
DAMPING = 0.01  # Marquardt's: the two blurs have nearly the same effect
WIDEST_PX = 4.0  # a scan that is blurred more should be binned
LARGEST_STEP = 0.25  # pixels squared, plus as much of the present variance
# A step must gain this share of the held-out loss: (up, down), at first and later. The Gaussians are softer than the
# object, which speaks for less blur. Where there is none, edges that they cannot follow gain half of `FIRST_GAIN`.
LEAST_GAINS, FIRST_GAIN = ((0.0025, 0.025), (0.0, 0.005)), 0.01
FASTER, FASTEST = 1.6, 6.0  # the object follows each step and hides the rest, so steps one way grow by this, up to that

type Loss = Callable[[np.ndarray], tuple[float, Array, Array]]


@dataclass
class BlurSearch:
    """`pace` is the factor on the last step, with that step's sign."""

    pace: float = 0.0

    def step(self, fit: GaussianFit) -> None:
        """A Gauss-Newton step on some views, kept if it predicts others better."""
        geometry = fit.objective.rays.geometry
        count = min(max(SAMPLE_PIXELS // math.prod(geometry.detector_shape), FEWEST_VIEWS), len(geometry) // 2)
        binned = geometry.detector_shape != fit.stats.scan.geometry.detector_shape
        if not count or binned:  # bins would pass for blur
            return
        first = fit.step // REPORT_EVERY * 2 * count % (len(geometry) - 2 * count + 1)
        own, held_out = (_loss(fit, slice(start, start + count)) for start in (first, first + count))
        pitch = fit.stats.scan.geometry.pitch_mm[1]
        variance, (move, unchanged) = (fit.calibration.blur_mm / pitch) ** 2, _newton_steps(own, fit)
        least, largest = fit.stats.noise.spread_px**2, LARGEST_STEP * (1 + variance)
        move *= np.clip(move[0], max(least - variance, -largest), largest) / (move[0] or 1)
        with np.errstate(all="ignore"):  # beside opaque metal a wild step overflows, and then gains nothing
            gain = 1 - held_out(move)[0] / min(held_out(0 * move)[0], held_out(unchanged)[0])
        needed = LEAST_GAINS[bool(self.pace)][int(move[0] < 0)] if variance else FIRST_GAIN
        if gain > needed and (move[0] < 0 or _can_show_more(fit)):
            pace = min(abs(self.pace) * FASTER, FASTEST) if self.pace * move[0] > 0 else FASTER
            variance = float(np.clip(variance + np.clip(pace * move[0], -largest, largest), least, WIDEST_PX**2))
            self.pace = math.copysign(pace, move[0])
            fit.recalibrate(replace(fit.calibration, blur_mm=pitch * variance**0.5))


def _can_show_more(fit: GaussianFit) -> bool:
    """Without metal, or in a slice, whose Gaussians are rough, more blur would only smooth them."""
    return fit.stats.dimensions == 3 and bool(dense_share(fit.table, fit.stats, fit.backend).any())


def _loss(fit: GaussianFit, views: slice) -> Loss:
    """The loss of some views, the expected pixels and the loss's gradient for them, as a function of changes.

    The first change is to the blur's variance in pixels squared. The others are to the object, which would follow it:
    to the variance of its own blur, and to the scale of each channel.
    """
    objective, backend, now = fit.objective, fit.backend, fit.calibration
    rays, pitch = objective.rays, fit.stats.scan.geometry.pitch_mm[1]
    paths = objective.splatter(fit.table, fit.dense, views)
    rays_a_pixel = pitch / objective.model.rays.pitch_mm[1]
    diffusion = (backend.ndimage.uniform_filter(paths, (1, 1, 3, 3), mode="nearest") - paths) * (1.5 * rays_a_pixel**2)

    def loss(changes: np.ndarray) -> tuple[float, Array, Array]:
        blur, own_blur = changes[:2].tolist()
        trial = replace(now, blur_mm=math.sqrt(max(now.blur_mm**2 + blur * pitch**2, 0)))
        model = objective.model.with_calibration(trial) if blur else objective.model
        pixels = model((paths + own_blur * diffusion) * backend.asarray(1 + changes[2:])[:, None, None]).pixels
        value, gradient = backend.misfit(pixels, rays.measured[views], rays.weights[views], objective.rule)
        return float(value.sum()), pixels.ravel(), gradient.ravel()

    return loss


def _newton_steps(loss: Loss, fit: GaussianFit) -> tuple[np.ndarray, np.ndarray]:
    """For all the changes, and for the object's alone."""
    unknowns = 2 + len(fit.table[9:])
    _, pixels, gradient = loss(np.zeros(unknowns))
    nudged, xp = [loss(NUDGE * each) for each in np.eye(unknowns)], fit.backend.xp
    slopes, curvatures = (
        xp.stack([each[k] - base for each in nudged]) / NUDGE for k, base in ((1, pixels), (2, gradient))
    )
    normal = to_host(slopes @ curvatures.T).astype(float)
    normal = (normal + normal.T) / 2 + DAMPING * np.diag(np.diag(normal))
    descent = -to_host(slopes @ gradient).astype(float)
    return np.linalg.lstsq(normal, descent)[0], np.r_[0, np.linalg.lstsq(normal[1:, 1:], descent[1:])[0]]
