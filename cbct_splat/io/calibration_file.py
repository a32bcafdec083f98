"""A calibration as a JSON file. docs/formats.md describes it."""

from __future__ import annotations

import json
from dataclasses import asdict
from os import PathLike
from pathlib import Path

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.io.tables import read_text
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scatter import Scatter

FORMAT_VERSION, CALIBRATION = 2, "calibration.json"


def write_calibration(calibration: Calibration, path: Path) -> None:
    entries = {"format_version": FORMAT_VERSION, **asdict(calibration)}
    path.write_text(json.dumps(entries, indent=1, default=np.ndarray.tolist), encoding="utf-8")


def read_calibration(path: str | PathLike[str]) -> Calibration:
    """From its file, or from the folder of a result."""
    path = Path(path) / CALIBRATION if Path(path).is_dir() else Path(path)
    try:
        entries = json.loads(read_text(path))
        if (version := entries.pop("format_version")) > FORMAT_VERSION:
            raise InputError(f"its format is version {version}, and this cbct-splat reads up to {FORMAT_VERSION}")
        return Calibration(
            **entries | {"stated": Spectrum(**entries["stated"]), "scatter": Scatter(**entries["scatter"])}
        )
    except (KeyError, TypeError, ValueError, AttributeError, OSError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot read the calibration {path}: {cause}") from error
