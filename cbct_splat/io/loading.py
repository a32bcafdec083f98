"""From a recipe's images to line integrals: flats, darks and the logarithm."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache

import numpy as np

from cbct_splat.errors import InputError, within
from cbct_splat.io.images import Stack, open_stack
from cbct_splat.io.recipe import Recipe
from cbct_splat.prepare.pixels import MOST_BAD, mender

DARKEST = 1e-6  # of the open beam: what a pixel that saw nothing is taken to have seen


def _mean_image(recipe: Recipe, kind: str, stack: Stack, files: ExitStack) -> np.ndarray:
    extra = open_stack(getattr(recipe, kind), files)
    if extra.shape != stack.shape:
        raise InputError(
            f"the {kind} have the shape {extra.shape} ({extra.name(0)}), but the projections {stack.shape}"
        )
    return sum((extra.read(index) for index in range(extra.count)), np.zeros(stack.shape, np.float32)) / extra.count


def _open_beam(recipe: Recipe, stack: Stack, dark: np.ndarray | float, files: ExitStack) -> np.ndarray | float:
    """What air reads above the dark level. Preparation refines it view by view."""
    some = np.array(
        [(stack.read(index) - dark)[:: stack.shape[0] // 128 + 1] for index in {0, stack.count // 3, stack.count // 2}]
    )
    some = some[np.isfinite(some)]
    if recipe.flats:
        return _mean_image(recipe, "flats", stack, files) - dark
    brightest = float(np.quantile(some, 0.99)) if len(some) else 0.0
    if brightest <= 0 or (
        brightest < 20 and np.mean(np.abs(some) < 0.01 * brightest) > 0.1 and (some < 0).mean() > 0.02
    ):
        raise InputError(
            f"{stack.name(0)} reads about zero in air, so it holds no intensities: "
            'for -log(I / I0) set values = "line-integrals"'
        )
    if "white_level" in recipe.values:
        return within("white_level", recipe.values["white_level"], 1e-12, 1e12) - dark
    return brightest


def line_integrals(recipe: Recipe, stack: Stack, files: ExitStack) -> Callable[[int], np.ndarray]:
    """A function that reads one view."""
    dark = _mean_image(recipe, "darks", stack, files) if recipe.darks else 0.0
    beam = 1.0 if recipe.line_integrals else _open_beam(recipe, stack, dark, files)
    with np.errstate(invalid="ignore"):
        scale = 1 / np.where(np.asarray(beam) > 0, beam, np.nan).astype(np.float32)
    menders = lru_cache(1)(lambda bad: mender(np.frombuffer(bad, bool).reshape(stack.shape)))

    def read(view: int) -> np.ndarray:
        image = stack.read(view)[None]
        if not recipe.line_integrals:
            image -= dark
            image *= scale
        if (bad := ~np.isfinite(image[0])).any():
            if bad.mean() > MOST_BAD:
                raise InputError(
                    f"{bad.mean():.0%} of the image {stack.name(view)} is NaN, "
                    "or no brighter in the flats than in the darks"
                )
            menders(bad.tobytes())(image)
        return image[0] if recipe.line_integrals else -np.log(np.maximum(image[0], DARKEST))

    return read
