"""Structural similarity (Wang et al. 2004), for the paper's loss on images and for scoring volumes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import ndimage

SIGMA, RADIUS = 1.5, 5  # of the Gaussian window, in pixels
K1, K2 = 0.01, 0.03


def ssim(
    a: np.ndarray, b: np.ndarray, peak: float, axes: tuple[int, ...]
) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
    """The SSIM at each point, with windows along `axes` and zeros outside, and a function for its sum's gradient."""

    def blur(values: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(values, SIGMA, mode="constant", radius=RADIUS, axes=axes)

    c1, c2 = (K1 * peak) ** 2, (K2 * peak) ** 2
    mean_a, mean_b = blur(a), blur(b)
    brightness = mean_a**2 + mean_b**2 + c1
    contrast = blur(a * a + b * b) - mean_a**2 - mean_b**2 + c2
    luminance = (2 * mean_a * mean_b + c1) / brightness
    structure = (2 * (blur(a * b) - mean_a * mean_b) + c2) / contrast

    def gradient() -> np.ndarray:
        by_product, by_square = 2 * luminance / contrast, -2 * luminance * structure / contrast
        by_mean = 2 * structure * (mean_b - luminance * mean_a) / brightness - by_product * mean_b - by_square * mean_a
        return blur(by_mean) + a * blur(by_square) + b * blur(by_product)

    return luminance * structure, gradient
