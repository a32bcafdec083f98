"""Views without the sample's shadow: the beam was off, or the sample was out of it.

A sample can darken a view or leave it too, but only as fast as it turns.
"""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from cbct_splat.geometry.orbit import Orbit
from cbct_splat.messages import warn
from cbct_splat.preprocess.cells import OPAQUE, Cells

DARKER = 1.0  # in -log T: what the brightest part of a view loses when the beam goes off, at the least
THICKER = 1.5  # no sample that covers the detector grows by this factor from one view to the next
FAINT = 0.3  # of the usual shadow and of the usual contrast: a view with less of both is empty
WIDEST_GAP = np.radians(10)  # between the directions that are left: a wider one makes streaks
FASTEST = 1.5  # a point near the source crosses the detector this much faster than one on the axis


def _runs(suspects: np.ndarray) -> list[tuple[slice, np.ndarray]]:
    """Each run of suspects, and the views just before and after it."""
    runs = [run for (run,) in ndimage.find_objects(ndimage.label(suspects)[0])]
    return [(run, np.array([view for view in (run.start - 1, run.stop) if 0 <= view < len(suspects)])) for run in runs]


def dark_views(cells: Cells) -> np.ndarray:
    brightest, typical, darkest = cells.ranked(0.02, 0.5, 0.98)
    usual, dark = float(np.quantile(brightest, 0.25)), np.zeros(len(brightest), bool)
    for run, flanks in _runs(brightest > usual + DARKER):
        # The view at either end may have had the beam for a part of its time.
        ends = [slice(0, 2) if flank < run.start else slice(-2, None) for flank in flanks]
        bright_ends, typical_ends = (np.array([each[run][end].max() for end in ends]) for each in (brightest, typical))
        even = np.median((darkest - brightest)[run]) < FAINT * (darkest - brightest)[flanks]
        thickest = brightest[flanks] + np.where(even, 0, (THICKER - 1) * brightest[flanks].clip(0))
        # A shadow that comes to cover the last of the air leaves the rest of the view as it was.
        throughout = (typical[flanks] < OPAQUE) & (np.abs(typical_ends - typical[flanks]) > DARKER)
        dark[run] = (throughout & (bright_ends > thickest + DARKER)).all()
    return dark


def _cannot_leave(shadow: np.ndarray, turn: float, orbit: Orbit) -> bool:
    """Whether a part of `shadow` is too far from the detector's sides to be gone after a `turn`, in radians."""
    height, width = shadow.shape
    upright = orbit.upright().geometry
    axis = float(np.median(upright.locate(orbit.centre)[1])) / upright.detector_shape[1]
    margin = int(FASTEST * turn * max(axis, 1 - axis) * width) + 1
    inner = shadow[slice(None) if orbit.is_planar else slice(height // 3, height - height // 3), margin:-margin]
    return bool(inner.size and inner.max() > 0.5 * shadow.max())


def _widest_gap(angles: np.ndarray) -> float:
    directions = np.sort(angles % np.pi)
    return float(np.diff(directions, append=directions[0] + np.pi).max())


def blank_views(cells: Cells, orbit: Orbit) -> np.ndarray:
    """For each view, whether it is blank."""
    blank = dark_views(cells)
    lit = np.flatnonzero(~blank)
    values = cells.values[lit]
    air = np.quantile(cells.ranked(0.02)[0, lit], 0.75)
    shadow, contrast = values.mean(axis=(1, 2)) - air, np.ptp(values, axis=(1, 2))
    usual_shadow, usual_contrast = np.quantile([shadow, contrast], 0.75, axis=1)
    for run, flanks in _runs((shadow < FAINT * usual_shadow) & (contrast < FAINT * usual_contrast)):
        nearest = lit[np.clip(flanks, run.start, run.stop - 1)]
        turns = np.abs((orbit.angles[lit[flanks]] - orbit.angles[nearest] + np.pi) % (2 * np.pi) - np.pi)
        blank[lit[run]] = all(
            contrast[flank] > 2 * contrast[run].max() and _cannot_leave(values[flank] - air, turn, orbit)
            for flank, turn in zip(flanks, turns, strict=True)
        )
    if (gap := _widest_gap(orbit.angles[~blank])) > max(WIDEST_GAP, 2.5 * _widest_gap(orbit.angles)):
        warn(
            f"{blank.sum()} views are blank, and without them {np.degrees(gap):.0f} degrees of directions are missing, "
            "so edges along those are lost: check the tube and the shutter, and scan again"
        )
    return blank
