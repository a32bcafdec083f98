"""Dead and hot pixels, lines, patches and margins.

A defect ends abruptly, at the same pixels in every view. So may a wire on the axis, or the wall of a centred tube. But
those pass the shadow of the rest on, have the noise of their photons, and are symmetric about the axis.
"""

from __future__ import annotations

from functools import cached_property
from itertools import islice

import numpy as np
from scipy import ndimage

from cbct_splat.arrays import Array, to_host
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.messages import warn
from cbct_splat.preprocess.regions import Regions
from cbct_splat.preprocess.responses import LARGE_STEP, LEAST_STEP, LINE_WINDOW, QUIET, SPECK, Responses, Sign, excess

LEAST_VIEWS = 8
LEAST_ARC_DEG = 120  # over less, a part of the sample stays put wherever it is
ABRUPT = 0.15  # the slope beside an edge, for each unit of its step
MOSTLY, WHOLLY = 0.6, 0.85  # the share of an outline that must be abrupt: without a mirror image, and with one
METAL_STEP = 3.0  # the most of its step that counts where it may be opaque metal's, which is steep too
TWIN = 0.3  # of the step: a mirror image that falls between pixels may be this faint
WIDEST_GAP = 0.08  # of the detector's width: interpolation across more invents too much
LEAST_AIR = 0.01  # of the pixels: if so many read zero with noise, the air is not saturated
MOST_HOT = 0.15  # of the detector: a larger area that is bright and still is air


