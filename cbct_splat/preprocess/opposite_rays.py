"""Rays that were measured from both ends: where they fall on the detector, and what they read.

Everything here is upright, with the axis along the columns. Places are (row, column) in the detector's own pixels.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cbct_splat.arrays import Array, namespace, to_host
from cbct_splat.geometry.orbit import Orbit

TILT = 0.02  # radians from the orbit's plane. Further out, the two rays of a pair cross too steeply to agree
BAND_COLUMNS, BAND_VIEWS = 96, 180  # a band keeps from once to twice as many, where the scan has them
LARGEST_ROLL = np.radians(5)
TALL_BINS = 4
PATCH_PX = 3
GROUPS = 16  # of pairs. Their scatter gives the errors, whatever the noise is like


class Readings(NamedTuple):
    """The root of the transmission, which has even noise, and its slopes along rows and columns: (3, ray, pair)."""

    values: np.ndarray
    seen: np.ndarray


@dataclass(frozen=True, eq=False)
class Band:
    """Line integrals of some `views`, whose first pixel is at the place `origin`, with pixels `step` apart.

    Pairs are drawn from `rows`, and the higher `power` is, the more of them near the orbit's plane.
    """

    images: Array
    views: np.ndarray
    origin: np.ndarray
    step: np.ndarray
    rows: range
    power: int = 1

    def unbinned(self, projections: Array) -> Band:
        """The same rows in the scan itself, wherever that is."""
        return Band(projections, np.arange(len(projections)), np.zeros(2), np.ones(2), self.rows, self.power + 1)

    @classmethod
    def binned(cls, projections: Array, views: np.ndarray, rows: range, high: int, wide: int) -> Band:
        """On the host. Of the rows in a bin, only a few are read."""
        stride = max(high // 6, 1)
        count, columns = high // stride, projections.shape[2] // wide
        bins, left = len(rows) // (count * stride), projections.shape[2] % wide // 2
        window = projections[:, rows.start : rows.start + bins * count * stride : stride, left : left + columns * wide]
        parts, xp = [], namespace(projections)
        for run in np.array_split(views, min(len(views) * window[0].size // 2**21 + 1, len(views))):
            part = window[xp.asarray(run)].astype(np.float32, copy=False)
            tall = part.reshape(len(run), bins, count, -1).sum(axis=2)
            parts.append(to_host(sum(tall[:, :, k::wide] for k in range(wide))) / (count * wide))
        origin = np.array([rows.start + (count - 1) * stride / 2, left + (wide - 1) / 2])
        return cls(np.concatenate(parts), views, origin, np.array([count * stride, wide], float), rows)

    @cached_property
    def variation(self) -> float:
        """The mean squared difference between a pixel's readings in any two views."""
        return 2 * float(np.exp(self.images / -2).var(axis=0).mean())

    def indices(self, places: np.ndarray) -> np.ndarray:
        return ((places.T - self.origin) / self.step).T

    def read(self, views: np.ndarray, places: np.ndarray) -> Readings:
        """By quadratic B-splines, which smooth the noise nearly alike between pixels and on them."""
        at, last = self.indices(places).astype(np.float32), np.array(self.images.shape[1:]) - 1
        seen = (np.abs(at[0] - last[0] / 2) <= last[0] / 2 + 0.5) & (np.abs(at[1] - last[1] / 2) <= last[1] / 2)
        nearest = np.rint(at)
        x, around = at - nearest, nearest.astype(np.intp)[:, None] + np.arange(-1, 2)[:, None, None]
        rows, columns = (np.clip(around[k], 0, last[k]) for k in (0, 1))
        patch = np.exp(to_host(self.images[views, rows[:, None], columns]).astype(np.float32, copy=False) / -2)
        level, down = _spline(patch, x[0])
        value, along = _spline(level, x[1])
        slopes = _spline(down, x[1])[0] / np.float32(self.step[0]), along / np.float32(self.step[1])
        return Readings(np.stack([value, *slopes]), seen.all(axis=0))


