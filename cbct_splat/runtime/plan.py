"""How to fit a job into memory: whole, or on binned data and then streamed at full resolution."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cbct_splat.backends.protocol import Backend
from cbct_splat.errors import InputError
from cbct_splat.geometry.grid import Grid
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.memory import spare_bytes
from cbct_splat.preprocess.air import air_levels
from cbct_splat.recon.calibration import MANY_VIEWS
from cbct_splat.recon.calibration.evidence import VIEW_PIXELS
from cbct_splat.recon.domain import OVERHANG, matching_binning, working_grid
from cbct_splat.scanner.noise import roughness
from cbct_splat.scanner.scan import Scan
from cbct_splat.settings import Settings

FIT_VOXELS, FIT_PIXELS = 330**3, 400e6  # a larger fit takes hours on a CPU. Effort above 1 raises both
HELD_VOXELS = 1100**3  # the kernels index a padded volume with 32-bit integers
VIEWS_PER_VOXEL, LEAST_VIEWS = 1.5, 100  # that a fit on binned data keeps, for each voxel across
# How many float32 copies are alive at the peak: for each method, of the scan as it is fitted and of the volume;
# of a batch of views; of the views that calibrate; of one full view while its pixels are examined, and for each reader.
COPIES = {"splat": (4, 20), "fdk": (3, 2), "li": (3, 8), "nmar": (3, 8)}
BATCH_COPIES, SAMPLE_COPIES, VIEW_COPIES, READER_COPIES = 20, 30, 30, 5
# At full resolution: of the scan as read, mended, without scatter and as rays; of a volume taken to another energy.
SCAN_COPIES, VOLUME_COPIES = 4, 4


@dataclass(frozen=True)
class Plan:
    """The fit runs on `every` so many views, on pixels `matching` x `coarsening` times as wide as the scan's, and on
    voxels `coarsening` times as wide as the volume's. If `streamed`, a pass at full resolution follows: through
    files, unless the scan and the volume can stay `on_card`."""

    spare_bytes: float
    batch_pixels: int
    readers: int
    matching: int
    coarsening: int = 1
    every: int = 1
    streamed: bool = False
    on_card: bool = False

    @property
    def binning(self) -> int:
        return self.matching * self.coarsening

    @property
    def uses_files(self) -> bool:
        return self.streamed and not self.on_card

    def holds(self, pixels: int) -> bool:
        """Whether preparation may copy a scan of that size."""
        return 4 * SCAN_COPIES * pixels < self.spare_bytes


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
    geometry, spare = scan.geometry, min(spare_bytes(memory_gb), 0.9 * backend.free_bytes())
    view, wanted = math.prod(geometry.detector_shape), math.prod(grid.shape)
    readers = int(min((spare / (4 * view) - VIEW_COPIES) / READER_COPIES, os.cpu_count() or 1, 8))
    if readers < 1:
        raise _too_large(f"a detector of {geometry.detector_shape}", 4 * (VIEW_COPIES + READER_COPIES) * view, spare)
    whole = Plan(
        spare, int(min(backend.batch_pixels, 0.1 * spare / (4 * BATCH_COPIES))), readers, matching_binning(scan, grid)
    )

    def sizes(how: Plan) -> tuple[int, int]:
        return len(geometry[:: how.every]), math.prod(geometry[:1].binned(how.binning).detector_shape)

    def needed(how: Plan, voxels: float) -> float:
        views, pixels = sizes(how)
        batch = BATCH_COPIES * min(max(8 * pixels, how.batch_pixels), views * pixels)
        sample = SAMPLE_COPIES * min(views, MANY_VIEWS) * min(pixels, 2 * VIEW_PIXELS) * (method == "splat")
        return 4 * (COPIES[method][0] * views * pixels + COPIES[method][1] * voxels + max(batch, sample))

    def fits(how: Plan, voxels: float) -> bool:
        slow = max(voxels / FIT_VOXELS, math.prod(sizes(how)) / FIT_PIXELS) > max(settings.effort, 1)
        refused = slow and method == "splat" and not settings.fit_binning
        return needed(how, voxels) <= spare and voxels <= HELD_VOXELS and not refused

    if method == "splat":
        field = Orbit.of(geometry).field_of_view()
        bound = 2 * wanted + OVERHANG**3 * math.prod(field.size_mm / max(grid.voxel_mm, 0.7 * field.voxel_mm) + 2)
        if not (settings.fit_binning or earlier) and fits(whole, bound):
            return whole
        fitted, first = _foreseen_grid(scan, grid, backend), settings.fit_binning or 1
    elif fits(whole, wanted):
        return whole
    elif method == "fdk":  # which bins only to find the air and the axis
        fitted, first = Grid((1, 1, 1), 1.0), max(math.isqrt(view) // whole.matching // 256, 1)
    else:
        raise _too_large(f"{method} on a volume of {grid.shape}", needed(whole, wanted), spare)

    last = max(first, max(geometry.detector_shape) // whole.matching // 24 * (not settings.fit_binning))
    for coarsening in (*earlier, *range(first, last + 1)):
        coarse = fitted.coarsened(coarsening).shape
        held = wanted <= HELD_VOXELS and needed(whole, math.prod(coarse)) + 4 * VOLUME_COPIES * wanted <= spare
        if method == "splat" and coarsening == 1 and held and fits(whole, math.prod(coarse)):
            return whole
        views = max(VIEWS_PER_VOXEL * sorted(coarse)[1], LEAST_VIEWS)
        every = max(int(Orbit.of(geometry).views_of_a_point() / views), 1)
        if fits(how := replace(whole, coarsening=coarsening, every=every, streamed=True), math.prod(coarse)):
            whole_bytes = 4 * (SCAN_COPIES * scan.projections.size + VOLUME_COPIES * wanted)
            return replace(how, on_card=backend.name == "cuda" and whole_bytes + needed(how, math.prod(coarse)) < spare)
    raise _too_large(f"the fit at a binning of {coarsening}", needed(how, math.prod(coarse)), spare)


def _foreseen_grid(scan: Scan, grid: Grid, backend: Backend) -> Grid:
    """The fit's grid, from a few views. The scan is not prepared yet, and its air must not pass for an object."""
    few, factor = scan[:: max(len(scan.geometry) // 24, 1)], max(max(scan.geometry.detector_shape) // 256, 1)
    noise = roughness(few)
    small = few.binned(factor).loaded()
    level = float(np.median(air_levels(small.projections, noise / factor, Orbit.of(scan.geometry).is_sideways)))
    return working_grid(few.mapped(lambda images, _: images - level), grid, noise, backend)


def _too_large(what: str, needed: float, spare: float) -> InputError:
    cause = f"needs {needed / 1e9:.3g} GB of memory besides the program, and has {spare / 1e9:.3g}"
    return InputError(
        f"{what} {cause if needed > spare else 'is over the limit of 1100^3 voxels in one piece'}: "
        "allow more memory (--memory-gb), bin the scan (--bin), skip views (--every) or take larger voxels"
    )
