"""Faults that a scan's file does not tell of, found in the data and mended. A scan without them stays as it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cbct_splat.arrays import namespace
from cbct_splat.disk.checkpoint import Checkpoint
from cbct_splat.estimates import estimate_noise
from cbct_splat.geometry import ConeBeam
from cbct_splat.prepare.air import air_levels
from cbct_splat.prepare.alignment import estimate_alignment, sharpened_alignment
from cbct_splat.prepare.pixels import bad_pixels, mender, ring_pattern
from cbct_splat.scan import Scan
from cbct_splat.settings import Preparation


class Prepared(NamedTuple):
    scan: Scan
    binned: Scan
    found: dict[str, Any]


def _repeats_first_view(geometry: ConeBeam) -> bool:
    moves = np.linalg.norm(geometry.vectors[[1 % len(geometry), -1]] - geometry.vectors[0], axis=1)
    return len(geometry) > 2 and bool(moves[1] < 0.05 * moves[0])


def _less(scan: Scan, offsets: np.ndarray) -> Scan:
    """`offsets` is one image, or (view, 1, 1)."""
    own = namespace(scan.projections).asarray(offsets, np.float32)
    return scan.mapped(lambda images, views: images - (own[views] if own.ndim == 3 else own)) if offsets.any() else scan


def _with_even_pixels(
    scan: Scan, given: Preparation, noise: float, checkpoint: Checkpoint
) -> tuple[Scan, dict[str, Any]]:
    found = checkpoint.restore("pixels")
    if "bad" not in found:
        found["bad"] = bad_pixels(scan.projections, noise) if given.bad_pixels else np.zeros((1, 1), bool)
    if found["bad"].any():
        mend = mender(found["bad"])
        scan = scan.mapped(lambda images, _: mend(images.copy()))
    if "pattern" not in found:
        found["pattern"] = ring_pattern(scan.projections, noise) if given.rings else np.zeros((1, 1))
        checkpoint.keep("pixels", lambda: found)
    return _less(scan, found["pattern"]), {
        "bad_pixels": int(found["bad"].sum()),
        "ring_rms": float(found["pattern"].std()),
    }


def prepare(
    scan: Scan,
    given: Preparation | None = None,
    binning: int = 1,
    every: int = 1,
    load: Callable[[Scan, int], Scan] = lambda scan, factor: scan.binned(factor).loaded(),
    checkpoint: Checkpoint | None = None,
) -> Prepared:
    """The mended scan, the same binned and in memory, and what was found. Values in `given` replace estimates.

    `load` bins and reads. A stored scan stays stored: its binned twin has only `every` so many views, and its air and
    its alignment are found on that.
    """
    given, repeated = given or Preparation(), _repeats_first_view(scan.geometry)
    scan = scan[:-1] if repeated else scan
    noise = estimate_noise(scan)
    scan, pixels = _with_even_pixels(scan, given, noise, checkpoint or Checkpoint())
    factor, seen = (binning, load(scan[::every], binning)) if scan.is_stored else (1, scan)

    if given.air_level is None:
        levels = air_levels(seen.projections, noise / factor)
    else:
        levels = np.full(len(seen.geometry), given.air_level)
    seen = _less(seen, levels[:, None, None])
    shift = given.axis_shift_px and given.axis_shift_px / factor
    found = estimate_alignment(seen.projections, seen.geometry, replace(given, axis_shift_px=shift))
    found = found._replace(axis_shift_px=found.axis_shift_px * factor)
    if scan.is_stored:
        views = np.arange(len(scan.geometry))
        scan = _less(scan, np.interp(views, views[::every], levels)[:, None, None])
        found = sharpened_alignment(scan, found) if factor > 1 and shift is None else found
    geometry = found.applied_to(scan.geometry)
    seen = replace(seen, geometry=geometry[:: every if scan.is_stored else 1].binned(factor)) if any(found) else seen
    scan, seen = (replace(scan, geometry=geometry), seen) if scan.is_stored else (seen, seen.binned(binning))
    air = {"air_level": float(np.median(levels)), "air_drift": float(np.ptp(levels))}
    return Prepared(scan, seen, {"repeated_last_view": repeated, **pixels, **air, **found._asdict()})
