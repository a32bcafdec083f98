"""Whether a few views can be projections: not inverted, not the wrong kind of value, and not saturated."""

from __future__ import annotations

from typing import Literal

import numpy as np
from scipy import ndimage

from cbct_splat.errors import InputError
from cbct_splat.io.images.sample import averaged
from cbct_splat.messages import warn
from cbct_splat.scanner.scan import LARGEST_LINE_INTEGRAL, LEAST_LINE_INTEGRAL

SIDE_SHARE = 1 / 32  # of the columns, on each side: where air is, if it is anywhere
LEVEL_SHARE = 0.08  # of the pixels: so many at one value are a background
OPAQUE = 0.2  # of the brightest: a collimator's shadow or a dead margin reads less
OVERBRIGHT = 1.2  # of the open beam: no sample lets through more
AIR_ERROR = 0.1  # of the open beam: how far air may be from it
VIGNETTING = 1.15  # a middle that is only so much brighter than the sides may be the beam's own
CLEAR = 0.02  # of the contrast: the least difference that counts
NARROWEST_FIELD = 0.6  # of the width, between a collimator's blades
FEWEST_COLUMNS = 8  # that have sides and a middle
SATURATED_SHARE = 0.02  # of the pixels
MOST_HOT = 0.2  # of the pixels
# Noise is believed from so many pixels on, above this share of the highest value, and up to this ratio of its median
# size to its lowest decile, which is 5.4 for Gaussian noise.
NOISE_AT_FULL_SCALE, NOISE_ELSEWHERE = (100, 5e-5, 7.0), (1000, 3e-4, 6.2)


def _outline(shape: np.ndarray) -> tuple[float, bool, bool]:
    """Of what stands on the dark ground: its share of the width, whether it moves, and whether it is domed.

    The field within a collimator's shadow or dead margins is wide, and does neither. `shape` runs from 0 to 1.
    """
    inside = shape > 0.1
    if not (crossing := inside.any(axis=2).all(axis=0)).any():
        return 0, True, False
    inside, shape = inside[:, crossing], shape[:, crossing]
    first, stop = inside.argmax(axis=2), inside.shape[2] - inside[..., ::-1].argmax(axis=2)
    across = (np.arange(shape.shape[2]) + 0.5 - first[..., None]) / (stop - first)[..., None]
    left, middle, right = (
        np.sum(shape, where=part) / max(part.sum(), 1) for part in (np.abs(across - at) < 0.1 for at in (0.1, 0.5, 0.9))
    )
    moves = np.mean(np.ptp(first, axis=0) + np.ptp(stop, axis=0) > 2) > 0.5
    return float(np.median(stop - first)) / shape.shape[2], bool(moves), bool(max(left, right) < 0.8 * middle)


def _moving_parts_are_bright(light: np.ndarray) -> bool:
    change = light - np.median(light, axis=0)
    change -= np.median(change, axis=(1, 2), keepdims=True)
    change = np.clip(change, *np.quantile(change, [0.002, 0.998])) / light.mean()
    return bool(np.mean(change**3) > 0.5 * np.mean(change**2) ** 1.5 > 1e-8)


def _first_edges_rise(light: np.ndarray) -> bool:
    """Whether nearly every row that has an edge, followed inwards from either side, first steps up."""
    for rows in (light, light[..., ::-1]):
        steps = (rows[..., 2:] - rows[..., :-2]).reshape(-1, rows.shape[2] - 2)
        edges = np.abs(steps) > max(0.4 * np.quantile(np.abs(steps), 0.97), 4 * np.quantile(np.abs(steps), 0.25))
        crossing = edges.any(axis=1)
        if crossing.mean() < 0.4 or np.mean(steps[crossing, edges[crossing].argmax(axis=1)] > 0) < 0.75:
            return False
    return True


def _background_is_dark(shape: np.ndarray, sides: np.ndarray) -> bool:
    """Whether both sides lie at one level, with much else, and nothing lies below it."""
    width = np.clip(4 * np.median(np.abs(np.diff(sides, axis=0))), 0.01, 0.1) if len(sides) > 1 else 0.01
    level, above = np.mean(np.abs(shape) < width), np.mean(np.abs(shape - 2 * width) < width)
    is_level = np.mean(np.abs(sides) < width) > 0.85 and level > max(LEVEL_SHARE, 4 * above)
    return bool(is_level and np.quantile(shape, 0.005) > -2 * width)