class _Evidence:
    """What speaks for and against each region of suspects. Every property has one entry a region."""

    def __init__(self, responses: Responses, suspects: np.ndarray, axes: tuple[int, ...]) -> None:
        self.responses, self.suspects = responses, suspects
        self.regions = regions = Regions.of(suspects)
        self.edges, self.walks = regions.outline(suspects, axes)
        level, spread = responses.level.ravel()[self.walks], responses.spread.ravel()[self.walks]
        steps = np.hypot(np.diff(level, axis=0), np.diff(spread, axis=0))
        self.step, self.slope = steps[0], steps[1:].max(axis=0)
        self.clear = self.step > LEAST_STEP + 4 * responses.photon_noise.ravel()[self.walks[1]]
        self.clear &= level[1] < responses.starved
        self.level, self.spread, self.photon_noise = (
            regions.means(each[regions.rows, regions.columns])
            for each in (responses.level, responses.spread, responses.photon_noise)
        )
        loudness = spread[:2] / responses.photon_noise.ravel()[self.walks[:2]]
        self.quieter = regions.means(loudness[0], self.edges) < 2 * QUIET * regions.means(loudness[1], self.edges)
        self.beside = regions.means(level[1], self.edges)
        self.clear_share = regions.means(self.clear, self.edges)

    def abrupt(self, largest_step: float) -> np.ndarray:
        """The share of the outline. A hot area has no step in air, which says nothing against it."""
        voting = self.clear | (self.slope > ABRUPT * LEAST_STEP)
        sharp = self.clear & (self.slope < ABRUPT * np.minimum(self.step, largest_step))
        return self.regions.means(sharp[voting], self.edges[voting])

    def abrupt_on_average(self) -> np.ndarray:
        """Along a faint line the texture beside it cancels, and so does a slope that runs through it."""
        steps = np.diff(self.responses.level.ravel()[self.walks], axis=0)
        step, *slopes = (np.abs(self.regions.means(each, self.edges)) for each in steps)
        return (np.maximum(*slopes) < ABRUPT / 2 * step) & (step < LARGE_STEP)

    def view_by_view(self, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether the regions `asked` ignore the shadow that passes over them, and whether their edges last."""
        regions, chosen = self.regions, asked[self.regions.numbers[self.edges]] & self.clear
        edges, places = self.edges[chosen], np.divmod(self.walks[:2, chosen], self.suspects.shape[1])
        inside, outside = to_host(self.responses.images[:, places[0], places[1]]).swapaxes(0, 1)
        own, passing = (regions.means(each.std(axis=0), edges) for each in (inside, outside))
        noise = regions.means(self.responses.photon_noise[places[0][1], places[1][1]], edges)
        stuck = (own < QUIET * passing) & (noise < QUIET * passing)
        # What passes through a pixel in some views only is the sample. A stuck value meets the sample's now and then.
        lasting = (np.abs(inside - outside) > LEAST_STEP / 2).mean(axis=0)
        return stuck, regions.means(lasting > np.where(stuck, 0.5, 0.8)[regions.numbers[edges]], edges) > 0.5

    def _across_axis(self, image: np.ndarray) -> np.ndarray:
        """At the mirror image of each pixel, for each axis. Beyond the detector, the pixel's own value."""
        rows, columns = self.regions.rows, self.regions.columns
        twins = np.round(2 * self.responses.axes[:, None]).astype(int) - columns
        return image[rows, np.where((twins < 0) | (twins >= image.shape[1]), columns, twins)]

    def has_twin(self, as_line: bool) -> np.ndarray:
        """Whether something as dark, or as bright, lies about opposite. That may be the region itself."""
        regions = self.regions
        level = excess(self.responses.level) if as_line else self.responses.level
        base = 0.0 if as_line else self.beside[regions.numbers]
        own = level[regions.rows, regions.columns] - base

        def within(side: int) -> np.ndarray:
            window = 1 if as_line else side, side
            extremes = ndimage.maximum_filter(level, window), ndimage.minimum_filter(level, window)
            high, low = (self._across_axis(each) - base for each in extremes)
            return regions.means((np.where(own > 0, high, low) * own > TWIN * own**2).any(axis=0)) > 0.5

        # The detector may be rolled. But in so wide a search, a speck would find some other speck.
        return np.where(regions.sizes > SPECK, within(3 + 2 * (len(level) // 50)), within(3))

    @cached_property
    def may_be_clipped(self) -> np.ndarray:
        """The darkest pixels may be constant without a fault, and so may saturated air, on both sides of the axis."""
        responses, regions = self.responses, self.regions
        constant = regions.means(responses.spread[regions.rows, regions.columns] == 0) > 1 - WHOLLY
        darkest = self.level > min(float(responses.level.max()) - LEAST_STEP, responses.starved)
        symmetric = np.max([regions.means(each) for each in self._across_axis(self.suspects)], axis=0) > MOSTLY
        live_air = ((np.abs(responses.level) < LEAST_STEP / 4) & (responses.spread > 0)).mean() > LEAST_AIR
        hot = live_air & (self.level < -LEAST_STEP / 2)
        return (self.level > responses.starved) | (constant & (darkest | (symmetric & ~hot)))

    def touches(self, axis: int, end: int) -> np.ndarray:
        places = (self.regions.rows, self.regions.columns)[axis]
        return self.regions.means(places == end % self.suspects.shape[axis]) > 0

    @cached_property
    def rows_on_axis(self) -> np.ndarray:
        near = np.abs(self.regions.columns - self.responses.axes[:, None]) < 0.51
        return np.max([self.regions.means(each) for each in near], axis=0) * self.regions.sizes

    @cached_property
    def may_be_metal(self) -> np.ndarray:
        """Metal on the axis has the noise of its photons, or reads a constant where it is clipped."""
        regions, (stated, shown), height = self.regions, self.responses.axes, len(self.suspects)
        constant, column = self.spread == 0, regions.means(regions.columns)
        natural = constant | (self.level > self.responses.starved) | (self.spread > 2 * QUIET * self.photon_noise)
        centred = (np.abs(column - stated) < 0.3) | (
            np.abs(column - shown) < (0.55 if abs(shown - stated) >= 1 else 0.3)
        )
        centred &= ~(self.touches(1, 0) | self.touches(1, -1))
        bulky = (self.rows_on_axis > height / 2) & (regions.sizes > MOST_HOT * self.suspects.size)
        dead_pixel = constant & (regions.sizes == 1) & (height > 1)  # so small a bead is not opaque
        return (self.level > self.beside) & natural & (centred | bulky) & ~dead_pixel


def _judged(evidence: _Evidence, sign: Sign, axes: tuple[int, ...], least: int) -> np.ndarray:
    """Which regions end as defects do, and are not explained by a sample that is round about the axis."""
    responses, sizes, darker = evidence.responses, evidence.regions.sizes, evidence.level > evidence.beside
    found = (evidence.clear_share > 0.2) & (sizes >= least) & (evidence.beside < responses.starved)
    if not found.any():
        return found
    ends, sides = (evidence.touches(axis, 0) | evidence.touches(axis, -1) for axis in (0, 1))
    may_be_air = (sizes > MOST_HOT * evidence.suspects.size) | ((ends | sides) & (sign is Sign.STILLNESS))
    abrupt = evidence.abrupt(np.inf) >= np.where(sizes > SPECK, MOSTLY, 0.5)
    if as_line := axes == (1,) and least > 1:
        abrupt |= evidence.abrupt_on_average()
    found &= (darker | ~may_be_air) & (abrupt | (sign is Sign.SILENCE) | ((axes == (1,)) & ~darker))
    if not found.any():
        return found
    stuck, lasting = evidence.view_by_view(found)
    if not (found := found & lasting).any():
        return found

    unlike_a_disc = (sign is not Sign.CONTRAST) & ((evidence.level > responses.starved) | (evidence.rows_on_axis == 0))
    margin = unlike_a_disc & darker & sides
    blocked = unlike_a_disc & (np.abs(evidence.level - evidence.beside) > LARGE_STEP)
    blocked &= (sign is Sign.STILLNESS) | (evidence.level > responses.starved)
    unresponsive = stuck | blocked | (evidence.quieter & (sign is Sign.SILENCE))
    beyond_doubt = unresponsive & (evidence.abrupt(METAL_STEP) >= WHOLLY)
    defect = abrupt & (margin | beyond_doubt | ~evidence.has_twin(as_line))
    if sign is Sign.SILENCE:
        defect |= evidence.quieter & (evidence.clear_share > MOSTLY) & ~evidence.may_be_clipped
    else:  # a disc in the plane of the orbit makes a row, and so does a gap between two parts
        gap = (np.abs(evidence.level - responses.bright) < LEAST_STEP / 2) & (evidence.rows_on_axis > 0)
        defect &= ~(gap & (evidence.rows_on_axis < LINE_WINDOW) & (sizes > LINE_WINDOW)) & (stuck | (axes != (0,)))
        defect |= stuck & ~darker & ~sides & (axes == (1,))  # no slit along the axis stays open while it turns
    return found & defect


def between_margins(bad: np.ndarray) -> slice:
    """The columns of an upright detector that are left without its dead sides."""
    alive = np.flatnonzero(~bad.all(axis=0))
    return slice(int(alive[0]), int(alive[-1]) + 1)


def _span(mask: np.ndarray) -> str:
    columns = np.flatnonzero(mask.any(axis=0))
    return f"{columns[0]} to {columns[-1]}"


def _warn_of_wide_areas(responses: Responses, lines: str) -> None:
    side = max(round(WIDEST_GAP * responses.bad.shape[1]), LINE_WINDOW) + 1
    wide, inner = np.zeros_like(responses.bad), between_margins(responses.bad)
    wide[:, inner] = ndimage.minimum_filter(responses.bad[:, inner], side, mode="constant", cval=len(wide) < side)
    wide &= responses.level > responses.bright + LEAST_STEP
    if wide.any():
        warn(
            f"a dead area of the detector around the {lines} {_span(wide)} hides a part of the sample, and is too wide "
            "to fill in faithfully: keep the sample's shadow clear of it"
        )


def _warn_of_metal(evidence: _Evidence, metal: np.ndarray, lines: str) -> None:
    """A thin, constant stripe down the whole axis may be a seam between tiles as well as an opaque wire."""
    height, width = evidence.suspects.shape
    thin = evidence.regions.sizes <= height * max(LINE_WINDOW // 2, width // 50)
    if (doubted := metal & thin & (evidence.spread == 0) & evidence.touches(0, 0) & evidence.touches(0, -1)).any():
        warn(
            f"the {lines} {_span(evidence.regions.mask(doubted, (height, width)))} on the axis of rotation see no "
            "light, and are taken for opaque metal: if they are dead, move the axis sideways and scan again"
        )


def bad_pixels(images: Array, geometry: ConeBeam, noise: float) -> np.ndarray:
    """The defects that `images`, a sample of the views of `geometry`, show: (row, column)."""
    orbit = Orbit.of(geometry)
    sideways = orbit.is_sideways
    upright, lines = (images.transpose(0, 2, 1), "rows") if sideways else (images, "columns")
    if len(images) < LEAST_VIEWS or upright.shape[2] < LINE_WINDOW:
        return np.zeros(images.shape[1:], bool)
    responses = Responses(upright, float(np.median(geometry.locate(orbit.centre)[not sideways])), noise)
    spared = np.zeros_like(responses.bad)
    for suspects, sign, axes, least in islice(responses.suspects(), None if orbit.arc_deg >= LEAST_ARC_DEG else 1):
        if not (suspects := suspects & ~responses.bad & ~spared).any():
            continue
        evidence = _Evidence(responses, suspects, axes)
        if not (found := _judged(evidence, sign, axes, least)).any():
            continue
        metal = found & evidence.may_be_metal
        _warn_of_metal(evidence, metal, lines)
        spared |= ndimage.maximum_filter(evidence.regions.mask(metal, spared.shape), 3)
        if (found := found & ~metal).any():
            responses.mend(evidence.regions.mask(found, spared.shape))
    if responses.bad.any():
        _warn_of_wide_areas(responses, lines)
    return responses.bad.T if sideways else responses.bad
