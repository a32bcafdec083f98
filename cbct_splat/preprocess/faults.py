"""The faults of single pixels, which must be found before binning spreads them: defects, zingers and clipping."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cbct_splat.arrays import Array, to_host
from cbct_splat.disk.checkpoint import State
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.preprocess.air import seen_air
from cbct_splat.preprocess.blanks import dark_views
from cbct_splat.preprocess.cells import Cells
from cbct_splat.preprocess.defects import bad_pixels, between_margins
from cbct_splat.preprocess.pixels import mender
from cbct_splat.preprocess.responses import LEAST_STEP
from cbct_splat.preprocess.zingers import REACH, Zingers, without
from cbct_splat.scanner.noise import clipping_level, roughness
from cbct_splat.scanner.scan import Scan, batches

SAMPLE_VIEWS = 12
RUN_PIXELS = 2**24  # that are searched for zingers at once: a card waits for the answer to each search


def _window(images: Array, bad: np.ndarray, air: float, sideways: bool) -> np.ndarray:
    """The first pixel and the shape of what is kept. A dead side that the shadow reaches is cut off, not invented."""
    window, across = np.array([(0, 0), images.shape[1:]]), int(not sideways)
    inner = between_margins(bad.T if sideways else bad)
    if bad.any() and inner.stop - inner.start < window[1, across]:
        ends = to_host(images[:, [0, -1]].transpose(0, 2, 1) if sideways else images[:, :, [0, -1]])
        shadowed = (ends > air + LEAST_STEP).mean(axis=(0, 1)) > 0.01
        start, stop = np.where(shadowed, (inner.start, inner.stop), (0, window[1, across]))
        window[:, across] = start, stop - start
    return window


class PixelFaults(NamedTuple):
    bad: np.ndarray
    window: np.ndarray
    zingers: Zingers | None
    ceiling: float | None
    noise: float

    @classmethod
    def of(cls, scan: Scan, mend: bool = True) -> PixelFaults:
        """From a sample of the views. Without `mend`, only the clipping is looked for."""
        sideways, count = Orbit.of(scan.geometry).is_sideways, len(scan.geometry)
        few = scan[np.linspace(0, count, min(SAMPLE_VIEWS, count), endpoint=False).astype(int)].loaded()
        if (dark := dark_views(Cells.of(few.projections, 0.0, sideways))).any():
            few = few[np.flatnonzero(~dark)]
        images, noise = few.sample(SAMPLE_VIEWS), roughness(few)  # a copy, so it may be mended in place
        bad = bad_pixels(images, scan.geometry, noise) if mend else np.zeros((1, 1), bool)
        if bad.any():
            mender(bad)(images)
        air, zingers = 0.0, None
        if mend:
            cells = Cells.of(images, noise, sideways)
            brightest = float(cells.ranked(0.02).min())
            air = min(brightest, 0.0) if seen_air(cells) is None else brightest
            zingers = Zingers.of(images, air, noise) if min(bad.shape) > REACH else None
        ceiling = clipping_level(images) if scan.ceiling is None else scan.ceiling
        return cls(bad, _window(images, bad, air, sideways), zingers, ceiling, noise)

    def state(self) -> State:
        optional = {"zingers": self.zingers, "ceiling": self.ceiling}
        given = {name: np.array(value) for name, value in optional.items() if value is not None}
        return {"bad": self.bad, "window": self.window, "noise": self.noise, **given}

    @classmethod
    def restored(cls, state: State) -> PixelFaults:
        zingers = Zingers(*state["zingers"].tolist()) if "zingers" in state else None
        ceiling = float(state["ceiling"]) if "ceiling" in state else None
        return cls(state["bad"], state["window"], zingers, ceiling, state["noise"])

    def mended(self, scan: Scan) -> tuple[Scan, np.ndarray]:
        """And the number of zingers in each view, which for a stored scan fills in as the views are read."""
        zingers, counts = self.zingers, np.zeros(len(scan.geometry), int)
        mend, geometry = mender(self.bad) if self.bad.any() else None, scan.geometry
        (top, left), (height, width) = first, shape = self.window.tolist()
        if tuple(shape) != geometry.detector_shape:
            geometry = geometry.window(tuple(first), tuple(shape))

        def change(images: Array, views: slice) -> Array:
            images = mend(images.copy()) if mend else images
            if zingers and (places := zingers.find(images)).size:
                counts[views] = np.bincount(places[0], minlength=len(images))
                images = without(images if mend else images.copy(), places)
            return images[:, top : top + height, left : left + width]

        runs = (scan.projections[views] for views in batches(scan.geometry, RUN_PIXELS))
        if mend or (zingers and (scan.is_stored or any(zingers.find(run).size for run in runs))):
            scan = scan.mapped(change, geometry)
        return scan if scan.ceiling == self.ceiling else replace(scan, ceiling=self.ceiling), counts
