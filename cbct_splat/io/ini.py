"""The INI files of Bruker, Nikon and Waygate. Case and spacing of keys vary between versions, so neither counts."""

from __future__ import annotations

import configparser
import math
import re
from pathlib import Path

from cbct_splat.errors import InputError
from cbct_splat.io.tables import read_text

MOST_VIEWS = 1_000_000
BY_VECTORS = "list its vectors in a scan.toml"


def _plain(name: str) -> str:
    return re.sub(r"\s", "", name).lower()


class Ini:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.refusals: list[tuple[str, str | None]] = []
        _, bracket, rest = read_text(path, "latin-1").partition("[")
        parser = configparser.ConfigParser(strict=False, interpolation=None, delimiters="=", allow_no_value=True)
        try:
            parser.read_file(line.strip() for line in (bracket + rest).split("\n"))
        except configparser.Error as error:
            raise InputError(f"{path} is damaged, or was saved in another encoding: {str(error)[:200]}") from error
        self.entries = {
            (_plain(section), _plain(key)): value for section in parser for key, value in parser[section].items()
        }

    def text(self, section: str, key: str, default: str | None = None) -> str:
        value = self.entries.get((_plain(section), _plain(key))) or default
        if value is None:
            raise InputError(f"{self.path} has no {key!r} in its section [{section}]")
        return value.strip('"')

    def number(self, section: str, key: str, default: float | None = None) -> float:
        text = self.text(section, key, None if default is None else str(default))
        try:
            value = float(text.replace(",", "."))  # the scanner's computer may write decimal commas
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"{self.path}: {key} must be a number, not {text!r}")
        return value

    def is_on(self, section: str, key: str, default: bool = False) -> bool:
        """A switch, as any of the vendors writes it."""
        return not re.match(r"(?i)(0|off|no|false)\b", self.text(section, key, str(default)))

    def positive(self, section: str, key: str, default: float | None = None) -> float:
        if (value := self.number(section, key, default)) <= 0:
            raise InputError(f"{self.path}: {key} must be above zero, not {value:g}")
        return value

    def count(self, section: str, key: str) -> int:
        if (value := self.positive(section, key)) % 1 or value > MOST_VIEWS:
            raise InputError(f"{self.path}: {key} must be a whole number up to {MOST_VIEWS:,}, not {value:g}")
        return int(value)

    def given(self, **places: tuple[str, str]) -> dict[str, float]:
        """Those of the named (section, key) that the file has, and that are not zero."""
        return {name: value for name, place in places.items() if (value := self.number(*place, 0))}

    def stated(self, section: str, key: str) -> str:
        """An entry and its place, for a message."""
        return f"{self.path} has [{section}] {key}={self.text(section, key, '')}"

    def refuse(self, section: str, key: str, reason: str, unless: str | None = None) -> None:
        """Note that this entry cannot be applied. The scan is refused, `unless` the user gives the value so named."""
        self.refusals.append((f"{self.stated(section, key)}: {reason}", unless))