def _spline(three: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and the slope at `x` from the middle one."""
    slope, bend = (three[2] - three[0]) / 2, three[0] + three[2] - 2 * three[1]
    return three[1] + slope * x + bend * (x * x / 2 + 0.125), slope + bend * x


@dataclass(frozen=True, eq=False)
class Pairs:
    """Each has three rays: its own, and those of the two views between which its other end lies, at `between`."""

    views: np.ndarray  # (ray, pair), among those of a band
    places: np.ndarray  # (2, ray, pair), from the detector's centre
    times: np.ndarray  # (ray, pair), from -1/2 to 1/2 over the scan
    between: np.ndarray
    tilts: np.ndarray  # the distance from the orbit's plane, from 0 to 1
    headings: np.ndarray  # the cosine and the sine of the line's direction
    groups: np.ndarray  # by that direction
    patches: np.ndarray  # groups by the place on the detector

    def _other_end(self, rays: np.ndarray) -> np.ndarray:
        return rays[..., 1, :] + self.between * (rays[..., 2, :] - rays[..., 1, :])

    def difference(self, rays: np.ndarray) -> np.ndarray:
        """Between the two ends, of anything that is (..., ray, pair)."""
        return rays[..., 0, :] - self._other_end(rays)

    def sum(self, rays: np.ndarray) -> np.ndarray:
        return rays[..., 0, :] + self._other_end(rays)


@dataclass(frozen=True, eq=False)
class Turn:
    """A planar orbit, as each view's angle and its camera in a frame that turns with the source."""

    angles: np.ndarray
    radii: np.ndarray
    heights: np.ndarray
    cameras: np.ndarray  # (3, 3, view), from (inward, sideways, along the axis) to (column, row, 1) times the depth
    shape: np.ndarray
    aspect: float  # a pixel's width over its height
    is_reversed: bool = False

    @classmethod
    def of(cls, orbit: Orbit) -> Turn:
        geometry, inward = orbit.geometry, orbit.inward / orbit.radii[:, None]
        frames = np.stack(np.broadcast_arrays(inward, np.cross(orbit.axis, inward), orbit.axis), axis=2)
        cameras = (geometry.cameras()[:, 3:12].reshape(-1, 3, 3) @ frames).transpose(1, 2, 0)
        heights, (high, wide) = (geometry.sources - orbit.centre) @ orbit.axis, geometry.pitch_mm
        return cls(orbit.angles, orbit.radii, heights, cameras, np.array(geometry.detector_shape), wide / high)

    def reversed(self) -> Turn:
        return replace(self, angles=self.angles.max() - self.angles, is_reversed=True)

    @cached_property
    def centre(self) -> np.ndarray:
        """The place of the ray that meets the axis at a right angle."""
        return np.median(self.cameras[[1, 0], 0] / self.cameras[2, 0], axis=1)

    @property
    def focal_px(self) -> np.ndarray:
        """How many rows and columns a radian spans there, with its sign."""
        column, row, depth = self.cameras[:, :, 0]
        slopes = row[2] * depth[0] - row[0] * depth[2], column[1] * depth[0] - column[0] * depth[1]
        return np.array(slopes) / depth[0] ** 2

    @property
    def levers(self) -> np.ndarray:
        """By how many pixels a unit of each argument of `moved` moves the detector's edge."""
        return np.array([1, self.shape[1] / 2, 1])

    @property
    def binning(self) -> int:
        return max(int(self.shape[1]) // BAND_COLUMNS, 1)

    def overlap(self, shift: float | np.ndarray) -> np.ndarray:
        """The columns from the axis to the detector's nearer edge."""
        half = (self.shape[1] - 1) / 2
        return half - np.abs(self.centre[1] + shift - half)

    def moved(self, pairs: Pairs, shift: float, roll: float, drift: float = 0.0) -> np.ndarray:
        """The places if the axis is `shift` columns further, the detector rolled, and the sample `drift` rows lower
        at the end than at the start."""
        cos, sin, axis = np.cos(roll), np.sin(roll), self.centre[1] + shift - (self.shape[1] - 1) / 2
        # Both ends rise by what the roll sinks the axis, so that every roll is judged on the same part of the sample.
        row, column = pairs.places[0] + drift * pairs.times + sin * self.aspect * axis, pairs.places[1] + shift
        turned = np.stack([cos * row - sin * self.aspect * column, cos * column + sin / self.aspect * row])
        return turned + (self.shape[:, None, None] - 1) / 2

    @cached_property
    def paired_views(self) -> np.ndarray:
        """Some of the views that look along a line which another one looks back along."""
        order, reach = np.argsort(self.angles), np.pi - 2 * np.arctan(self.shape[1] / abs(self.focal_px[1]))
        angles, slack = self.angles[order], 2 * self.angles.max() / len(order)
        order = order[(angles > reach - slack) | (angles < angles[-1] - reach + slack)]
        return np.unique(np.r_[order[:: max(len(order) // BAND_VIEWS, 1)], order[-1:]])

    def central_band(self, projections: Array) -> Band | None:
        """The rows about the orbit's plane, with room for the roll. None if that misses the detector."""
        reach = min(TILT * abs(self.focal_px[0]), self.shape[1] * self.aspect / 8)
        rows, held = (
            range(max(round(self.centre[0] - each), 0), min(round(self.centre[0] + each) + 1, self.shape[0]))
            for each in (reach, reach + LARGEST_ROLL * self.aspect * self.shape[1] / 2 + 1)
        )
        if not rows or len(self.paired_views) < 2:
            return None
        band = Band.binned(projections, self.paired_views, held, min(self.binning, len(held)), self.binning)
        return replace(band, rows=rows, power=2)

    def tall_band(self, projections: Array) -> Band:
        """All rows, in bins so tall that a feature falls into the same one from both ends."""
        rows = range(self.shape[0])
        return Band.binned(projections, self.paired_views, rows, max(len(rows) // TALL_BINS, 1), self.binning)

    def pairs(self, band: Band, reach_px: float, count: int) -> Pairs:
        """A seeded sample within `reach_px` columns of the axis."""
        rng, order = np.random.default_rng(0), np.argsort(self.angles[band.views])
        members, (row_px, column_px) = band.views[order], self.focal_px
        trio, fans, between = _chords(
            self.angles[members], self.radii[members], np.arctan(reach_px / abs(column_px)), count, rng
        )
        views, tilts = members[trio], rng.random(len(fans)) ** band.power

        edges = np.array([band.rows[0], band.rows[-1]]) - self.centre[0]
        nearest = np.clip(0, *edges)
        rows = nearest + tilts * (rng.choice(edges, len(fans)) - nearest)
        # The three rays meet in the middle of the chord, once each is turned to where its view is.
        radii = self.radii[views]
        offset = radii[0] * np.sin(fans) * np.array([[1], [-1], [-1]])
        length = np.sqrt(np.maximum(radii**2 - offset**2, 0))
        rays = np.stack([length**2 / radii, length * offset / radii, rows / row_px * radii[0] - self.heights[views]])
        column, row, depth = np.einsum("ijrp,jrp->irp", self.cameras.take(views, axis=2), rays)
        places = np.stack([row, column]) / np.maximum(depth, 1e-9) - (self.shape[:, None, None] - 1) / 2

        # Ranked by the earlier of their two views, the pairs fall into like groups in both senses of the turn.
        earlier = np.minimum(views[0], np.where(between < 0.5, views[1], views[2]))
        groups = np.argsort(np.lexsort((np.abs(fans), earlier))) * GROUPS // max(len(fans), 1)
        down, along = (np.stack([rows, np.abs(fans * column_px)]) // (PATCH_PX * band.step[:, None])).astype(int)
        headings = np.array([each(self.angles[views[0]] + fans) for each in (np.cos, np.sin)])
        times = views / (len(self.angles) - 1) - 0.5
        return Pairs(order[trio], places, times, between, tilts, headings, groups, (along + 5 * down) % GROUPS)


def _chords(
    angles: np.ndarray, radii: np.ndarray, widest: float, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Up to `count` lines across the orbit: their three views among the sorted `angles`, their fan angles, and where
    between the last two views they end. Half end on a view if they can, and the others fill the columns between."""
    gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
    bridged = gaps <= 2.5 * np.quantile(gaps[:-1], 0.9)
    # So that no draw is wasted on a short arc, a view is drawn as often as it has rays that come back.
    low, high = np.full(len(angles), -widest), np.full(len(angles), widest)
    if not bridged[-1]:
        opposite = np.where(angles < (angles[0] + angles[-1]) / 2, angles + np.pi, angles - np.pi)
        low, high = (np.clip((end - opposite) / 2, -widest, widest) for end in angles[[0, -1]])
    shares = np.cumsum(high - low)
    first = np.minimum(np.searchsorted(shares, rng.random(count) * shares[-1]), len(angles) - 1)
    fans = low[first] + rng.random(count) * (high - low)[first]

    def other_end(fans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        start = angles[first] + np.pi + fans
        radius = np.interp(start + fans, angles, radii, period=2 * np.pi)
        angle = start + np.arcsin(np.clip(radii[first] * np.sin(fans) / radius, -1, 1))
        angle = (angle - angles[0]) % (2 * np.pi) + angles[0]
        before = np.searchsorted(angles, angle, side="right") - 1
        return before, (angle - angles[before]) / np.maximum(gaps[before], 1e-12)

    before, between = other_end(fans)
    on_view = fans + (np.rint(between) - between) * gaps[before] / 2 * (1 - 1e-6)
    fans = np.where((np.arange(count) % 2 == 0) & (np.abs(on_view) < widest), on_view, fans)
    before, between = other_end(fans)
    kept = bridged[before] & (shares[-1] > 0)
    return np.stack([first, before, (before + 1) % len(angles)])[:, kept], fans[kept], between[kept]


def disagreement_by_shift(band: Band, pairs: Pairs, places: np.ndarray, shifts: range) -> np.ndarray:
    """For each shift by whole pixels of the band, how far the ends differ against how far unrelated rays do."""
    rows, columns = np.rint(band.indices(places)).astype(int)
    inside = ((rows >= 0) & (rows < band.images.shape[1])).all(axis=0)
    width, starts = band.images.shape[2], columns + shifts.start
    # Beyond the detector lies NaN. Each ray reads a run of its row, one value for each shift.
    wanted, which = np.unique(pairs.views * band.images.shape[1] + rows * inside, return_inverse=True)
    roots = np.exp(band.images.reshape(-1, width)[wanted] / -2)
    padded = np.full((len(wanted), width + 2 * len(shifts)), np.nan, np.float32)
    padded[:, len(shifts) : -len(shifts)] = roots
    padded[:, len(shifts) + 1 : -len(shifts) - 1] = (roots[:, :-2] + roots[:, 2:]) / 4 + roots[:, 1:-1] / 2
    runs = sliding_window_view(padded, len(shifts), axis=1)
    own, before, after = runs[which, np.where(inside, np.clip(starts + len(shifts), 0, width + len(shifts)), 0)]
    other = before + pairs.between.astype(np.float32)[:, None] * (after - before)
    difference = own - other
    seen = ~np.isnan(difference)
    difference, common = (np.where(seen, each, 0) for each in (difference, own + other))
    count = np.maximum(seen.sum(axis=0), 1).astype(np.float32)
    common = (common - common.sum(axis=0) / count) * seen
    unrelated, apart = (np.einsum("ps,ps->s", each, each) for each in (common, difference))
    return np.where(count >= 2 * GROUPS, (apart + 1e-8 * count) / (unrelated + 1e-8 * count), np.inf)
