"""Volumes side by side in one PNG."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cbct_splat.physics.levels import typical_attenuation


def display_window(volume: np.ndarray, energy_kev: float | None) -> tuple[tuple[int, ...], float]:
    """The voxel whose three slices show the most of the densest parts, and a white level that suits the bulk."""
    step = max(volume.shape) // 128 + 1
    coarse = np.maximum(volume[::step, ::step, ::step], 0) ** 2
    through = tuple(step * int(coarse.sum(axis=axes).argmax()) for axes in ((1, 2), (0, 2), (0, 1)))
    return through, 2.6 * typical_attenuation(volume, energy_kev) or 1.0


def side_by_side(volumes: Mapping[str, np.ndarray], guide: np.ndarray, energy_kev: float | None, path: Path) -> None:
    """An axial and an upright slice of each volume under its title, placed and windowed to suit `guide`."""
    from matplotlib.figure import Figure

    (z, y, _), white = display_window(guide, energy_kev)
    rows = 2 if len(guide) > 1 else 1
    figure = Figure((3.2 * len(volumes), 3.2 * rows + 0.5), dpi=110, facecolor="black", layout="constrained")
    for column, (title, volume) in zip(
        figure.subplots(rows, len(volumes), squeeze=False).T, volumes.items(), strict=True
    ):
        column[0].set_title(title, color="white")
        for axes, image in zip(column, (volume[z], volume[:, y]), strict=False):
            axes.imshow(
                image,
                cmap="gray",
                vmin=0,
                vmax=white,
                origin="lower",
                interpolation="bilinear",
                interpolation_stage="rgba",
            )
            axes.set_axis_off()
    figure.savefig(path)
