"""From a recipe's images to line integrals: flats, darks and the logarithm."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import numpy as np

from cbct_splat.errors import InputError, within
from cbct_splat.io.images.frames import Frames
from cbct_splat.io.images.opening import open_file
from cbct_splat.io.images.sample import Sample, thinned
from cbct_splat.io.images.stack import Role, Stack
from cbct_splat.io.images.values import check_ceiling, check_flat, check_line_integrals, check_polarity
from cbct_splat.io.recipe import Recipe
from cbct_splat.preprocess.pixels import mender

DARKEST = 1e-6  # of the open beam: what a pixel that saw nothing is taken to have seen
DEAD_GAIN = 0.005  # of the usual one: a pixel with less in the flats shows only the noise of the darks
MOST_DEAD = 0.5  # of the pixels, in all views
MOST_NAN = 0.05  # of the pixels, in one view besides


def _references(sources: Sequence[Path], role: Role, stack: Stack, frames: Frames) -> Iterator[tuple[Stack, int]]:
    """The flats or darks in any number of files, or if there are none, those among the views."""
    if not sources:
        yield from ((stack, int(index)) for index in np.flatnonzero(frames.roles == role))
    for source in sources:
        with ExitStack() as files:
            own = open_file(source, files, len(sources) > 1)
            if own.shape != stack.shape:
                raise InputError(
                    f"the {role.name.lower()}s have the shape {own.shape} ({source}), but the projections {stack.shape}"
                )
            chosen = own.roles == (role if role in own.roles else Role.VIEW)
            yield from ((own, int(index)) for index in np.flatnonzero(chosen))


def _mean_image(images: Iterator[tuple[Stack, int]], sample: Sample, is_dark: bool) -> np.ndarray | None:
    total, count = np.zeros(()), 0
    for stack, index in images:
        total, count = total + sample.unsigned(stack.read(index, is_dark)), count + 1
    return (total / count).astype(np.float32) if count else None


def _air_without_flats(recipe: Recipe, name: str, some: np.ndarray, dark: np.ndarray) -> np.ndarray:
    """What air reads above the dark level, from `some` pixels less theirs. Preparation refines it view by view."""
    some = some[np.isfinite(some)]
    brightest = float(np.quantile(some, 0.99)) if len(some) else 0.0
    if brightest <= 0 and recipe.darks:
        raise InputError(f"{name} is no brighter than the darks: are those flats?")
    if abs(brightest) < 1e-30 or (
        abs(brightest) < 20 and np.mean(np.abs(some) < 0.01 * abs(brightest)) > 0.1 and (some < 0).mean() > 0.02
    ):
        raise InputError(
            f"{name} reads about zero in air, so it holds no intensities: "
            'for -log(I / I0) set values = "line-integrals"'
        )
    if np.mean(some + np.median(dark) < -0.1 * brightest) > 0.02 or brightest < 0:
        raise InputError(f"{name} holds counts far below zero: are they signed, with an offset that is not stated?")
    if "white_level" in recipe.values:
        return within("white_level", recipe.values["white_level"], 1e-12, 1e12) - dark
    return np.full_like(dark, brightest)


def _transmission(
    recipe: Recipe, sample: Sample, frames: Frames, some: np.ndarray
) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    """A function that turns an image into I / I0, with NaN where the flats are dead; and `some` views so turned."""
    stack, name = sample.stack, sample.stack.name(frames.views[0])
    flat = _mean_image(_references(recipe.flats, Role.FLAT, stack, frames), sample, False)
    dark = _mean_image(_references(recipe.darks, Role.DARK, stack, frames), sample, True)
    dark = np.zeros((1, 1), np.float32) if dark is None else dark
    signal, hot = some - thinned(dark), check_ceiling(name, some)
    if flat is None:
        beam = _air_without_flats(recipe, name, signal[:, ~hot], dark)
    else:
        check_flat(str(recipe.flats[0]) if recipe.flats else name, thinned(flat), some)
        beam = flat - dark
    least = DEAD_GAIN * max(np.quantile(np.nan_to_num(thinned(beam)), 0.75), 0)
    scale = 1 / np.where(beam > least, beam, np.nan).astype(np.float32)

    def transmission(image: np.ndarray) -> np.ndarray:
        image = sample.unsigned(image)
        image -= dark
        image *= scale
        return image

    light = signal * thinned(scale)
    check_polarity(
        name, light, False, "flats" if flat is not None else "white_level" * ("white_level" in recipe.values)
    )
    return transmission, light


def _whole_reader(stack: Stack, usual: np.ndarray) -> Callable[[int], np.ndarray]:
    """A copy that was broken off may leave a file of its full length, whose end is zeros."""
    end = slice(-max(stack.shape[0] // 50, 2), None)
    is_lit_to_the_end = lru_cache(1)(lambda: all(np.mean(stack.read(view)[end] != 0) > 0.5 for view in usual))

    def read(view: int) -> np.ndarray:
        image = stack.read(view)
        if not image[end].any() and image[0].any() and is_lit_to_the_end():
            raise InputError(f"the image {stack.name(view)} ends in zeros, unlike the others: was its copy cut short?")
        return image

    return read


def line_integrals(recipe: Recipe, sample: Sample, frames: Frames) -> Callable[[int], np.ndarray]:
    """A function that reads one image of the stack as a view."""
    stack, usual = sample.stack, sample.usual[frames.roles[sample.usual] == Role.VIEW]
    some = np.array([sample.pixels(view) for view in usual])
    if recipe.line_integrals:
        load: Callable[[int], np.ndarray] = stack.read
        check_line_integrals(stack.name(frames.views[0]), some)
    else:
        (transmission, some), whole = _transmission(recipe, sample, frames, some), _whole_reader(stack, usual[::3])
        load = lambda view: transmission(whole(view))  # noqa: E731
    most_bad = min((~np.isfinite(some)).all(axis=0).mean(), MOST_DEAD) + MOST_NAN
    menders = lru_cache(1)(lambda bad: mender(np.frombuffer(bad, bool).reshape(stack.shape)))

    def read(view: int) -> np.ndarray:
        image = load(view)
        if (bad := ~np.isfinite(image)).any():
            if bad.mean() > most_bad:
                raise InputError(
                    f"{bad.mean():.0%} of the image {stack.name(view)} is NaN, "
                    "or no brighter in the flats than in the darks"
                )
            image = menders(bad.tobytes())(image[None])[0]
        return image if recipe.line_integrals else -np.log(np.maximum(image, DARKEST))

    return read
