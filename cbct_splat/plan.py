"""How to fit a job into memory: whole, or on binned data and then streamed at full resolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cbct_splat.backends.protocol import Backend
from cbct_splat.errors import InputError, positive
from cbct_splat.estimates import estimate_noise
from cbct_splat.fit.domain import OVERHANG, matching_binning, working_grid
from cbct_splat.grid import Grid
from cbct_splat.memory import spare_bytes
from cbct_splat.orbit import Orbit
from cbct_splat.scan import Scan
from cbct_splat.settings import Settings
from cbct_splat.stored import READERS

# A larger fit would take much longer and gain little. Effort above 1 raises both.
FIT_VOXELS, FIT_PIXELS = 330**3, 400e6
HELD_VOXELS = 1100**3  # the kernels index a padded volume with 32-bit integers
# How many float32 copies each method holds at its peak: of the scan as it is fitted, and of the volume.
COPIES = {"splat": (4.0, 20), "fdk": (3.0, 2), "li": (3.0, 8), "nmar": (3.0, 8)}
VIEW_COPIES = 30 + 5 * READERS  # of one view at full resolution, while its pixels are examined
BATCH_COPIES = 20  # of a batch of views in the fit


@dataclass(frozen=True)
class Plan:
    """The fit runs on pixels `matching` x `coarsening` times as wide as the scan's, and on voxels `coarsening` times
    as wide as the volume's. If `streamed`, a pass at full resolution follows, with `spare_bytes` to work in."""

    matching: int
    coarsening: int
    streamed: bool
    spare_bytes: float

    @property
    def binning(self) -> int:
        return self.matching * self.coarsening

    def holds(self, pixels: int) -> bool:
        """Whether preparation may copy a scan of that size."""
        return 4 * 4 * pixels < self.spare_bytes


def plan(
    scan: Scan,
    grid: Grid,
    method: str,
    settings: Settings,
    memory_gb: float | None,
    backend: Backend,
    earlier: Sequence[int] = (),
) -> Plan:
    """The least coarsening that fits, unless a stopped run of this job used one of `earlier` that still does."""
    geometry, matching = scan.geometry, matching_binning(scan, grid)
    spare = min(spare_bytes(memory_gb), 0.9 * backend.free_bytes())
    view, wanted = math.prod(geometry.detector_shape), math.prod(grid.shape)
    if 4 * VIEW_COPIES * view > spare:
        raise _too_large(f"a detector of {geometry.detector_shape}", 4 * VIEW_COPIES * view, spare, memory_gb)

    def needed(coarsening: int, voxels: float) -> float:
        pixels = math.prod(geometry.binned(matching * coarsening).detector_shape)
        copies, batch = COPIES[method], min(max(8 * pixels, backend.batch_pixels), len(geometry) * pixels)
        return 4 * (copies[0] * len(geometry) * pixels + copies[1] * voxels + BATCH_COPIES * batch)

    def fits(coarsening: int, voxels: float) -> bool:
        pixels = len(geometry) * math.prod(geometry.binned(matching * coarsening).detector_shape)
        large = max(voxels / FIT_VOXELS, pixels / FIT_PIXELS) > max(settings.effort, 1) and not settings.fit_binning
        return needed(coarsening, voxels) <= spare and voxels <= HELD_VOXELS and not (large and method == "splat")

    if method != "splat":
        if fits(1, wanted):
            return Plan(matching, 1, False, spare)
        if method != "fdk":
            raise _too_large(f"{method} on a volume of {grid.shape}", needed(1, wanted), spare, memory_gb)
    field = Orbit.of(geometry).field_of_view()
    bound = 2 * wanted + OVERHANG**3 * math.prod(field.size_mm / max(grid.voxel_mm, 0.7 * field.voxel_mm) + 2)
    if method == "splat" and not settings.fit_binning and not earlier and fits(1, bound):
        return Plan(matching, 1, False, spare)

    whole = working_grid(scan, grid, estimate_noise(scan), backend) if method == "splat" else Grid((1, 1, 1), 1.0)
    # Streamed FDK fits nothing, and bins the scan only to find its air and its axis.
    first = settings.fit_binning or (1 if method == "splat" else max(math.isqrt(view) // matching // 256, 1))
    for coarsening in (
        *earlier,
        *range(
            first, first + 1 if settings.fit_binning else max(first, max(geometry.detector_shape) // matching // 24) + 1
        ),
    ):
        voxels = math.prod(whole.coarsened(coarsening).shape)
        if fits(coarsening, voxels):
            held = method == "splat" and coarsening == 1 and needed(1, voxels) + 16 * wanted <= spare
            return Plan(matching, coarsening, not held, spare)
    raise _too_large(f"the fit at a binning of {coarsening}", needed(coarsening, voxels), spare, memory_gb)


def _too_large(what: str, needed: float, spare: float, memory_gb: float | None) -> InputError:
    short = (needed - spare) / 1e9
    advice = f"allow {positive('memory_gb', memory_gb) + short + 0.01:.2f} GB" if memory_gb else "free some memory"
    return InputError(
        f"{what} needs about {short:.2g} GB of memory more than there is, or is over the limit of 1100^3 voxels in "
        f"one piece: {advice}, bin the scan (--bin), skip views (--every) or take larger voxels"
    )
