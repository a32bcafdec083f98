"""The position of the axis, the detector's roll and the direction of rotation, from rays that were measured twice.

The line between two source positions is measured from both ends. The two values agree whatever the spectrum and
however much of the object is cut off, but only if the geometry is right.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from cbct_splat.arrays import Array, to_host
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.orbit import UNMEASURED, Orbit
from cbct_splat.messages import collected, warn
from cbct_splat.preprocess.opposite_rays import Turn
from cbct_splat.preprocess.registration import ROLL
from cbct_splat.preprocess.search import Candidate, Search, Verdict, verdict
from cbct_splat.scanner.scan import Scan
from cbct_splat.settings import Preparation

STRIP_VIEWS, STRIP_ROWS = 120, 32
STRIP_REACH = 0.03  # of the width: a binned scan finds the axis more closely than that
LEAST_VIEWS, LEAST_ROWS = 8, 9  # the rows are for a roll


class Alignment(NamedTuple):
    """`axis_shift_px`: the axis falls this much further towards later columns than the geometry says.

    `reverse` changes the sign of every angle.
    """

    axis_shift_px: float = 0.0
    roll_deg: float = 0.0
    reverse: bool = False

    def applied_to(self, geometry: ConeBeam) -> ConeBeam:
        if not any(self):
            return geometry
        orbit, vectors = Orbit.of(geometry), geometry.vectors.reshape(-1, 4, 3).copy()
        if self.reverse:
            turn = Rotation.from_rotvec(np.outer(-2 * (orbit.first_angle + orbit.angles), orbit.axis)).as_matrix()
            vectors[:, :2] -= orbit.centre
            vectors = np.einsum("vij,vkj->vki", turn, vectors)
            vectors[:, :2] += orbit.centre
        along, down = vectors[:, 2].copy(), vectors[:, 3].copy()
        vectors[:, 1] -= self.axis_shift_px * (down if orbit.is_sideways else along)
        aspect = geometry.pitch_mm[1] / geometry.pitch_mm[0]
        cos, sin = np.cos(np.radians(self.roll_deg)), np.sin(np.radians(self.roll_deg))
        vectors[:, 2], vectors[:, 3] = cos * along + sin * aspect * down, cos * down - sin / aspect * along
        return ConeBeam(vectors.reshape(-1, 12), geometry.detector_shape)


def estimate_alignment(projections: Array, geometry: ConeBeam, given: Preparation) -> Alignment:
    """What is not `given` changes only on clear evidence. Warns if that is split, or if no alignment fits.

    Scans without opposite rays, such as helical ones and those under half a turn, keep their geometry.
    """
    stated = Alignment(given.axis_shift_px or 0.0, given.roll_deg or 0.0, bool(given.reverse))
    if len(geometry) < LEAST_VIEWS or None not in (given.axis_shift_px, given.roll_deg, given.reverse):
        return stated
    orbit = Orbit.of(geometry)
    if not orbit.is_planar:
        return stated
    projections, sense = (projections.transpose(0, 2, 1), -1) if orbit.is_sideways else (projections, 1)
    turn = Turn.of(orbit.upright())
    if not (band := turn.central_band(projections)):
        return stated
    turns = [each for each in (turn, turn.reversed()) if given.reverse in (None, each.is_reversed)]
    has_rows = turn.shape[0] >= LEAST_ROWS
    pose = np.array([stated.axis_shift_px, sense * np.radians(stated.roll_deg), 0])
    search = Search(band, pose, np.array([given.axis_shift_px is None, given.roll_deg is None and has_rows, has_rows]))
    finer = band.unbinned(projections) if turn.binning > 1 else None
    found = verdict(search, turns, finer, cache(lambda: turn.tall_band(projections)) if has_rows else None)
    if not found:
        return stated
    _warn_of(found)
    shift, roll, _ = found.pose.tolist()
    roll_deg = stated.roll_deg if roll == pose[ROLL] else sense * math.degrees(roll)
    alignment = Alignment(shift, roll_deg, found.best.turn.is_reversed)
    if shift != stated.axis_shift_px and orbit.unmeasured_share() < UNMEASURED:
        Orbit.of(alignment.applied_to(geometry)).warn_if_unmeasured(orbit.radius_mm)
    return alignment


def _warn_of(found: Verdict) -> None:
    def options(each: Candidate) -> str:
        return f"--axis-shift-px {each.shift:z.1f} {'--reverse' if each.turn.is_reversed else '--no-reverse'}"

    if found.is_contradicted:
        warn(
            "the views contradict the geometry under every axis position, roll and direction, so edges will be "
            "blurred or doubled: check the arc or the angles, the order of the views, the distances, whether the "
            "images lie on their side, and whether the sample moved"
        )
    elif found.rival:
        warn(
            f"two alignments fit the views about equally well, and the first was taken: {options(found.best)}, or "
            f"{options(found.rival)} (with {found.best.turn.shape[1]} pixels across the detector). Try the other "
            "too, and keep the volume that is sharp and not mirrored"
        )


def sharpened_alignment(scan: Scan, found: Alignment) -> Alignment:
    """`found` came from binned data. This finds its axis again in a strip of the stored scan, at full resolution."""
    geometry = found.applied_to(scan.geometry)
    orbit, shape = Orbit.of(geometry), np.array(geometry.detector_shape)
    if not orbit.is_planar:
        return found
    axis, step = int(orbit.is_sideways), max(len(geometry) // STRIP_VIEWS, 1)
    middle = float(np.median(geometry.locate(orbit.centre)[axis]))
    first, size = np.zeros(2, int), shape.copy()
    size[axis] = min(STRIP_ROWS, shape[axis])
    first[axis] = np.clip(round(middle - size[axis] / 2), 0, shape[axis] - size[axis])
    window = (slice(None), *(slice(start, start + length) for start, length in zip(first, size, strict=True)))
    strip = scan[::step].mapped(lambda images, _: images[window], geometry[::step].window(tuple(first), tuple(size)))
    with collected(muted=True):  # the binned scan has shown more than the strip can
        more = estimate_alignment(to_host(strip.projections), strip.geometry, Preparation(roll_deg=0.0, reverse=False))
    is_slight = abs(more.axis_shift_px) < STRIP_REACH * shape[1 - axis]
    return found._replace(axis_shift_px=found.axis_shift_px + more.axis_shift_px * is_slight)
