"""The circle that best describes a trajectory, the share of each ray in it, and the field of view."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.messages import warn

MISSING_DIRECTIONS = 0.05  # a point that lacks this share of its directions is streaked
UNMEASURED = 0.25  # of the radius: less is the rim, which any slight offset of the axis costs


def _ease(x: np.ndarray) -> np.ndarray:
    x = np.clip(x, 0, 1)
    return x * x * (3 - 2 * x)


@dataclass(frozen=True, eq=False)
class Orbit:
    """`angles` are the sources' places about `axis` through `centre`: radians from the first past the widest gap."""

    geometry: ConeBeam
    centre: np.ndarray
    axis: np.ndarray
    angles: np.ndarray
    first_angle: float  # of that first source, from +x, or from +y about an axis along x

    @classmethod
    def of(cls, geometry: ConeBeam) -> Orbit:
        # The axis is the one of the detector's directions that stays put as the scanner turns.
        steps = [
            step / np.linalg.norm(step, axis=1, keepdims=True) for step in (geometry.row_steps, geometry.column_steps)
        ]
        normals = np.cross(*steps)
        _, spread, directions = np.linalg.svd(
            np.vstack([normals - normals.mean(axis=0), np.zeros((2, 3))]), full_matrices=False
        )
        axis = directions[2] if spread[1] > 1e-3 * spread[0] > 0 else steps[0][0]
        axis = axis * np.sign(axis[np.argmax(np.abs(axis))])
        zero = np.cross(np.cross(axis, np.eye(3)[int(abs(axis[0]) > 0.9)]), axis)
        plane = np.array([zero, np.cross(axis, zero)]) / np.linalg.norm(zero)
        flat = geometry.sources @ plane.T
        circle, _, rank, _ = np.linalg.lstsq(np.c_[2 * flat, np.ones(len(flat))], (flat**2).sum(axis=1), rcond=1e-9)
        middle = circle[:2] if rank == 3 else np.zeros(2)  # under three views show no circle
        angles = np.arctan2(*(flat - middle).T[::-1])
        ordered = np.sort(angles)
        first = ordered[np.argmax(np.diff(ordered, prepend=ordered[-1] - 2 * np.pi))]
        centre = middle @ plane + axis * (geometry.sources @ axis).mean()
        return cls(geometry, centre, axis, (angles - first) % (2 * np.pi), float(first))

    @property
    def radii(self) -> np.ndarray:
        return np.linalg.norm(self.inward, axis=1)

    @property
    def inward(self) -> np.ndarray:
        """From each source to the nearest point of the axis."""
        towards = self.centre - self.geometry.sources
        return towards - np.outer(towards @ self.axis, self.axis)

    @property
    def is_planar(self) -> bool:
        """Whether the source stays in one plane, to within a fiftieth of the detector's height or a few pixels."""
        pixel = self.geometry.pixel_at(self.centre)[0]
        return bool(np.ptp(self.geometry.sources @ self.axis) < pixel * max(self.geometry.detector_shape[0] / 50, 4))

    @property
    def is_sideways(self) -> bool:
        """Whether the axis runs along the detector's rows, not its columns."""
        row, column = (
            abs(step[0] @ self.axis) / np.linalg.norm(step[0])
            for step in (self.geometry.row_steps, self.geometry.column_steps)
        )
        return bool(column > row)

    def upright(self) -> Orbit:
        """This orbit, with rows and columns swapped if it is sideways."""
        return Orbit.of(self.geometry.transposed()) if self.is_sideways else self

    def _gaps(self) -> tuple[np.ndarray, np.ndarray, bool]:
        """The views by angle, the gap before each and after the last, and whether they close the circle."""
        order = np.argsort(self.angles)
        gaps, rest = np.diff(self.angles[order]), 2 * np.pi - self.angles.max()
        closed = bool(not gaps.any() or rest < 2.5 * np.quantile(gaps[gaps > 0], 0.9))
        end = rest if closed else self.angles.max() / len(gaps)
        return order, np.r_[end, gaps, end], closed

    @property
    def arc_deg(self) -> float:
        return float(np.degrees(self._gaps()[1][1:].sum()))

    def fan_angles(self, columns: np.ndarray) -> np.ndarray:
        """The angle about the axis from the ray that meets it to that of each column, (view, column)."""
        sideways, inward = (
            self.geometry.along_middle_row(v, columns) for v in (np.cross(self.axis, self.inward), self.inward)
        )
        return np.arctan2(sideways, inward)

    def _fan_limits(self) -> np.ndarray:
        return np.median(np.sort(self.fan_angles(np.array([-0.5, self.geometry.detector_shape[1] - 0.5]))), axis=0)

    def long_side(self) -> int:
        """0 if the detector's first column lies further from the axis than its last, else 1."""
        upright = self.upright()
        ends = upright.fan_angles(np.array([0, upright.geometry.detector_shape[1] - 1]))
        return int(np.abs(np.median(ends, axis=0)).argmax())

    def views_of_a_point(self) -> int:
        """How many views see the middle of the scan: on a helix, only some."""
        if self.is_planar:
            return len(self.geometry)
        places, shape = np.hstack(self.geometry.locate(self.centre)[:2]), np.array(self.geometry.detector_shape)
        return max(int((np.abs(places - (shape - 1) / 2) < shape / 2).all(axis=1).sum()), 1)

    def ray_shares(self) -> np.ndarray:
        """The angle that each (view, column) stands for, split smoothly with the ray that runs the other way.

        One rule covers full turns (a half), short scans (Parker's weights), offset detectors and uneven steps.
        Off a plane, every ray counts alike.
        """
        if not self.is_planar:
            return np.full((len(self.geometry), self.geometry.detector_shape[1]), np.pi / len(self.geometry))
        order, gaps, closed = self._gaps()
        steps = np.empty(len(order))
        steps[order] = (gaps[1:] + gaps[:-1]) / 2
        low, high = self._fan_limits()

        def trust(angle: np.ndarray, fan: np.ndarray) -> np.ndarray:
            across = _ease(np.minimum(fan - low, high - fan) / max(min(-low, high), 1e-9))
            if closed:
                return across
            angle = (angle + gaps[0] / 2) % (2 * np.pi)
            return across * _ease(np.minimum(angle, gaps[1:].sum() - angle) / (high - low + 0.2))

        fans, angles = self.fan_angles(np.arange(self.geometry.detector_shape[1])), self.angles[:, None]
        own = trust(angles, fans) + 1e-12
        return steps[:, None] * own / (own + trust(angles + np.pi + 2 * fans, -fans))

    @property
    def radius_mm(self) -> float:
        """Of the scanned cylinder."""
        return float(np.median(self.radii) * np.sin(np.abs(self.upright()._fan_limits()).max()))

    def unmeasured_share(self, radius_mm: float | None = None) -> float:
        """The share of the scanned cylinder's radius, or of another, at which no ray covers some of the directions."""
        if len(self.geometry) < 3 or not self.is_planar or self._gaps()[2]:
            return 0.0
        arc = np.radians(self.arc_deg)
        sines = np.linspace(0, (radius_mm or self.radius_mm) / np.median(self.radii), 100)
        (low, high), fans = self.upright()._fan_limits(), np.arcsin(np.minimum(sines, 1))
        # The lines at one distance from the axis fill a turn, of which each side of the detector covers one arc.
        between_arcs = np.maximum(np.pi + 2 * fans - arc, 0) + np.maximum(np.pi - 2 * fans - arc, 0)
        unseen = np.where(fans <= min(-low, high), between_arcs, 2 * np.pi - arc)
        return float(np.mean(unseen > 2 * np.pi * MISSING_DIRECTIONS))

    def warn_if_unmeasured(self, radius_mm: float | None = None) -> None:
        """Say so if the arc is too short for this detector."""
        if (share := self.unmeasured_share(radius_mm)) < UNMEASURED:
            return
        low, high = np.degrees(self.upright()._fan_limits())
        is_offset = bool(min(-low, high) < (1 - UNMEASURED / 2) * max(-low, high))
        part = "" if share == 1 else f"the outer {share:.0%} of the radius of "
        needed = "a full turn" if is_offset else f"at least {math.ceil(180 + high - low)} degrees"
        warn(
            f"an arc of {self.arc_deg:.0f} degrees{' with an offset detector' * is_offset} leaves directions "
            f"unmeasured in {part}the scanned cylinder, where the volume will be streaked and its values wrong: "
            f"scan {needed}, or check the angles and the offsets"
        )

    def check_plausible(self) -> None:
        """Refuse a scan whose numbers can only come from a slip of units or of columns."""
        if len(self.geometry) >= 3 and self.is_planar:
            self._check_fan()
        along, down = self.geometry.column_steps, self.geometry.row_steps
        if (np.abs((along * down).sum(axis=1)) > 0.2 * np.linalg.norm(np.cross(along, down), axis=1)).any():
            raise InputError("the detector's rows and columns are far from a right angle: check the vectors")
        field = self.field_of_view()
        if math.prod(field.shape) > 64 * len(self.geometry) * max(self.geometry.detector_shape) ** 3:
            raise InputError(
                f"these views span {field.shape} voxels, far more than they have rays for: check the vectors"
            )

    def _check_fan(self) -> None:
        low, high = np.degrees(self.upright()._fan_limits())
        if high - low > 120:
            pitch = self.geometry.pitch_mm[1]
            raise InputError(
                f"with pixels of {pitch:g} mm the detector spans {high - low:.0f} degrees: "
                "pixel_mm is the size of one pixel in mm, not a number of pixels or of micrometres"
            )
        if low > 0 or high < 0:
            raise InputError("the axis of rotation falls beside the detector: offsets are in mm, not in pixels")

    def field_of_view(self) -> Grid:
        """The box around the cylinder that the scan sees, at the detector's resolution."""
        if self.is_sideways:
            return self.upright().field_of_view()
        rows, columns = self.geometry.detector_shape
        rays = self.geometry.rays(np.array([-0.5, rows - 0.5]), (columns - 1) / 2)
        reach = self.radii[:, None] ** 2 / np.einsum("vrx,vx->vr", rays, self.inward)
        heights = (self.geometry.sources - self.centre) @ self.axis + (reach * (rays @ self.axis)).T
        size = np.ptp(heights) * np.abs(self.axis) + 2 * self.radius_mm * np.sqrt(np.maximum(1 - self.axis**2, 0))
        voxel = float(self.geometry.pixel_at(self.centre).min())
        centre = self.centre + self.axis * (heights.max() + heights.min()) / 2
        shape = tuple(max(math.ceil(side / voxel - 0.01), 1) for side in size[::-1])
        return Grid(shape, voxel, tuple(np.round(centre / voxel, 6) * voxel))
