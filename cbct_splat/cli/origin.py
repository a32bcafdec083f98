"""What a result was made from, in a form that names no folder, so that `batch` can tell whether it is up to date."""

from __future__ import annotations

import hashlib
import json
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.cli.arguments import overrides
from cbct_splat.cli.options import Options
from cbct_splat.disk.checksums import file_crc32
from cbct_splat.disk.views import stamp
from cbct_splat.errors import InputError
from cbct_splat.io.calibration_file import CALIBRATION
from cbct_splat.io.images.hdf5 import file_of
from cbct_splat.io.manifest import Manifest, check_file
from cbct_splat.io.reading import is_scan_file, overridden_recipe
from cbct_splat.messages import collected

_NO_BEARING = ("overwrite", "quiet", "memory_gb", "backend", "formats", "report")  # on what the volume should hold
_REMARKS = ("assumed", "doubts", "refusals")  # of a recipe, which are only words


def _plain(value: Any) -> Any:
    """For JSON. A file of images counts by its name, size and time of change, as there are too many to read."""
    if isinstance(value, Path):
        return value.name, stamp([file_of(value)])
    if is_dataclass(value):
        return vars(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None


def _option(value: Any) -> Any:
    if isinstance(value, Path):
        path = value / CALIBRATION if value.is_dir() else value
        return file_crc32(path) if path.is_file() else path.name
    return list(value) if isinstance(value, tuple) else value


def origin_of(scan: Path, options: Options) -> tuple[dict[str, Any], list[Path]]:
    """A digest of the scan with the options that were given, and the files of its images."""
    stated, images, others = {}, [scan], list[Path]()
    if not is_scan_file(scan):
        with collected(muted=True):
            recipe = overridden_recipe(scan, overrides(options))
            images, others = list(recipe.images()), [*recipe.flats, *recipe.darks]
        stated = {name: value for name, value in vars(recipe).items() if name not in _REMARKS}
    digest = hashlib.sha256(json.dumps([stated, images], default=_plain, sort_keys=True).encode()).hexdigest()
    given = {name: _option(value) for name, value in options.items() if name not in _NO_BEARING and value is not None}
    return {"scan": digest, "options": given}, [file_of(each) for each in (*images, *others)]


def check_done(output: Path, manifest: Manifest, origin: dict[str, Any], wanted: list[str]) -> None:
    """Raises the reason why the result in `output` is not a whole one of that `origin`, with the `wanted` files."""
    if not isinstance(recorded := manifest.get("origin"), dict):
        raise InputError("it does not record which files and options it was made from")
    then, now = dict(recorded.get("options", {})), origin["options"]
    if differing := sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        raise InputError(f"it was made with other options ({', '.join(differing)})")
    if recorded.get("scan") != origin["scan"]:
        raise InputError("it is of another scan, or the scan's files have changed")
    if lacking := [name for name in wanted if name not in manifest["files"]]:
        raise InputError(f"it has no {' and no '.join(lacking)}")
    for name in manifest.get("sizes", ()):
        check_file(output, name, manifest)
