"""The position of the axis, the detector's roll and the direction of rotation, from rays that were measured twice.

The line between two source positions is measured from both ends. The two values agree whatever the spectrum and
however much of the object is cut off, but only if the geometry is right.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from cbct_splat.arrays import Array, to_host
from cbct_splat.geometry import ConeBeam
from cbct_splat.orbit import Orbit
from cbct_splat.scan import Scan
from cbct_splat.settings import Preparation

PAIRS = 6000
TILT = 0.02  # radians: the spread of the rays about the orbit's plane, where the two of a pair nearly coincide
LARGEST_SHIFT, LARGEST_ROLL_DEG = 0.3, 5.0  # the shift as a share of the detector's width
STRIP_VIEWS, STRIP_ROWS = 120, 32
LEAST_GAIN = 0.05  # the share by which a change must lower the disagreement to be believed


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


class _Pairs:
    """A seeded sample of rays with both ends' places on the detector, which are measured from its centre."""

    def __init__(self, projections: Array, geometry: ConeBeam) -> None:
        orbit, rng = Orbit.of(geometry), np.random.default_rng(0)
        self.projections, self.sideways = projections, orbit.is_sideways
        self.shape = np.array(geometry.detector_shape)[:, None, None]
        self.aspect = geometry.pitch_mm[1] / geometry.pitch_mm[0]
        field, order = orbit.field_of_view(), np.argsort(orbit.angles)
        radius, angles = float(np.median(orbit.radii)), orbit.angles[order]
        fan = np.arcsin(min((field.size_mm * (1 - np.abs(orbit.axis))).max() / 2 / radius, 1))

        first = rng.integers(len(angles), size=20 * PAIRS)
        wanted = angles[first] + np.pi + 2 * rng.uniform(-fan, fan, len(first))
        second = np.searchsorted((angles[1:] + angles[:-1]) / 2, wanted % (2 * np.pi))
        opposite = np.flatnonzero(np.abs((angles[second] - angles[first]) % (2 * np.pi) - np.pi) < 2 * fan)[:PAIRS]
        self.views = order[np.stack([first, second])[:, opposite]]
        half_height = (field.size_mm @ np.abs(orbit.axis) - field.voxel_mm) / 2
        heights = rng.normal(0, min(TILT * radius, half_height / 2), len(opposite))
        rays = geometry.sources[self.views].mean(axis=0) + heights[:, None] * orbit.axis - geometry.sources[self.views]
        column, row, depth = np.einsum("enij,enj->ien", geometry.cameras()[:, 3:12].reshape(-1, 3, 3)[self.views], rays)
        self.places = np.stack([row, column]) / depth - (self.shape - 1) / 2

    def disagreement(self, shift: float, roll_deg: float, count: int = PAIRS) -> float:
        """How far the ends differ, against how far unrelated rays do. 1 where too few pairs fall on the detector."""
        row, column = self.places[:, :, :count]
        row, column = (row + shift, column) if self.sideways else (row, column + shift)
        cos, sin = np.cos(np.radians(roll_deg)), np.sin(np.radians(roll_deg))
        places = (
            np.stack([cos * row - sin * self.aspect * column, cos * column + sin / self.aspect * row])
            + (self.shape - 1) / 2
        )
        seen = ((places > -1e-3) & (places < self.shape - 1 + 1e-3)).all(axis=(0, 1))
        if seen.sum() < max(0.05 * len(seen), 30):
            return 1.0
        places, views = np.clip(places[:, :, seen], 0, self.shape - 1), self.views[:, :count][:, seen]
        low = places.astype(int)
        high, (down, along) = np.minimum(low + 1, self.shape - 1), places - low
        a, b, c, d = to_host(
            self.projections[views, np.stack([low[0], low[0], high[0], high[0]]), np.stack([low[1], high[1]] * 2)]
        )
        ends = np.exp(-((1 - down) * (a + along * (b - a)) + down * (c + along * (d - c))) / 2)  # of even noise
        return float(np.abs(ends[0] - ends[1]).mean() / (np.abs(ends[0] - np.roll(ends[1], 1)).mean() + 1e-12))


def _descend(pairs: _Pairs, start: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, float]:
    """A compass search for (shift, roll). A step of zero holds that one fixed."""
    best, cost = start, pairs.disagreement(*start)
    for scale in (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32):
        for move in np.diag(scale * steps)[steps > 0]:
            for sign in (1, -1):
                before = cost
                while (
                    abs((best + sign * move)[1]) <= LARGEST_ROLL_DEG
                    and (tried := pairs.disagreement(*(best + sign * move))) < cost
                ):
                    best, cost = best + sign * move, tried
                if cost < before:
                    break
    return best, cost


def _search(pairs: _Pairs, given: Preparation, width: int) -> tuple[float, float, float]:
    """The best disagreement, shift and roll. What gains too little stays as the geometry has it."""
    stated = np.array([given.axis_shift_px or 0.0, given.roll_deg or 0.0])
    pixel = max(width / 256, 1)
    free = np.array([given.axis_shift_px is None, given.roll_deg is None and pairs.shape.min() > 8])
    start, reach = stated.copy(), LARGEST_SHIFT * width
    while free[0] and reach > 2 * pixel:
        shifts = start[0] + np.linspace(-reach, reach, 13)
        start[0], reach = min(shifts, key=lambda shift: pairs.disagreement(shift, stated[1], PAIRS // 4)), reach / 6
    best, cost = _descend(pairs, start, free * np.array([pixel, np.degrees(2 * pixel / width)]))
    for k in (1, 0):
        simpler = np.where(np.arange(2) == k, stated, best)
        moved_px = abs(best[k] - stated[k]) * (1, np.radians(width / 2))[k]
        if moved_px < 0.1 or pairs.disagreement(*simpler) * (1 - LEAST_GAIN) < cost:
            best = simpler
    return pairs.disagreement(*best), float(best[0]), float(best[1])


def estimate_alignment(projections: Array, geometry: ConeBeam, given: Preparation) -> Alignment:
    """Scans without opposite rays, such as helical ones and those under half a turn, keep their geometry."""
    stated, orbit = (
        Alignment(given.axis_shift_px or 0.0, given.roll_deg or 0.0, bool(given.reverse)),
        Orbit.of(geometry),
    )
    if len(geometry) < 8 or not orbit.is_planar or None not in (given.axis_shift_px, given.roll_deg, given.reverse):
        return stated
    width, found = geometry.detector_shape[not orbit.is_sideways], []
    for reverse in (False, True) if given.reverse is None else (given.reverse,):
        pairs = _Pairs(projections, Alignment(reverse=reverse).applied_to(geometry))
        if len(np.unique(pairs.views[0])) < 4:
            return stated
        cost, shift, roll = _search(pairs, given, width)
        found.append((cost / (1 - 4 * LEAST_GAIN * reverse), Alignment(shift, roll, reverse)))
    cost, best = min(found)
    return best if cost < 0.5 else stated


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
    more = estimate_alignment(to_host(strip.projections), strip.geometry, Preparation(roll_deg=0.0, reverse=False))
    return found._replace(axis_shift_px=found.axis_shift_px + more.axis_shift_px)
