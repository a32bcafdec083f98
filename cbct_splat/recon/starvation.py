"""How much of a volume is a guess, because its rays are starved or drowned in scatter and glare."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cbct_splat.arrays import Array
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.messages import warn
from cbct_splat.operators.voxels import votes
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scan import Scan

VIEWS = 24  # give a voxel's share of directions to a few per cent
LEAST_PRIMARY = 0.35  # of a pixel's light. An error of a quarter in the scatter is then half of the primary
LEAST_DIRECTIONS = 0.5  # with fewer, the missing wedge is wider than the measured one
MATTER = 0.1  # of the bulk's attenuation. Air beside an opaque part loses directions too, but one clear ray shows it
LEAST_VOXELS = 8  # fewer are a faulty pixel's work, or lie where a single view sees them

STARVED = "almost no photons get through to the detector", "scan at a higher voltage, or with more photons"
DROWNED = (
    "the rays are drowned in scatter and glare",
    "scan at a higher voltage, narrow the beam to the sample, or use an anti-scatter grid",
)


@dataclass(frozen=True)
class LostRays:
    """In a sample of the views, the rays that are `starved` or clipped, and the others that are `drowned`."""

    geometry: ConeBeam
    starved: Array
    drowned: Array

    @classmethod
    def of(cls, scan: Scan, calibration: Calibration, ceiling: float, backend: Backend) -> LostRays:
        """`scan` is as measured, with its scatter and glare, and starved from `ceiling` up."""
        few = scan[:: max(len(scan.geometry) // VIEWS, 1)]
        measured = backend.asarray(few.projections)
        starved = measured >= ceiling
        drowned = measured - calibration.scatter.air - calibration.without_scatter(measured, few.geometry) < math.log(
            LEAST_PRIMARY
        )
        return cls(few.geometry, starved, drowned & ~starved)

    def usable_share(self, grid: Grid, backend: Backend, unseen: float = 0.0) -> Array:
        """For each voxel, the share of the views that see it which do so by a usable ray. If none does, `unseen`."""
        usable, seen = votes(~(self.starved | self.drowned), self.geometry, grid, backend)
        return backend.xp.where(seen > 0, usable / (seen + 1e-30), unseen)


def warn_of_guesses(
    lost: LostRays, volume: Array, grid: Grid, bulk_per_mm: float, filled_mm3: float, backend: Backend
) -> dict[str, float]:
    """Say how much of `volume` is a guess, and return the estimates. A named metal has filled `filled_mm3` of it."""
    starved, drowned, voxel_mm3 = int(lost.starved.sum()), int(lost.drowned.sum()), grid.voxel_mm**3
    if not (starved or drowned or filled_mm3):
        return {}
    matter = volume > MATTER * bulk_per_mm
    voxels = int((matter & (lost.usable_share(grid, backend, unseen=1) < LEAST_DIRECTIONS)).sum())
    guessed_mm3 = max(voxels * voxel_mm3 * (voxels >= LEAST_VOXELS), filled_mm3)
    if not guessed_mm3:
        return {}
    per_cent = 100 * guessed_mm3 / max(int(matter.sum()) * voxel_mm3, guessed_mm3)
    cause, cure = DROWNED if drowned > starved else STARVED
    shown = ", and the named metal is shown as solid whatever it hides" if filled_mm3 else ""
    warn(
        f"about {_rounded(guessed_mm3)} mm^3 of the volume, {_rounded(per_cent)}% of the object, is a guess. In most "
        f"of its directions {cause}{shown}: {cure}"
    )
    return {"guessed_mm3": guessed_mm3} | ({"filled_mm3": filled_mm3} if filled_mm3 else {})


def _rounded(value: float) -> str:
    """To two figures, without an exponent for thousands."""
    return f"{float(f'{value:.2g}'):.12g}"