def _is_inverted(light: np.ndarray, air_from: str) -> Literal["surely", "likely", ""]:
    """Within a sample that is wider than the detector a cavity is bright too, but no brighter than air."""
    columns = light.shape[2]
    edge = max(int(SIDE_SHARE * columns), 1)
    sides, middle = np.r_[:edge, -edge:0], light[..., columns // 3 : -columns // 3].mean()
    ground, other_side = sorted([np.median(light[..., :edge]), np.median(light[..., -edge:])])
    beside, (darkest, brightest) = light[..., sides].mean(), np.quantile(light, [0.02, 0.99])
    if brightest <= max(ground, 0) or middle - beside <= CLEAR * max(brightest - darkest, beside):
        return ""
    shape = (light - ground) / (brightest - ground)
    width, moves, is_domed = _outline(shape)
    may_be_framed = ground < OPAQUE * brightest and not moves
    if may_be_framed and not is_domed and width > NARROWEST_FIELD:
        return ""
    is_dark = _background_is_dark(shape, shape[..., sides])
    is_overbright = bool(air_from) and brightest > OVERBRIGHT
    is_possible = bool(air_from) and not is_overbright and ground > CLEAR * brightest
    adds_light = is_overbright and darkest > 1 - AIR_ERROR  # nothing absorbs, or else the flats are of less exposure
    if (is_dark and not is_possible and not may_be_framed) or (adds_light and is_dark):
        return "surely"
    stands_out = middle > VIGNETTING * beside and (_first_edges_rise(light) or _moving_parts_are_bright(light))
    signs = (
        is_dark and (air_from == "white_level" or not is_possible),
        adds_light and (middle > other_side or ground < 1 + AIR_ERROR),
        stands_out and (is_overbright or not air_from),
    )
    return "likely" if any(signs) else ""


def check_polarity(name: str, light: np.ndarray, is_logged: bool, air_from: str) -> None:
    """Refuses views in which the sample is brighter than the air beside it, or warns if that is only likely.

    `light` is their transmission, which is only relative unless `air_from` names what gave the level of air.
    """
    light = light[..., np.isfinite(light).any(axis=(0, 1))]
    light = light[:, np.isfinite(light).any(axis=(0, 2))]
    light = averaged(np.nan_to_num(light.astype(float), posinf=0)) if light.size else light
    if not light.size or light.shape[2] < FEWEST_COLUMNS or not (verdict := _is_inverted(light, air_from)):
        return
    text = f"in {name} the sample is brighter than the air beside it, so the images " + (
        "are not -log(I / I0): is their sign wrong, or are they transmissions or intensities?"
        if is_logged
        else 'are not intensities. Are they inverted? For -log(I / I0), unscaled, set values = "line-integrals".'
    )
    text += " If no air is in sight, give flats or a white_level" * (not air_from)
    if verdict == "surely":
        raise InputError(text)
    warn(f"it seems that {text}")


def check_line_integrals(name: str, some: np.ndarray) -> None:
    """Values out of all range are left to the scan, which names the first."""
    if not ((some < LEAST_LINE_INTEGRAL) | (some > LARGEST_LINE_INTEGRAL))[np.isfinite(some)].any():
        check_polarity(name, np.exp(-some), True, "values")


def _is_full_scale(count: float) -> bool:
    """Of a converter, whose bits may have been shifted up."""
    return any(2**bits - 2 ** (bits - 8) <= count < 2**bits for bits in (8, 10, 12, 14, 15, 16))


def _is_noisy(counts: np.ndarray) -> bool:
    """Whether the values below the highest hold photon noise. Fine detail is as rough, but not so evenly.

    It takes more to believe it if the highest value is not that of a converter.
    """
    fewest, quietest, even = NOISE_AT_FULL_SCALE if _is_full_scale(counts.max()) else NOISE_ELSEWHERE
    rough = np.where((counts < counts.max()) & (counts > 0.02 * counts.max()), counts, np.nan).astype(float)
    root = np.sqrt(rough)  # in which that noise has one size
    for axis in (axis for axis in (1, 2) if counts.shape[axis] > 4):
        rough, root = (np.diff(each, 4, axis=axis) / 70**0.5 for each in (rough, root))
    if (known := np.isfinite(root)).sum() < fewest:
        return False
    low, middle = np.quantile(np.abs(root[known]), [0.1, 0.5])
    least = max(quietest * counts.max(), 0.5 * (counts.max() > 100))  # and above the rounding of counts
    return bool(np.median(np.abs(rough[known])) > least and middle < even * low)


def check_ceiling(name: str, counts: np.ndarray) -> np.ndarray:
    """Warns if air is saturated, and returns the pixels that are merely stuck at the highest value.

    Saturated air is free of noise while the sample is not, which tells it from the air of a simulation.
    """
    counts = np.nan_to_num(counts, posinf=0, neginf=0)
    ceiling, nothing = counts.max(), np.zeros(counts.shape[1:], bool)
    full = counts == ceiling
    if full.all() or full.mean() < 0.005 or not _is_noisy(counts):
        return nothing
    stuck, rest = full.all(axis=0), counts[~full]
    top = np.quantile(rest, 0.99)
    level, below = np.mean(rest > 0.95 * top), np.mean((rest > 0.9 * top) & (rest <= 0.95 * top))
    has_other_air = top < 0.5 * ceiling or (top < 0.99 * ceiling and level > max(LEVEL_SHARE, 2 * below))
    is_small = top < 0.95 * ceiling and stuck.mean() < MOST_HOT
    if (has_other_air or is_small) and 0.98 * full.mean() < stuck.mean() < 0.5:
        return stuck
    solid = ndimage.minimum_filter1d(full, 5)  # noise that only touches the ceiling leaves holes
    if solid.mean() > max(SATURATED_SHARE, 0.5 * full.mean()):
        warn(
            f"{full.mean():.0%} of the pixels in {name} are saturated at {ceiling:g}, so thin parts are lost and the "
            "rest reads too low: scan again with a shorter exposure or a filter"
        )
    return nothing


def check_flat(name: str, flat: np.ndarray, counts: np.ndarray) -> None:
    """Warns if it is mostly at the end of a converter's range, where the views in `counts` are not."""
    ceiling = np.median(flat)
    if _is_full_scale(ceiling) and ceiling == flat.max() and np.median(counts) < ceiling and _is_noisy(counts):
        warn(f"the flats ({name}) are saturated at {ceiling:g}: take them again with a shorter exposure")
