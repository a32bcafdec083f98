"""A scan: its projections, and what is known of how they were taken."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from cbct_splat.arrays import Array, namespace, to_host
from cbct_splat.disk.views import StoredViews, stamp
from cbct_splat.errors import InputError
from cbct_splat.geometry.cone_beam import ConeBeam, bin_layout
from cbct_splat.geometry.grid import Grid
from cbct_splat.memory import require_memory
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.scanner.detector import Detector

LARGEST_LINE_INTEGRAL = 80.0  # exp(-80) is near the end of float32, and far past any detector's range
MOST_VIEWS = 2**15  # in a batch: a CUDA launch has room for under 65,536
LEAST_LINE_INTEGRAL = -25.0  # -log of the counts of a 32-bit detector


def batches(geometry: ConeBeam, pixels: int = 2**20) -> Iterator[slice]:
    """Runs of views that hold about `pixels` pixels, but at least eight views, which share one pass over a volume."""
    views, step = len(geometry), min(max(pixels // math.prod(geometry.detector_shape), 8), MOST_VIEWS)
    return (slice(start, min(start + step, views)) for start in range(0, views, step))


@dataclass(frozen=True, eq=False)
class Scan:
    """`projections` are -log(I / I0), (view, row, column), in a NumPy or CuPy array, or on disk.

    `grid` is the default grid. The pixels that read `ceiling` or more are clipped: the object is at least that opaque.
    This is their mask, which takes no memory, and which `corrected` and `binned` carry over.
    `detector` holds what the user knows of the blur and the glare. It is in mm, so binning leaves it as it is.
    """

    projections: Array
    geometry: ConeBeam
    spectrum: Spectrum | None = None
    grid: Grid | None = None
    notes: dict[str, str] = field(default_factory=dict)  # what a reader understood and assumed
    warnings: tuple[str, ...] = ()  # that were given while it was read
    ceiling: float | None = None
    detector: Detector = field(default_factory=Detector)

    def __post_init__(self) -> None:
        for name, kind in (("geometry", ConeBeam), ("spectrum", Spectrum), ("grid", Grid), ("detector", Detector)):
            value = getattr(self, name)
            if not isinstance(value, kind) and (value is not None or name in ("geometry", "detector")):
                raise InputError(f"the scan's {name} must be a {kind.__name__}, not {type(value).__name__}")
        projections = self.projections
        if not isinstance(projections, StoredViews | np.memmap):
            projections = namespace(projections).asarray(projections)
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
        if isinstance(projections, np.memmap):
            object.__setattr__(self, "projections", checked(StoredViews.of(projections, stamp([projections.filename]))))
        elif not isinstance(projections, StoredViews):
            for views in batches(self.geometry):
                _checked(projections[views], views)

    @property
    def is_stored(self) -> bool:
        """Whether the projections stay on disk."""
        return isinstance(self.projections, StoredViews)

    def loaded(self) -> Scan:
        """This scan with its projections in memory."""
        if self.is_stored:
            require_memory(4 * self.projections.size, "reading the whole scan")
        return self.with_projections(to_host(self.projections)) if self.is_stored else self

    def __getitem__(self, views: slice | np.ndarray) -> Scan:
        """Some of the views."""
        return replace(self, projections=self.projections[views], geometry=self.geometry[views])

    def sample(self, count: int) -> Array:
        """At most `count` evenly spaced images, as float32 in memory. Those on a card stay there."""
        return namespace(self.projections).asarray(self.projections[:: -(-len(self.geometry) // count)], np.float32)

    def with_projections(self, projections: Array) -> Scan:
        return self if projections is self.projections else replace(self, projections=projections)

    def binned(self, factor: int) -> Scan:
        """The scan of a detector with pixels `factor` times as large: intensities are averaged, leftover edges cut."""
        if factor != int(factor) or factor < 1:
            raise InputError(f"the binning must be a whole number from 1 up, not {factor!r}")
        if factor == 1:
            return self
        xp, whole = namespace(self.projections), int(factor)

        def binned(images: Array, _: slice) -> Array:
            pixels = xp.exp(-images)
            light = bin_means(pixels, whole)
            if self.ceiling is None:
                return -xp.log(light)
            mostly_clipped = 2 * bin_means(pixels * (images >= self.ceiling), whole) > light
            return _held(-xp.log(light), mostly_clipped, self.ceiling)

        return self.mapped(binned, self.geometry.binned(whole))

    def corrected(self, change: Callable[[Array, slice], Array], lowering: float = 0.0) -> Scan:
        """`mapped` by a change of values that lowers the ceiling by `lowering`. Clipped pixels stay clipped."""

        def bounded(images: Array, views: slice) -> Array:
            return namespace(images).clip(change(images, views), LEAST_LINE_INTEGRAL, LARGEST_LINE_INTEGRAL)

        if (old := self.ceiling) is None:
            return self.mapped(bounded)
        new = float(np.float32(min(old - lowering, LARGEST_LINE_INTEGRAL)))
        held = self.mapped(lambda images, views: _held(bounded(images, views), images >= old, new))
        return replace(held, ceiling=new)

    def mapped(self, change: Callable[[Array, slice], Array], geometry: ConeBeam | None = None) -> Scan:
        """The scan after `change`, which takes some float32 images and their views. A stored scan stays stored."""
        geometry = self.geometry if geometry is None else geometry
        if self.is_stored:
            out = self.projections.mapped(change, geometry.detector_shape)
        else:
            out = namespace(self.projections).empty((len(geometry), *geometry.detector_shape), np.float32)
            for views in batches(self.geometry):
                out[views] = change(self.projections[views].astype(np.float32, copy=False), views)
        return replace(self, projections=out, geometry=geometry)


def _held(images: Array, clipped: Array, ceiling: float) -> Array:
    xp = namespace(images)
    return xp.where(clipped, xp.maximum(images, ceiling), images)


def bin_means(images: Array, factor: int) -> Array:
    """The means of the bins of `ConeBeam.binned`."""
    if factor == 1:
        return images
    (top, left), (rows, columns), (high, wide) = bin_layout(images.shape[1:], factor)
    tall: Array = sum(images[:, top + k : top + rows * high : high] for k in range(high))
    return sum(tall[:, :, left + k : left + columns * wide : wide] for k in range(wide)) / (high * wide)


def checked(views: StoredViews) -> StoredViews:
    """The same views, each refused as it is read if its values cannot be line integrals."""
    return views.mapped(_checked, views.image_shape)


def _checked(part: Array, views: slice) -> Array:
    if LEAST_LINE_INTEGRAL <= float(part.min()) <= float(part.max()) <= LARGEST_LINE_INTEGRAL:
        return part
    xp = namespace(part)
    view, row, column = (
        int(index) for index in xp.argwhere(~((part >= LEAST_LINE_INTEGRAL) & (part <= LARGEST_LINE_INTEGRAL)))[0]
    )
    value, place = float(part[view, row, column]), f"view {views.start + view}, row {row}, column {column}"
    if np.isfinite(value):
        raise InputError(f"the projections hold {value:g} at {place}: they must be -log(I / I0), not raw counts")
    raise InputError(f"the projections hold NaN or infinity, first at {place}: a dead pixel, or the log of zero?")
