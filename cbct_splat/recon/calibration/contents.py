"""What the Gaussians say that the object is made of."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.operators.gaussians import SAMPLE_BLUR, values_under
from cbct_splat.physics.levels import median_above
from cbct_splat.physics.materials import material
from cbct_splat.recon.gaussians.fit import GaussianFit
from cbct_splat.recon.gaussians.material import EVEN

LEAST_BONE = 0.005  # of the object's mass
DENSEST_BONE = 1.15  # times cortical bone, as a fit reads it. Aluminium and glass, which plastics hold, are denser


@dataclass(frozen=True)
class Contents:
    """`table` has a channel for each of the tie's `knots` that is present, and a last one for the dense parts."""

    table: Array
    knots: np.ndarray
    volume: Array
    has_bone: bool  # or anything else between the bulk and bone that is no denser part's edge
    solid_per_mm: float  # the bulk's attenuation away from its edges, or 0 if it has no such place
    densest_per_mm: float  # that some whole Gaussian lies in

    @classmethod
    def of(cls, fit: GaussianFit) -> Contents:
        table, stats, tie, backend = fit.table, fit.stats, fit.materials.prior, fit.backend
        xp, grid, bulk = backend.xp, stats.grid, stats.bulk_per_mm
        volume = backend.voxelise(table[:10], grid, SAMPLE_BLUR)[0]
        around = values_under(table, volume, grid, backend) + 1e-6 * bulk
        peak = values_under(table, backend.ndimage.maximum_filter(volume, 3), grid, backend).mean(axis=0) + 1e-6 * bulk
        # The blurred edge of a dense part is a blend of that part and the bulk, not a material of its own.
        near = xp.clip(peak / max(stats.dense_per_mm, 2.5 * bulk) * 3 - 2, 0, 1)
        dense = xp.clip((1 - bulk / around) / xp.maximum(1 - bulk / peak, 0.1), 0, 1).mean(axis=0)
        filled = xp.maximum(around, xp.minimum(peak, bulk))  # and the bulk's own edge is a blend with air
        own, light = (xp.stack(tie.blend(each)).mean(axis=1) for each in (filled, xp.minimum(filled, bulk)))
        masses = table[9] * ((1 - near) * own + near * (dense * xp.stack(tie.blend(peak)) + (1 - dense) * light))
        totals = to_host(masses.sum(axis=1))
        knots = np.flatnonzero(totals > 1e-3 * totals.sum())

        densest_bone = DENSEST_BONE * float(material("bone").per_mm(fit.calibration.energy_kev))
        mean, least = around.mean(axis=0), around.min(axis=0)
        wider = values_under(table, backend.ndimage.maximum_filter(volume, 5), grid, backend).max(axis=0)
        bone = float((table[9] * (near == 0) * (mean > 1.35 * bulk) * (wider < densest_bone)).sum()) / totals.sum()
        fitted = median_above(volume, bulk / 3) or bulk  # the statistics's FDK reads a bulk of metal far too low
        solid = to_host(mean[(least > EVEN * around.max(axis=0)) & (abs(mean / fitted - 1) < 0.5)])
        if stats.dimensions < 3:  # a step then holds so few rays that the Gaussians are rough
            volume = backend.ndimage.uniform_filter(volume, 5, mode="nearest")
        return cls(
            xp.concatenate([table[:9], masses[knots], (table[9] * near * dense)[None]]),
            knots,
            volume,
            bone > LEAST_BONE,
            float(np.median(solid)) if len(solid) > 0.02 * len(mean) else 0.0,
            float(least.max()),
        )
