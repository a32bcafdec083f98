"""Faults that a scan's file does not tell of, found in the data and mended. A scan without them stays as it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cbct_splat.arrays import Array, namespace
from cbct_splat.disk.checkpoint import Checkpoint, State
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.messages import warn
from cbct_splat.preprocess.air import seen_air
from cbct_splat.preprocess.alignment import estimate_alignment, sharpened_alignment
from cbct_splat.preprocess.blanks import blank_views
from cbct_splat.preprocess.cells import Cells
from cbct_splat.preprocess.faults import PixelFaults
from cbct_splat.preprocess.rings import ring_pattern
from cbct_splat.scanner.scan import Scan
from cbct_splat.settings import Preparation

TOO_BRIGHT = 0.15  # in -log T under zero: more than noise, drift or an uneven beam explains


class Prepared(NamedTuple):
    scan: Scan
    binned: Scan
    found: dict[str, Any]


def _repeats_first_view(geometry: ConeBeam) -> bool:
    moves = np.linalg.norm(geometry.vectors[[1 % len(geometry), -1]] - geometry.vectors[0], axis=1)
    return len(geometry) > 2 and bool(moves[1] < 0.05 * moves[0])


def _less(scan: Scan, levels: np.ndarray, pattern: np.ndarray) -> Scan:
    """Without the `levels` of its views and the `pattern` of its pixels."""
    if not (levels.any() or pattern.any()):
        return scan
    xp = namespace(scan.projections)
    of_views, of_pixels = xp.asarray(levels[:, None, None], np.float32), xp.asarray(pattern, np.float32)

    def change(images: Array, views: slice) -> Array:
        images = images - of_views[views]
        images -= of_pixels
        return images

    return scan.corrected(change, float(levels.max()))


def _air(cells: Cells) -> np.ndarray:
    if (levels := seen_air(cells)) is not None:
        return levels
    if (brightest := float(np.median(cells.ranked(0.02)))) > -TOO_BRIGHT:
        return np.zeros(len(cells.values))
    warn(
        f"the views are up to {np.exp(-brightest):.3g} times as bright as the open beam and show no air, so their "
        "brightest part is taken for air: give flats of the same exposure, or the level of air (--air-level)"
    )
    return np.full(len(cells.values), brightest)


def _survey_views(scan: Scan, given: Preparation, noise: float) -> State:
    """Which views are blank, and the rings and air levels of the others. This reads the whole of a stored scan."""
    orbit, blank = Orbit.of(scan.geometry), np.zeros(len(scan.geometry), bool)
    sideways, pattern = orbit.is_sideways, np.zeros((1, 1), np.float32)
    if given.bad_pixels or given.air_level is None:
        cells = Cells.of(scan.projections, noise, sideways)
    if given.bad_pixels:
        blank = blank_views(cells, orbit)
    lit = np.flatnonzero(~blank)
    if given.rings:
        pattern = ring_pattern(scan.projections, lit, sideways)
    if given.air_level is None:
        levels = _air(cells._replace(values=cells.values[lit] - Cells.of(pattern[None], 0.0, sideways).values))
    else:
        levels = np.full(len(lit), given.air_level)
    return {"blank": blank, "pattern": pattern, "levels": levels}


def _stage(checkpoint: Checkpoint, name: str, work: Callable[[], State]) -> State:
    if not (state := checkpoint.restore(name)):
        state = work()
        checkpoint.keep(name, lambda: state)
    return state


def _with_mended_values(scan: Scan, given: Preparation, checkpoint: Checkpoint) -> tuple[Scan, dict[str, Any]]:
    faults = PixelFaults.restored(_stage(checkpoint, "pixels", lambda: PixelFaults.of(scan, given.bad_pixels).state()))
    scan, zingers = faults.mended(scan)
    views = _stage(checkpoint, "views", lambda: _survey_views(scan, given, faults.noise) | {"zingers": zingers.sum()})
    blank, pattern, levels = views["blank"], views["pattern"], views["levels"]
    scan = scan[np.flatnonzero(~blank)] if blank.any() else scan
    return _less(scan, levels, pattern), {
        "bad_pixels": int(faults.bad.sum()),
        "zingers": int(views["zingers"]),
        "blank_views": int(blank.sum()),
        "ring_rms": float(pattern.std()),
        "air_level": float(np.median(levels)),
        "air_drift": float(np.ptp(levels)),
    }


def prepare(
    scan: Scan,
    given: Preparation | None = None,
    binning: int = 1,
    every: int = 1,
    load: Callable[[Scan, int], Scan] = lambda scan, factor: scan.binned(factor).loaded(),
    checkpoint: Checkpoint | None = None,
    streamed: bool = False,
) -> Prepared:
    """The mended scan, the same binned and in memory, and what was found. Values in `given` replace estimates.

    `load` bins and reads. A stored scan stays stored. If it is stored or `streamed`, its binned twin has only `every`
    so many views, and its alignment is found on that.
    """
    given, repeated = given or Preparation(), _repeats_first_view(scan.geometry)
    scan, mended = _with_mended_values(scan[:-1] if repeated else scan, given, checkpoint or Checkpoint())
    on_twin = streamed or scan.is_stored
    factor, seen = (binning, load(scan[::every], binning)) if on_twin else (1, scan)

    shift = given.axis_shift_px and given.axis_shift_px / factor
    found = estimate_alignment(seen.projections, seen.geometry, replace(given, axis_shift_px=shift))
    found = found._replace(axis_shift_px=found.axis_shift_px * factor)
    if factor > 1 and shift is None:
        found = sharpened_alignment(scan, found)
    geometry = found.applied_to(scan.geometry)
    seen = replace(seen, geometry=geometry[:: every if on_twin else 1].binned(factor)) if any(found) else seen
    scan, seen = (replace(scan, geometry=geometry), seen) if on_twin else (seen, seen.binned(binning))
    return Prepared(scan, seen, {"repeated_last_view": repeated, **mended, **found._asdict()})
