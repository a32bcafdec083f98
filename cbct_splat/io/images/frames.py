"""Which images of a stack are views, and at which angles: flats and darks are often filed among them."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from cbct_splat.errors import InputError
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.io.images.sample import VIEWS, Sample
from cbct_splat.io.images.stack import Role
from cbct_splat.io.recipe import Recipe
from cbct_splat.messages import warn

DARK_SHARE = 0.25  # of the views' light: the largest offset of a detector
FAINTEST = 0.002  # line integral: images that differ by less are alike
OWN_EDGES = 0.15  # the most that a flat brings to its difference from a view, by its noise
TREND_PX = 11  # of a thumbnail
MOST_LOST = 0.05  # of the views: a longer run of darkness is a scan that was stopped
# Distances between images, in units of that between neighbours in the scan.
REPEAT, NEXT, JUMP = 0.5, 1.4, 3.0
ROUND = 2**11 * 3**2 * 5**3  # people choose a number of views that has many factors of this
MOST_SEAMS = 8  # that are looked at


class Frames(NamedTuple):
    roles: np.ndarray  # of each image of the stack
    geometry: ConeBeam  # of the views
    notes: dict[str, str]

    @property
    def views(self) -> np.ndarray:
        return np.flatnonzero(self.roles == Role.VIEW)


def _slopes(image: np.ndarray) -> np.ndarray:
    """Less their own trend, in which a shadow would resemble the beam's fall towards the sides."""
    slopes = [np.diff(image, axis=axis) for axis in (0, 1)]
    return np.concatenate([(each - ndimage.uniform_filter(each, TREND_PX)).ravel() for each in slopes])


def _added_edges(sample: Sample, view: int, flat: int) -> float:
    """The RMS slope of the shadows that `view` has beyond those in `flat`, or zero if `flat` has some of its own.

    Of the edges in the difference of two views, each brings half. A flat brings none, whatever its exposure and gains.
    """
    change = sample.shadow(view) - sample.shadow(flat)
    is_darker = change.mean() > change.std() or np.mean((change - change.mean()) ** 3) > 0
    edges = _slopes(change)
    is_added = -edges @ _slopes(sample.shadow(flat)) < OWN_EDGES * (edges @ edges)
    return float(np.mean(edges**2)) ** 0.5 if is_darker and is_added and np.ptp(change) > FAINTEST else 0.0


def _is_dark(light: np.ndarray, usual: np.ndarray) -> bool:
    """A view of a weak exposure has a small share of the usual light too, but also that share of its contrast."""
    order = np.argsort(usual, axis=None)[: max(int(0.9 * usual.size), 2)]  # the rest may be hot
    if len(order) < 2:
        return False
    (dim, bright), (usual_dim, usual_bright) = (
        [each.flat[half].mean() for half in np.array_split(order, 2)] for each in (light, usual)
    )
    share = bright / usual_bright if usual_bright > 0 else 1
    is_dim = share < DARK_SHARE or bright < usual_dim / 1.5  # the second, behind a sample that fills the views
    return bool(is_dim and bright - dim <= max(share / 3, 0.01) * (usual_bright - usual_dim))


def _role_shown(sample: Sample, index: int) -> Role:
    light, usual = sample.light(index), np.median([sample.light(view) for view in sample.usual], axis=0)
    if _is_dark(light, usual):
        return Role.DARK
    unshaded = sum(not _added_edges(sample, view, index) for view in sample.usual)
    return Role.FLAT if unshaded <= 1 and light.mean() > 0.7 * usual.mean() else Role.VIEW  # one may be blank itself


