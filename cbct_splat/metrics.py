"""How close a volume is to a simulation's truth, with the metal left out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cbct_splat.arrays import Array, to_host
from cbct_splat.errors import InputError
from cbct_splat.physics.levels import typical_attenuation
from cbct_splat.physics.materials import material
from cbct_splat.result import Result
from cbct_splat.scanner.scan import Scan
from cbct_splat.ssim import ssim


@dataclass(frozen=True, eq=False)
class Simulation:
    """`truth` is each voxel's mean attenuation at `energy_kev`, in 1/mm, and `metal_fraction` its share of metal."""

    scan: Scan
    truth: np.ndarray
    metal_fraction: np.ndarray
    energy_kev: float


def score(volume: Array, simulation: Simulation) -> dict[str, float]:
    """Figures for a volume at the simulation's energy. docs/quality.md defines them.

    A figure is missing where its region is empty: `near_hu` without metal, `metal_pct` without thick metal.
    """
    volume, truth, fraction = to_host(volume).astype(np.float32), simulation.truth, simulation.metal_fraction
    if volume.shape != truth.shape:
        raise InputError(f"the volume has the shape {volume.shape}, and the truth {truth.shape}")
    water, metal = float(material("water").per_mm(simulation.energy_kev)), fraction > 0
    y, x = ((np.arange(length) + 0.5) * 2 / length - 1 for length in truth.shape[1:])
    near_metal, scored = (
        ndimage.maximum_filter(metal, max(truth.shape) // 16 * 2 + 1),
        ~ndimage.maximum_filter(metal, 3),
    )
    scored &= x**2 + y[:, None] ** 2 <= 1
    body, core = scored & (truth > 0.1 * water), ndimage.minimum_filter(fraction, 3) > 0.99
    if not body.any():
        raise InputError("the truth holds nothing but metal and air, so there is nothing to score")
    peak, error_hu = float(truth[scored].max()), (volume - truth) * (1000 / water)
    figures = {
        "psnr": 10 * np.log10(peak**2 / max(np.mean(((volume - truth) * scored) ** 2, dtype=float), 1e-30)),
        "ssim": ssim(volume * scored, truth * scored, peak, axes=(0, 1, 2))[0].mean(),
        "body_hu": np.sqrt(np.mean(error_hu[body] ** 2)),
        "bias_hu": error_hu[body].mean(),
    }
    if (body & near_metal).any():
        figures["near_hu"] = np.sqrt(np.mean(error_hu[body & near_metal] ** 2))
    if core.any():
        figures["metal_pct"] = 100 * np.mean(volume[core] / truth[core] - 1)
    return {name: float(value) for name, value in figures.items()}


def roughness_hu(result: Result, guide: Result) -> float:
    """Where there is no truth: the RMS step along x between voxels that `guide` puts well inside the object's bulk."""
    bulk = typical_attenuation(guide.volume, guide.energy_kev)
    inside = ndimage.minimum_filter(np.abs(guide.volume - bulk) < 0.3 * bulk, 3)[..., 1:]
    return float(np.sqrt((np.diff(result.hounsfield())[inside] ** 2).sum() / max(inside.sum(), 1)))
