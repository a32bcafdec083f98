"""A scan: its projections, and what is known of how they were taken."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from cbct_splat.arrays import Array, namespace
from cbct_splat.errors import InputError
from cbct_splat.geometry import ConeBeam, bin_layout
from cbct_splat.grid import Grid
from cbct_splat.physics.spectrum import Spectrum

LARGEST_LINE_INTEGRAL = 80.0  # exp(-80) is near the end of float32, and far past any detector's range


def batches(geometry: ConeBeam, pixels: int = 2**20) -> Iterator[slice]:
    """Runs of views that hold about `pixels` pixels, but at least eight views, which share one pass over a volume."""
    views, step = len(geometry), max(pixels // math.prod(geometry.detector_shape), 8)
    return (slice(start, min(start + step, views)) for start in range(0, views, step))


@dataclass(frozen=True, eq=False)
class Scan:
    """`projections` are -log(I / I0), (view, row, column), in a NumPy or CuPy array. `grid` is the default grid."""

    projections: Array
    geometry: ConeBeam
    spectrum: Spectrum | None = None
    grid: Grid | None = None
    notes: dict[str, str] = field(default_factory=dict)  # what a reader understood and assumed

    def __post_init__(self) -> None:
        for name, kind in (("geometry", ConeBeam), ("spectrum", Spectrum), ("grid", Grid)):
            value = getattr(self, name)
            if not isinstance(value, kind) and (value is not None or name == "geometry"):
                raise InputError(f"the scan's {name} must be a {kind.__name__}, not {type(value).__name__}")
        xp = namespace(self.projections)
        projections = xp.asarray(self.projections)
        object.__setattr__(self, "projections", projections)
        expected = (len(self.geometry), *self.geometry.detector_shape)
        if projections.shape != expected:
            swapped = ": are their axes in another order?" if sorted(projections.shape) == sorted(expected) else ""
            raise InputError(
                f"the projections have the shape {projections.shape}, "
                f"but the geometry has (views, rows, columns) = {expected}{swapped}"
            )
        if projections.dtype.kind != "f":
            raise InputError(f"the projections must be floating-point values of -log(I / I0), not {projections.dtype}")
        for views in batches(self.geometry):
            part = projections[views]
            if not -LARGEST_LINE_INTEGRAL <= float(part.min()) <= float(part.max()) <= LARGEST_LINE_INTEGRAL:
                _refuse_values(part, views.start)

    def __getitem__(self, views: slice | np.ndarray) -> Scan:
        """Some of the views."""
        return replace(self, projections=self.projections[views], geometry=self.geometry[views])

    def with_projections(self, projections: Array) -> Scan:
        return self if projections is self.projections else replace(self, projections=projections)

    def binned(self, factor: int) -> Scan:
        """The scan of a detector with pixels `factor` times as large: intensities are averaged, leftover edges cut."""
        if factor != int(factor) or factor < 1:
            raise InputError(f"the binning must be a whole number from 1 up, not {factor!r}")
        if factor == 1:
            return self
        xp = namespace(self.projections)
        geometry = self.geometry.binned(int(factor))
        out = xp.empty((len(geometry), *geometry.detector_shape), np.float32)
        for views in batches(self.geometry):
            out[views] = -xp.log(
                bin_means(xp.exp(-self.projections[views].astype(np.float32, copy=False)), int(factor))
            )
        return replace(self, projections=out, geometry=geometry)


def bin_means(images: Array, factor: int) -> Array:
    """The means of the bins of `ConeBeam.binned`."""
    (top, left), (rows, columns), (high, wide) = bin_layout(images.shape[1:], factor)
    tall: Array = sum(images[:, top + k : top + rows * high : high] for k in range(high))
    return sum(tall[:, :, left + k : left + columns * wide : wide] for k in range(wide)) / (high * wide)


def _refuse_values(part: Array, first_view: int) -> None:
    xp = namespace(part)
    view, row, column = (int(index) for index in xp.argwhere(~(xp.abs(part) <= LARGEST_LINE_INTEGRAL))[0])
    value, place = float(part[view, row, column]), f"view {first_view + view}, row {row}, column {column}"
    if np.isfinite(value):
        raise InputError(f"the projections hold {value:g} at {place}: they must be -log(I / I0), not raw counts")
    raise InputError(f"the projections hold NaN or infinity, first at {place}: a dead pixel, or the log of zero?")
