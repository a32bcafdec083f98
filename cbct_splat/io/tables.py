"""Columns of numbers in text, CSV, .npy and HDF5 files: angles, per-view vectors and spectra."""

from __future__ import annotations

import csv
import re
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.io.images import hdf5
from cbct_splat.physics.spectrum import Spectrum

LARGEST_TEXT_BYTES = 32 * 2**20
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_DATA = re.compile(
    r"[-+.,]?\d[^\s/:-]*$|[-+.,]?\d[\d.,]*e-\d+$|-?(nan|inf)$", re.IGNORECASE
)  # meant as a number, sound or not
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # but not a spreadsheet's error, such as #DIV/0!
_RADIANS = r"(?<![a-z])rad(ian)?s?(?![a-z])"
_ANGLE_HEADINGS = "angle|theta|rotpos", rf"(?<![a-z])deg(ree)?s?(?![a-z]|\W*c\b)|{_RADIANS}"  # the first is surer
_OTHER_HEADINGS = r"(?<![a-z])(time|timestamp|date|exposure|current|voltage|kv|dose|temp|temperature|index)(?![a-z])"
_VECTOR_HEADINGS = "s|src|source", "d|det|detector|c|centre|center", "u|col|column", "v|row"
TURN_RAD = 0.75 * np.pi, 2.05 * np.pi  # what a short and a full scan span. No scan spans so few degrees


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    if path.stat().st_size > LARGEST_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of {LARGEST_TEXT_BYTES >> 20} MB for a text file")
    try:
        return path.read_text(encoding=encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


class Table(NamedTuple):
    names: list[str]  # the heading of each column in lower case, or empty
    values: np.ndarray
    may_be_decimals: bool = False  # every line is like "12,5": two whole numbers, or one with a decimal comma

    def column_named(self, pattern: str) -> int | None:
        found = [k for k, name in enumerate(self.names) if re.search(pattern, name)]
        return found[0] if len(found) == 1 else None


def _split(path: Path) -> tuple[dict[int, list[str]], str]:
    """The cells of each line that has any, by line number, and the delimiter, which the last line shows."""
    lines = dict(enumerate(_COMMENT.sub("", read_text(path)).replace("\u2212", "-").split("\n"), 1))
    lines = {number: line.strip(" ") for number, line in lines.items() if line.strip(' \t;,"')}
    last = next(reversed(lines.values()), "").strip()
    delimiter = next((mark for mark in ";\t," if mark in last), " ")
    if delimiter == "," and re.search(r"\d +[-+\d]", last):
        delimiter = " "
    try:
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines.values())
        return {
            number: [cell.strip() for cell in row if cell.strip()] for number, row in zip(lines, rows, strict=True)
        }, delimiter
    except csv.Error as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _array_table(source: Path, ndim: int) -> Table:
    """An .npy file, or an HDF5 dataset, whose units are taken for its heading."""
    try:
        with ExitStack() as files:
            is_dataset = hdf5.is_hdf5(source)
            array = hdf5.open_dataset(source, files, ndim).dataset if is_dataset else np.load(source, mmap_mode="r")
            if array.ndim not in (1, 2) or not 0 < array.nbytes <= LARGEST_TEXT_BYTES or array.dtype.kind not in "uif":
                raise InputError(f"{source} is no table of numbers: it is {array.shape} of {array.dtype}")
            units = np.ravel(array.attrs.get("units", array.attrs.get("unit", [])) if is_dataset else [])
            values = np.array(array[()], float).reshape(len(array), -1)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, AttributeError) as error:
        raise InputError(f"cannot read {source}: {error}") from error
    return Table([str(unit).lower() for unit in units[:1]] * (values.shape[1] == 1), values)


