"""Faults that a scan's file does not tell of, found in the data and mended. A scan without them stays as it is."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from cbct_splat.arrays import namespace
from cbct_splat.estimates import estimate_noise
from cbct_splat.geometry import ConeBeam
from cbct_splat.prepare.air import air_levels
from cbct_splat.prepare.alignment import Alignment, estimate_alignment
from cbct_splat.prepare.pixels import bad_pixels, mend, ring_pattern
from cbct_splat.scan import Scan
from cbct_splat.settings import Preparation


def _repeats_first_view(geometry: ConeBeam) -> bool:
    moves = np.linalg.norm(geometry.vectors[[1 % len(geometry), -1]] - geometry.vectors[0], axis=1)
    return len(geometry) > 2 and bool(moves[1] < 0.05 * moves[0])


def prepare(scan: Scan, given: Preparation | None = None) -> tuple[Scan, dict[str, Any]]:
    """The mended scan, and what was found. Values in `given` are taken in place of estimates."""
    given, repeated = given or Preparation(), _repeats_first_view(scan.geometry)
    scan = scan[:-1] if repeated else scan
    xp, noise = namespace(scan.projections), estimate_noise(scan)

    def writable() -> Any:
        return projections.astype(np.float32) if projections is scan.projections else projections

    projections = scan.projections
    bad, pattern = (np.zeros(scan.geometry.detector_shape, kind) for kind in (bool, np.float32))
    if given.bad_pixels:
        bad = bad_pixels(projections, noise)
    if bad.any():
        projections = mend(writable(), bad)
    if given.rings:
        pattern = ring_pattern(projections, noise)
    levels = air_levels(projections, noise) if given.air_level is None else np.full(len(projections), given.air_level)
    for correction in (pattern, levels[:, None, None]):
        if correction.any():
            projections = writable()
            projections -= xp.asarray(correction, np.float32)

    found: Alignment = estimate_alignment(projections, scan.geometry, given)
    report = {
        "repeated_last_view": repeated,
        "bad_pixels": int(bad.sum()),
        "ring_rms": float(pattern.std()),
        "air_level": float(np.median(levels)),
        "air_drift": float(np.ptp(levels)),
        **found._asdict(),
    }
    if projections is scan.projections and not any(found):
        return scan, report
    return replace(scan, projections=projections, geometry=found.applied_to(scan.geometry)), report
