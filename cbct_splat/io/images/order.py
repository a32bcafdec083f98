"""What the names of files say: which of them are views, in which order, and whether one is missing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.io.images.stack import Role

MOST_EXPOSURES = 8  # a scanner takes at one angle. More images than this under one number are a part of the scan
STRAY_SHARE = 0.1  # of the longest series: a shorter one under another name is no part of the scan
NAME_ROUNDING_DEG = 0.051  # of an angle in a file's name, with one decimal or more
_DIGITS, _NUMBER = re.compile(r"(\d+)", re.ASCII), re.compile(r"-?\d+(?:\.\d+)?", re.ASCII)
_WORDS = {
    Role.FLAT: re.compile(r".*flat.*|(white|bright|open|ref)(s|field|beam)?|ff|io|ob|air|gain"),
    Role.DARK: re.compile(r".*dark.*|black|offset|df|di"),
    Role.UNUSED: re.compile(r"(preview|thumb|overview|scout|mask|sino).*|rec|recon|slices?"),
}


def natural_order(path: Path) -> list[Any]:
    """Sorts folder by folder, and view_2 before view_10."""
    return [[int(run) if k % 2 else run.lower() for k, run in enumerate(_DIGITS.split(part))] for part in path.parts]


def _words(text: str) -> set[str]:
    return set(re.findall("[a-z]+", text.lower()))


def role_named(text: str, unless_in: str = "") -> Role:
    words = _words(text) - _words(unless_in)
    return next((role for role, known in _WORDS.items() if any(map(known.fullmatch, words))), Role.VIEW)


def _form(name: str) -> str:
    """The name with a star for each number."""
    return _NUMBER.sub("*", name).lower().replace(".tiff", ".tif")


def _series(path: Path) -> tuple[Path, str]:
    return path.parent, _form(path.name)


def _names(paths: Sequence[Path]) -> list[str]:
    """Each path from the folder that holds them all."""
    shared = len(
        list(takewhile(lambda level: len(set(level)) == 1, zip(*(path.parts for path in paths), strict=False)))
    )
    return ["/".join(path.parts[shared:]) for path in paths]


def _fields(names: Sequence[str], number: re.Pattern[str]) -> list[np.ndarray]:
    """The values of each number that varies among names of one form."""
    found = [number.findall(name) for name in names]
    if len(set(map(_form, names))) > 1 or len(set(map(len, found))) > 1:
        return []
    varying = [each for each in np.array(found, float).T if each.min() < each.max()]
    return [-each if each.max() <= 0 else each for each in varying]  # a dash before every one is a separator


def _is_distinct(values: np.ndarray) -> bool:
    return len(np.unique(values)) == len(values)


def _refuse_others(names: Sequence[str]) -> None:
    """A pattern such as *.tif also matches flats, previews, copies and other scans."""
    forms = [_form(name) for name in names]
    series: dict[str, list[str]] = {}
    for form, name in zip(forms, names, strict=True):
        series.setdefault(form, []).append(name)
    views = max(series.values(), key=len)
    are_mixed = len(series) <= MOST_EXPOSURES and len(list(groupby(forms))) > len(series)
    for own in series.values():
        role = role_named(own[0], unless_in=views[0])
        if own is not views and (role != Role.VIEW or are_mixed or len(own) < STRAY_SHARE * len(views)):
            pattern = _NUMBER.sub("*", own[0])
            cure = f'list it as in {role.name.lower()}s = "{pattern}", or ' * (role in (Role.FLAT, Role.DARK))
            raise InputError(
                f"the pattern of the projections also matches {own[0]}, which is not named like the {len(views)} "
                f"from {views[0]} on: {cure}narrow the pattern, or list one for each part"
            )


def _running_number(names: Sequence[str]) -> np.ndarray | None:
    """The last number that counts the files. It may follow a dot, as in scan7.001.tif."""
    runs = _fields(names, _DIGITS)
    for values in reversed(runs * (len(runs) == 1) + _fields(names, _NUMBER)):
        if values.min() >= 0 and _is_distinct(values) and np.median(np.diff(np.sort(values))) == 1:
            return values
    return None


def _refuse_gap(paths: Sequence[Path], values: np.ndarray) -> None:
    """`values` count the files, in their order."""
    if len(paths) > 3 and (gaps := np.diff(values) >= 2).any():
        before, number = paths[int(gaps.argmax())], int(values[gaps.argmax()])
        name = re.sub(
            rf"(?s)(.*)(?<!\d)(0*{number})(?!\d)", lambda at: f"{at[1]}{number + 1:0{len(at[2])}}", str(before), count=1
        )
        raise InputError(f"the image {name} is missing")


def _refuse_uneven(paths: Sequence[Path], values: np.ndarray) -> None:
    """Where the numbers in the names go up in equal steps, a double or triple step is a file that is missing."""
    steps = np.diff(values) / np.median(np.diff(values))
    gaps, usual = np.isin(steps.round(1), (2, 3)), steps.round(1) == 1
    if gaps.any() and (gaps | usual).all() and usual.mean() > 0.9:
        at = int(gaps.argmax())
        raise InputError(f"an image is missing between {paths[at]} and {paths[at + 1].name}")


def _refuse_exposures(names: Sequence[str], last: np.ndarray) -> None:
    """A last number that takes a few values over and over counts exposures or channels."""
    kinds = np.unique(last)
    if kinds[0] in (0, 1) and (np.diff(kinds) == 1).all() and len(kinds) <= min(MOST_EXPOSURES, len(names) ** 0.5):
        raise InputError(
            f"{names[0]} and {names[1]} seem to be two images of one view: "
            "narrow the pattern of the projections, or list an angle for each image"
        )


def _ordered(paths: list[Path], angles: np.ndarray | None) -> list[Path]:
    """`paths` are in natural order."""
    names = [path.name for path in paths]
    names = names if len(set(names)) == len(names) else _names(paths)
    if (running := _running_number(names)) is not None:
        paths = [paths[k] for k in np.argsort(running)]
        _refuse_gap(paths, np.sort(running))
        return paths
    fields = _fields(names, _NUMBER)
    if angles is not None and len(angles) == len(paths):
        for values in fields:
            if np.allclose(np.sort(values), np.sort(angles), 0, NAME_ROUNDING_DEG):
                return [paths[k] for k in values.argsort(stable=True)[angles.argsort(stable=True).argsort()]]
    if len(fields) == 1 and _is_distinct(fields[0]):
        paths = [paths[k] for k in np.argsort(fields[0])]
        if angles is None:
            _refuse_uneven(paths, np.sort(fields[0]))
        return paths
    if len(fields) > 1 and angles is None:
        _refuse_exposures(names, fields[-1])
    series = [list(own) for _, own in groupby(paths, _series)]
    return [path for own in series for path in _ordered(own, None)] if len(series) > 1 else paths


def in_scan_order(paths: Sequence[Path], angles: np.ndarray | None) -> list[Path]:
    """By the running number in their names; or else each with the one of `angles` that its name holds; or else folder
    by folder in natural order."""
    if len(paths) < 2:
        return list(paths)
    paths = sorted(paths, key=natural_order)
    _refuse_others(_names(paths))
    return _ordered(paths, angles)


def series_starts(paths: Sequence[Path]) -> list[int]:
    """The places at which the folder or the form of the names changes, or their last number starts again."""
    marks = list(map(_series, paths))
    last = [int((_DIGITS.findall(path.stem) or [0])[-1]) for path in paths]
    return [k for k in range(1, len(paths)) if marks[k] != marks[k - 1] or last[k] < last[k - 1]]
