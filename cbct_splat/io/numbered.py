"""The images that a scanner numbers, and the tables that have a line for each."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from cbct_splat.errors import InputError, NoImagesError
from cbct_splat.io.tables import read_text

MOST_DIGITS = 32


def numbered_images(folder: Path, prefixes: Sequence[str], widths: Sequence[int], numbers: Sequence[int]) -> list[Path]:
    """The TIFFs named prefix + number, for the first of `prefixes` and `widths` that matches any.

    Only the number's width tells the images of "scan1" from those of "scan10".
    """
    if not 0 < max(widths) <= MOST_DIGITS:
        raise InputError(f"the images in {folder} cannot be numbered with {max(widths)} digits")
    exact = {entry.stem: entry for entry in folder.iterdir() if entry.suffix.lower() in (".tif", ".tiff")}
    folded = {stem.casefold(): entry for stem, entry in exact.items()}  # the scanner's Windows ignores case
    for prefix, width in product(prefixes, widths):
        stems = [f"{prefix}{number:0{width}}" for number in numbers]
        for entries, keys in ((exact, stems), (folded, [stem.casefold() for stem in stems])):
            if any(key in entries for key in keys):
                for stem, key in zip(stems, keys, strict=True):
                    if key not in entries:
                        raise InputError(f"the image {folder / stem}.tif is missing")
                return [entries[key] for key in keys]
    raise NoImagesError(
        f"{folder} holds none of the {len(numbers)} images, from {prefixes[0]}{numbers[0]:0{widths[0]}}.tif on"
    )


class ViewTable:
    """Lines that start with a view's number, under a line of headings. They may go on to the closing view."""

    def __init__(self, path: Path, views: int, header_lines: int | None = None) -> None:
        """Without `header_lines`, the headings are on the line before the first that starts with a number."""
        lines = [line.replace(",", ".").replace(":", " ").split() for line in read_text(path, "latin-1").split("\n")]
        lines = [cells for cells in lines if cells]
        start = header_lines or next((k for k, cells in enumerate(lines) if cells[0].isdecimal()), 0)
        self.path, self.headings = path, lines[start - 1] if 0 < start <= len(lines) else []
        by_number = {cells[0].lstrip("0"): cells for cells in lines[start:]}
        numbers = [str(number).lstrip("0") for number in range("" not in by_number, views + 1)][:views]  # from 0 or 1
        if len(by_number) > views + 1 or not by_number.keys() >= set(numbers):
            raise InputError(f"{path} must have a line for each of the {views} views, and it has {len(by_number)}")
        self.lines = [by_number[number] for number in numbers]

    def column(self, index: int) -> np.ndarray:
        try:
            return np.asarray_chkfinite([float(cells[index]) for cells in self.lines])
        except (ValueError, IndexError) as error:
            raise InputError(f"{self.path} lacks a number in column {index + 1}: {error}") from error

    def headed(self, heading: str, default: float | None = None) -> np.ndarray:
        if heading in self.headings:
            return self.column(self.headings.index(heading))
        if default is None:
            raise InputError(f"{self.path} has no column {heading}")
        return np.full(len(self.lines), default)
