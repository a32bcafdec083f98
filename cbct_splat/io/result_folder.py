"""A result as a folder. docs/formats.md describes it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.gaussians import Gaussians
from cbct_splat.grid import Grid
from cbct_splat.archives import read_arrays
from cbct_splat.io.staging import refuse_existing, staged
from cbct_splat.model import Model
from cbct_splat.physics.curve import MaterialCurve
from cbct_splat.physics.materials import Material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.physics.tie import Tie
from cbct_splat.result import Result

FORMAT_VERSION = 1
MANIFEST, VOLUME, MODEL = "result.json", "volume.npy", "model.npz"
_GAUSSIANS = ("centres_mm", "factors_mm", "masses_mm2", "u")


def listed_files(folder: Path) -> list[str]:
    """What the result in `folder` says that it wrote there."""
    try:
        listed = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["files"]
        return [entry.name for entry in folder.iterdir() if entry.name in listed]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def check_destination(folder: Path, overwrite: bool, extras: Iterable[str] = ()) -> None:
    """Fail now, not after the work, if a result cannot go into `folder`."""
    if not overwrite:
        refuse_existing(folder, (MANIFEST, VOLUME, MODEL, *extras))
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write into {folder}: {nearest} is not a folder that you may change")


@contextmanager
def saving(result: Result, folder: Path, overwrite: bool) -> Iterator[Path]:
    """Save `result` along with whatever the block writes into the folder that it is given."""
    with staged(folder, overwrite, MANIFEST, listed_files(folder)) as scratch:
        yield scratch
        np.save(scratch / VOLUME, result.volume)
        manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "grid": asdict(result.grid),
            "energy_kev": result.energy_kev,
            "info": result.info,
            "history": {name: values.tolist() for name, values in result.history.items()},
            "spectrum": result.spectrum and {name: values.tolist() for name, values in asdict(result.spectrum).items()},
            "model": result.model and _save_model(result.model, result.fitted_volume, scratch / MODEL),
            "files": sorted(entry.name for entry in scratch.iterdir()),
        }
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def save(result: Result, folder: str | PathLike[str], overwrite: bool) -> None:
    with saving(result, Path(folder), overwrite):
        pass


def _save_model(model: Model, fitted_volume: np.ndarray | None, path: Path) -> dict[str, Any]:
    arrays = {name: getattr(model.gaussians, name) for name in _GAUSSIANS}
    if fitted_volume is not None:
        arrays["fitted_volume"] = fitted_volume
    np.savez(path, kept=model.kept, curve_u=model.curve.u, curve_shares=model.curve.shares, **arrays)
    return {
        "energy_kev": model.curve.energy_kev,
        "tied": model.tied,
        "basis": [asdict(each) for each in model.curve.basis],
        "tie": {name: values.tolist() for name, values in asdict(model.tie).items()},
    }


def _load_model(entry: dict[str, Any], path: Path) -> tuple[Model, np.ndarray | None]:
    arrays = read_arrays(path, (*_GAUSSIANS, "kept", "curve_u", "curve_shares"), ("fitted_volume",))
    basis = tuple(
        Material(m["name"], tuple(m["elements"]), tuple(m["mass_fractions"]), m["density_g_cm3"])
        for m in entry["basis"]
    )
    curve = MaterialCurve(basis, entry["energy_kev"], arrays["curve_u"], arrays["curve_shares"])
    tie = Tie(**{name: np.array(values) for name, values in entry["tie"].items()})
    gaussians = Gaussians(*(arrays[name] for name in _GAUSSIANS))
    return Model(gaussians, curve, tie, arrays["kept"], entry["tied"]), arrays.get("fitted_volume")


def load(folder: str | PathLike[str]) -> Result:
    """The result that `Result.save` or the command line wrote into `folder`."""
    folder = Path(folder)
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} holds no result: it has no {MANIFEST}")
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"its format is version {manifest['format_version']}, "
                f"and this cbct-splat reads up to {FORMAT_VERSION}: upgrade it"
            )
        grid, volume = Grid(**manifest["grid"]), np.load(folder / VOLUME, mmap_mode="r", allow_pickle=False)
        if volume.shape != grid.shape:
            raise InputError(f"{VOLUME} has the shape {volume.shape}, and its grid {grid.shape}")
        spectrum = Spectrum(**manifest["spectrum"]) if manifest["spectrum"] else None
        model, fitted = _load_model(manifest["model"], folder / MODEL) if manifest["model"] else (None, None)
        history = {name: np.array(values) for name, values in manifest["history"].items()}
        return Result(
            np.array(volume), grid, manifest["energy_kev"], spectrum, model, history, manifest["info"], fitted
        )
    except (KeyError, TypeError, ValueError, AttributeError, EOFError, OSError) as error:
        cause = f"{MANIFEST} lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot load the result in {folder}: {cause}") from error
