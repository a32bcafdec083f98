"""What result.json and compare.json say of the files beside them: which are ours, and whether they are whole."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from cbct_splat.disk.checksums import file_crc32
from cbct_splat.errors import InputError
from cbct_splat.io.staging import files_in, is_real_folder
from cbct_splat.settings import METHODS

MANIFEST, VOLUME = "result.json", "volume.npy"
TABLE, PICTURE = "compare.json", "compare.png"
COMPARED = [TABLE, PICTURE, *(f"{method}.npy" for method in METHODS)]
QUICK_BYTES = 2**28  # a larger file is read through only if its time of change is not the one recorded
_ZARR_FILE = re.compile(r"volume\.ome\.zarr/(\d+/)*(\d+|\.z(array|attrs|group))")
_UNREADABLE = OSError, ValueError, LookupError, TypeError, RecursionError

Manifest = dict[str, Any]


def listing(folder: Path, sums: dict[str, int]) -> Manifest:
    """The entries that describe the files in `folder`. `sums` has the CRC-32 of those that are loaded again."""
    return {
        "files": sorted(os.listdir(folder)),
        "sizes": {name: (folder / name).stat().st_size for name in files_in(folder)},
        "checksums": {
            name: {"crc32": total, "mtime_ns": (folder / name).stat().st_mtime_ns} for name, total in sums.items()
        },
    }


def read_manifest(folder: Path) -> Manifest | None:
    """That of the result in `folder`. Other programs write a result.json too, and theirs counts as none."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        kinds = {"format_version": int, "grid": dict, "history": dict, "info": dict, "files": list}
        ours = all(isinstance(manifest[key], kind) for key, kind in kinds.items()) and VOLUME in manifest["files"]
        sound = isinstance(manifest["grid"]["shape"][0], int) and isinstance(manifest.get("sizes", {}), dict)
        return manifest if ours and sound else None
    except _UNREADABLE:
        return None


def own_files(folder: Path) -> list[str]:
    """What the result in `folder` wrote there and is still there, or a link in its place."""
    if not (manifest := read_manifest(folder)):
        return []
    present = []
    for entry in (entry for entry in folder.iterdir() if entry.name in manifest["files"]):
        present += [f"{entry.name}/{name}" for name in files_in(entry)] if is_real_folder(entry) else [entry.name]
    if "sizes" in manifest:
        listed = {str(path) for name in manifest["sizes"] for path in (name, *PurePosixPath(name).parents)}
        return [MANIFEST, *(name for name in present if name in listed)]
    return [MANIFEST, *(name for name in present if _follows_our_naming(name, manifest["grid"]["shape"][0]))]


def _follows_our_naming(name: str, slices: int) -> bool:
    """For the results of version 0.1, which list their folders but not what is in them."""
    image = re.fullmatch(r"dicom/(\d{5})\.dcm", name)
    return "/" not in name or bool(_ZARR_FILE.fullmatch(name)) or bool(image and 0 < int(image[1]) <= slices)


def compared_files(folder: Path) -> list[str]:
    """Those of an earlier comparison, if the table in `folder` is one of ours."""
    try:
        table = json.loads((folder / TABLE).read_text(encoding="utf-8"))
        ours = all("seconds" in table[method] for method in METHODS)
    except _UNREADABLE:
        return []
    return [name for name in COMPARED if ours and (folder / name).is_file()]


def without_outputs(paths: list[Path]) -> list[Path]:
    """Those that are not ours. An output folder may lie inside the scan's, where a pattern for the views matches it."""
    folders = {path.parent for path in paths}
    ours = {folder / name for folder in folders for name in (*own_files(folder), *compared_files(folder))}
    return [path for path in paths if path not in ours]


def check_file(folder: Path, name: str, manifest: Manifest) -> None:
    """Refuse a file whose size or checksum is not the one recorded."""
    if not (path := folder / name).is_file():
        raise InputError(f"{name} is missing")
    status, recorded = path.stat(), manifest.get("checksums", {}).get(name)
    whole = status.st_size == manifest.get("sizes", {}).get(name, status.st_size)
    if whole and recorded and (status.st_size <= QUICK_BYTES or status.st_mtime_ns != recorded["mtime_ns"]):
        whole = file_crc32(path) == recorded["crc32"]
    if not whole:
        raise InputError(f"{name} has been damaged or changed since it was written")