def _ends_at_once(sample: Sample, role: Role, last: int, first: int, second: int) -> bool:
    """Whether the sample appears between `last` and `first`, whereas one that turns changes by degrees."""
    if role == Role.DARK:
        return bool(sample.light(first).mean() > 1.5 * sample.light(last).mean())
    whole = np.median([_added_edges(sample, view, last) for view in sample.usual])
    step = np.std(_slopes(sample.shadow(second) - sample.shadow(first)))
    edges, masses = _added_edges(sample, first, last), [sample.shadow(view).mean() for view in (first, *sample.usual)]
    # A plate shows few edges from the front, but as much matter as from any side.
    mass, *usual = np.subtract(masses, sample.shadow(last).mean())
    return bool(edges > min(0.7 * whole, JUMP * step) or (edges > 0 and mass > 0.7 * np.median(usual) > FAINTEST))


def _leading_run(sample: Sample, images: np.ndarray) -> list[Role]:
    """The flats and darks before the first view."""
    run: list[Role] = []
    while len(run) < len(images) // 2 and (role := _role_shown(sample, images[len(run)])) != Role.VIEW:
        run.append(role)
    while run and not _ends_at_once(sample, run[-1], *images[len(run) - 1 : len(run) + 2]):
        run.pop()
    return run


def _roles_shown(sample: Sample) -> np.ndarray:
    images, roles = np.arange(sample.stack.count), sample.stack.roles.copy()
    empty = [view for view in sample.usual if not sample.is_logged and not sample.pixels(view).any()]
    if len(empty) > VIEWS // 3:
        raise InputError(f"the image {sample.stack.name(empty[0])} and many more are all zeros: was the scan stopped?")
    for ordered in (images, images[::-1]) if len(images) > VIEWS else ():
        run = _leading_run(sample, ordered)
        roles[ordered[: len(run)]] = run
    return roles if np.sum(roles == Role.VIEW) > 2 else sample.stack.roles


def _closing_gap(sample: Sample, views: np.ndarray) -> float:
    """From the last view to the first in steps of the scan, up to 2; NaN if the sample hardly changes as it turns."""
    if len(views) < 3:
        return np.nan
    one, two = ([sample.distance(views[0], views[k]), sample.distance(views[-1], views[-1 - k])] for k in (1, 2))
    gap = sample.distance(views[-1], views[0])
    if gap < REPEAT * min(one) and min(one) > FAINTEST / 10:
        return 0.0
    if sum(two) > 1.2 * sum(one) > FAINTEST / 10:
        return float(np.interp(2 * gap, [sum(one), sum(two)], [1, 2]))
    return 2.0 if gap > JUMP * max(*one, FAINTEST) else np.nan


def _are_extra(recipe: Recipe, sample: Sample, roles: np.ndarray) -> bool:
    """Whether images without the sample were taken besides the views, and not in the place of some.

    A table settles it. Without one, no single sign is sure, so three are weighed.
    """
    views, blanks = np.flatnonzero(roles == Role.VIEW), roles[roles != Role.VIEW]
    if (listed := _listed(recipe)) is not None:
        return listed == len(views)
    turn = abs(recipe.values.get("arc_deg", len(roles) * recipe.values.get("angle_step_deg", 0)))
    gap = _closing_gap(sample, views)
    close_the_turn = 1 if gap < NEXT else -1 if gap >= NEXT and np.isclose(turn, 360) else 0
    are_a_round_number = np.sign(math.gcd(len(views), ROUND) - math.gcd(len(roles), ROUND))
    # A tube may fail for a while and a frame be dropped, but the sample does not leave by itself.
    cannot_be_mishaps = 0.5 + len(set(blanks)) if len(blanks) > 1 and Role.FLAT in blanks else -1
    return bool(close_the_turn + are_a_round_number + cannot_be_mishaps > 0)


def _listed(recipe: Recipe) -> int | None:
    """The number of views in the table of angles or vectors."""
    table = recipe.values.get("vectors", recipe.values.get("angles_deg"))
    return None if table is None else len(np.atleast_1d(table))


