"""What stays put in every view is either the detector's or round about the axis. Only the latter has a mirror image."""

from __future__ import annotations

import numpy as np
from scipy import fft

LARGEST_SHIFT = 0.3  # of the axis from the detector's middle, as a share of the width


def mirror_correlations(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns, half a pixel apart, where the axis may lie, and how well `image` matches its mirror image there."""
    width = image.shape[1]
    length, power = fft.next_fast_len(2 * width), (image**2).sum(axis=0)
    products = fft.irfft((fft.rfft(image, length) ** 2).sum(axis=0), length)[: 2 * width - 1]
    columns = np.arange(2 * width - 1) / 2
    near = np.abs(columns - (width - 1) / 2) <= LARGEST_SHIFT * width
    overlap = np.maximum(np.convolve(power, np.ones(width)), power.sum() / 2)  # so that empty air is no good match
    return columns[near], (products / (overlap + 1e-30))[near]


def mirror_column(mean_view: np.ndarray) -> float:
    """Where the axis falls in a mean view, to half a pixel."""
    some = mean_view[:: len(mean_view) // 64 + 1]
    columns, correlations = mirror_correlations(some - some.mean(axis=1, keepdims=True))
    return float(columns[correlations.argmax()])
