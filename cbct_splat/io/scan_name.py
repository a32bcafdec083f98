"""Results are passed on, and folders are named after patients and customers: a result holds only its scan's name."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

_SAME_IN_EVERY_SCAN = ("scan.toml", "meta_data.json")


def without_folders(info: dict[str, Any]) -> dict[str, Any]:
    """A result's `info` with the scan's name for its path, and the folders above the scan in none of its texts."""
    if not isinstance(info.get("scan"), dict) or "path" not in info["scan"]:
        return info
    notes = dict(info["scan"])
    given = Path(notes.pop("path"))
    paths = [given, Path(os.path.abspath(given)), given.resolve()]
    paths = [path.parent if path.name.lower() in _SAME_IN_EVERY_SCAN else path for path in paths]
    above = {re.escape(f"{each}{os.sep}") for path in paths for each in path.parents if each.name}
    folders = re.compile(rf"(?<![\w./\\-])({'|'.join(sorted(above, key=len, reverse=True))})(?![mc]m\b)")  # not 1/mm

    def cleaned(entry: Any) -> Any:
        if isinstance(entry, dict):
            return {key: cleaned(value) for key, value in entry.items()}
        if isinstance(entry, list):
            return [cleaned(value) for value in entry]
        return folders.sub("", entry) if isinstance(entry, str) else entry

    name = os.fsencode(paths[1].name).decode(errors="replace")  # a file's name need not be valid text
    return cleaned(info) | {"scan": {"name": name} | cleaned(notes)}