def read_table(path: Path, ndim: int = 2) -> Table:
    """Numbers apart by semicolons, tabs, commas or spaces, under any headings; or an array, which usually has `ndim`
    axes. Columns of text are left out."""
    if hdf5.is_hdf5(path) or path.suffix.lower() == ".npy":
        return _array_table(path, ndim)
    lines, delimiter = _split(path)
    width = len(next(reversed(lines.values()), []))
    starts = [
        n
        for n, cells in lines.items()
        if (any(map(_NUMBER.fullmatch, cells)) and len(cells) == width) or _DATA.match("".join(cells[:1]))
    ]
    if not starts:
        raise InputError(f"{path} holds no numbers")
    body = {number: cells for number, cells in lines.items() if number >= starts[0]}
    for number, cells in body.items():
        if len(cells) != width:
            raise InputError(f"{path}, line {number} has {len(cells)} entries, and the last line {width}")
    columns = [k for k in range(width) if any(_DATA.match(cells[k]) for cells in body.values())]
    for number, cells in body.items():
        if wrong := [cells[k] for k in columns if not _NUMBER.fullmatch(cells[k])]:
            raise InputError(f"{path}, line {number}: {wrong[0]!r} is not a plain number")
    rows = [[cells[k] for k in columns] for cells in body.values()]
    marks = {mark for row in rows for cell in row for mark in ".," if mark in cell}
    if len(marks) > 1 or (delimiter == "," and "," in marks):
        raise InputError(f"{path} has commas in its numbers that may mark thousands: write numbers as in 1234.5")
    headings = [[" ".join(cells)] if width == 1 else cells for number, cells in lines.items() if number not in body]
    headings = [cells for cells in headings if len(cells) == width][-2:]  # names, and perhaps units below them
    names = [" ".join(cells[k] for cells in headings).lower() for k in columns] if headings else []
    values = np.array([[float(cell.replace(",", ".")) for cell in row] for row in rows])
    return Table(names, values, delimiter == "," and width == len(columns) == 2 and not marks and not names)


def _angle_column(path: Path, table: Table) -> tuple[np.ndarray, str]:
    """The angles, and their heading."""
    rows, columns = table.values.shape
    if table.may_be_decimals:
        raise InputError(f"{path} may hold two columns or decimal commas: write angles as in 12.5, or head the columns")
    for pattern in _ANGLE_HEADINGS:
        if (named := table.column_named(pattern)) is not None:
            return table.values[:, named], table.names[named]
    if table.names and re.search(_OTHER_HEADINGS, table.names[-1]):
        raise InputError(f"{path} has no column headed 'angle', and {table.names[-1]!r} is something else")
    if min(rows, columns) == 1:
        return table.values.ravel(), ""
    if columns == 2 and _counts_views(table.values[:, 0]):
        return table.values[:, 1], ""
    raise InputError(f"{path} has {columns} columns: head the one with the angles 'angle'")


def _counts_views(column: np.ndarray) -> bool:
    return column[0] in (0, 1) and bool((np.diff(column) == 1).all())


def read_angles(path: Path) -> np.ndarray:
    """In degrees: one column or one row, a column headed "angle", or a column beside the views' numbers."""
    angles, heading = _angle_column(path, read_table(path, 1))
    is_a_turn_in_radians = len(angles) > 3 and TURN_RAD[0] < np.ptp(angles) < TURN_RAD[1]
    return (
        np.degrees(angles)
        if re.search(_RADIANS, heading) or (is_a_turn_in_radians and "deg" not in heading)
        else angles
    )


def read_vectors(path: Path) -> np.ndarray:
    """12 columns, by their headings if these name them all, and perhaps the views' numbers before them."""
    table = read_table(path)
    named = [table.column_named(rf"^({part})[^a-z]*{axis}(?![a-z])") for part in _VECTOR_HEADINGS for axis in "xyz"]
    if None not in named:
        return table.values[:, np.array(named)]
    if (columns := table.values.shape[1]) != 12 and not (columns == 13 and _counts_views(table.values[:, 0])):
        raise InputError(f"{path} must have 12 numbers for each view, not {columns}")
    return table.values[:, -12:]


def _is_monotonic(column: np.ndarray) -> bool:
    return len(set(np.sign(np.diff(column)))) <= 1


def read_spectrum(path: Path) -> Spectrum:
    """Two columns: the energy in keV and its weight."""
    table = read_table(path)
    if table.values.shape[1] != 2:
        raise InputError(f"{path} must have two columns, keV and weight, not {table.values.shape[1]}")
    first = table.column_named(r"^(e|(photon )?energy|energies|kev)(?![a-z]| ?fluence)") or 0
    energies, weights = table.values[:, first], table.values[:, 1 - first]
    if len(np.unique(energies)) < len(energies):
        raise InputError(f"{path} repeats an energy: its columns must be keV and then weight, one line for each energy")
    if not table.names and not _is_monotonic(energies) and _is_monotonic(weights):
        raise InputError(f"{path} seems to give the weights first: swap its columns, or head them 'keV' and 'weight'")
    try:
        return Spectrum(energies, weights)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