def _without_lost_views(sample: Sample, roles: np.ndarray, geometry: ConeBeam) -> np.ndarray:
    """A lone blank view at an end stays, to be mended like one in the middle. A lost view is no dark."""
    views, roles = np.flatnonzero(roles == Role.VIEW), roles.copy()
    for run in (np.arange(views[0]), np.arange(views[-1] + 1, len(roles))):
        if len(run) == 1:
            roles[run] = Role.VIEW
        elif len(run) and np.ptp(geometry.sources[run], axis=0).any():  # the stage rests for flats
            text = f"the {len(run)} images from {sample.stack.name(run[0])} on do not show the sample"
            if (roles[run] == Role.DARK).all() and len(run) > MOST_LOST * len(roles):
                raise InputError(f"{text}, and are dark: was the scan stopped? Leave them out, and their angles too")
            warn(f"{text}, so they are left out with their angles. If the angles are for the views alone, list them")
    return roles if Role.FLAT in roles else np.where(roles == Role.DARK, Role.UNUSED, roles)


def _geometry_of_views(recipe: Recipe, sample: Sample, views: np.ndarray, notes: dict[str, str]) -> ConeBeam:
    """Scanners often end a turn with the first view again, which `arc_deg` does not expect."""
    shape = sample.stack.shape
    is_turn = _listed(recipe) is None and abs(recipe.values.get("arc_deg", 0)) == 360
    if is_turn and len(views) > VIEWS and _closing_gap(sample, views) == 0:
        notes["last view"] = "repeats the first, so it is at 360 degrees"
        return recipe.geometry(len(views) - 1, shape)[np.r_[: len(views) - 1, 0]]
    return recipe.geometry(len(views), shape)


def _check_seams(sample: Sample, views: np.ndarray, geometry: ConeBeam) -> None:
    """Where a new folder, file or numbering starts, the sample must go on turning as before."""
    name, seams = sample.stack.name, np.flatnonzero(np.isin(views, sample.stack.seams))
    seams = seams[(seams >= 2) & (seams < len(views) - 1)]
    for start, seam in list(pairwise([0, *seams]))[:MOST_SEAMS]:
        around = slice(seam - 2, seam + 2)
        before, across, after = (sample.distance(*pair) for pair in pairwise(views[around]))
        moves = np.linalg.norm(np.diff(geometry.sources[around], axis=0), axis=1)
        far = np.median([sample.distance(views[seam], view) for view in sample.usual])
        if moves[1] < NEXT * min(moves[0], moves[2]) and across > max(JUMP * max(before, after), far / 2, FAINTEST):
            raise InputError(
                f"the image {name(views[seam])} does not follow on from {name(views[seam - 1])}. If they are of two "
                "scans, narrow the pattern of the projections; if of one, list a pattern for each part, in order"
            )
        apart = np.linalg.norm(geometry.sources[seam - 1] - geometry.sources[start]) > JUMP * moves[0]
        if apart and _closing_gap(sample, views[start:seam]) < NEXT:
            warn(
                f"the images from {name(views[start])} to {name(views[seam - 1])} look like a whole turn. "
                "If the others are of another scan, narrow the pattern of the projections"
            )


def sort_frames(recipe: Recipe, sample: Sample) -> Frames:
    """By the roles that the file states, or else by what the images at its ends show."""
    stack, notes = sample.stack, dict[str, str]()
    is_stated = (stack.roles != Role.VIEW).any()
    roles = stack.roles if is_stated else _roles_shown(sample)
    if is_stated:
        have_angles = _listed(recipe) == stack.count
    elif have_angles := (roles != Role.VIEW).any() and not _are_extra(recipe, sample, roles):
        roles = _without_lost_views(sample, roles, recipe.geometry(stack.count, stack.shape))
    views = np.flatnonzero(roles == Role.VIEW)
    if have_angles:
        geometry = recipe.geometry(stack.count, stack.shape)[views]
    else:
        geometry = _geometry_of_views(recipe, sample, views, notes)
    _check_seams(sample, views, geometry)
    if len(views) < stack.count:
        notes["among the images"] = ", ".join(
            f"{np.sum(roles == role)} {role.name.lower()}" for role in Role if role != Role.VIEW and role in roles
        )
    return Frames(roles, geometry, notes)
