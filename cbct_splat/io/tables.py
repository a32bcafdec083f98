"""Columns of numbers in text and CSV files: angles, per-view vectors and spectra."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.physics.spectrum import Spectrum

LARGEST_TEXT_BYTES = 32 * 2**20
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)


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


def read_table(path: Path) -> Table:
    """Numbers apart by semicolons, tabs, commas or spaces, under any headings. # starts a comment."""
    lines = [
        (k, line.split("#")[0].replace("\u2212", "-").rstrip()) for k, line in enumerate(read_text(path).split("\n"), 1)
    ]
    lines = [(k, line) for k, line in lines if line.strip(' \t;,"')]
    last = lines[-1][1].strip() if lines else ""
    delimiter = next((mark for mark in ";\t," if mark in last), " ")
    if delimiter == "," and re.search(r"\d +[-+\d]", last):
        delimiter = " "
    heading: list[str] = []
    rows: list[list[str]] = []
    for number, line in lines:
        try:
            cells = [
                cell.strip() for cell in next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))
            ]
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: {error}") from error
        cells = [cell for cell in cells if cell]
        numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
        if not rows and not all(numeric) and not re.match(r"[-+.]?\d\S*$|nan$|inf$", "".join(cells[:1]), re.IGNORECASE):
            heading = [cell.lower() for cell in cells]
        elif not all(numeric):
            raise InputError(f"{path}, line {number}: {cells[numeric.index(False)]!r} is not a plain number")
        elif rows and len(cells) != len(rows[0]):
            raise InputError(f"{path}, line {number}: {len(cells)} numbers, where the lines above have {len(rows[0])}")
        else:
            rows.append(cells)
    marks = {mark for row in rows for cell in row for mark in ".," if mark in cell}
    if not rows or not rows[0]:
        raise InputError(f"{path} holds no numbers")
    if len(marks) > 1 or (delimiter == "," and "," in marks):
        raise InputError(f"{path} has commas in its numbers that may mark thousands: write numbers as in 1234.5")
    values = np.array([[float(cell.replace(",", ".")) for cell in row] for row in rows])
    names = heading if len(heading) == values.shape[1] else [" ".join(heading)] * (values.shape[1] == 1)
    return Table(names, values, delimiter == "," and values.shape[1] == 2 and not marks and not names)


def read_angles(path: Path) -> np.ndarray:
    """In degrees: one column or one row, a column headed "angle", or a column beside the views' numbers."""
    table = read_table(path)
    rows, columns = table.values.shape
    named = table.column_named("angle|deg|rad|theta|rotpos")
    if table.may_be_decimals:
        raise InputError(f"{path} may hold two columns or decimal commas: write angles as in 12.5, or head the columns")
    if named is not None:
        return (
            np.degrees(table.values[:, named])
            if re.search(r"(?<![a-z])rad", table.names[named])
            else table.values[:, named]
        )
    if min(rows, columns) == 1:
        return table.values.ravel()
    if columns == 2 and table.values[0, 0] in (0, 1) and (np.diff(table.values[:, 0]) == 1).all():
        return table.values[:, 1]
    raise InputError(f"{path} has {columns} columns: head the one with the angles 'angle'")


def read_vectors(path: Path) -> np.ndarray:
    values = read_table(path).values
    if values.shape[1] != 12:
        raise InputError(f"{path} must have 12 numbers for each view, not {values.shape[1]}")
    return values


def read_spectrum(path: Path) -> Spectrum:
    """Two columns: the energy in keV and its weight."""
    table = read_table(path)
    if table.values.shape[1] != 2:
        raise InputError(f"{path} must have two columns, keV and weight, not {table.values.shape[1]}")
    first = table.column_named(r"^(e|(photon )?energy|energies|kev)(?![a-z]| ?fluence)") or 0
    energies, weights = table.values[:, first], table.values[:, 1 - first]
    if len(np.unique(energies)) < len(energies):
        raise InputError(f"{path} repeats an energy: its columns must be keV and then weight, one line for each energy")
    try:
        return Spectrum(energies, weights)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
