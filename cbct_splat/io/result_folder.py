"""A result as a folder. docs/formats.md describes it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from cbct_splat.arrays import finite_numbers
from cbct_splat.disk.archives import read_arrays
from cbct_splat.disk.array import DiskArray
from cbct_splat.disk.views import fetch
from cbct_splat.errors import InputError, within
from cbct_splat.gaussians import Gaussians
from cbct_splat.grid import Grid
from cbct_splat.io.calibration_file import CALIBRATION, read_calibration, write_calibration
from cbct_splat.io.staging import refuse_existing, staged
from cbct_splat.memory import held_bytes
from cbct_splat.model import Model
from cbct_splat.physics.curve import MaterialCurve
from cbct_splat.physics.materials import ENERGY_RANGE_KEV, Material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.physics.tie import Tie
from cbct_splat.result import SLAB_VOXELS, Result

FORMAT_VERSION = 1
MANIFEST, VOLUME, MODEL, FITTED = "result.json", "volume.npy", "model.npz", "fitted.npy"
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
        refuse_existing(folder, (MANIFEST, VOLUME, MODEL, CALIBRATION, *extras))
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write into {folder}: {nearest} is not a folder that you may change")


@contextmanager
def saving(result: Result, folder: Path, overwrite: bool) -> Iterator[Path]:
    """Save `result` along with whatever the block writes into the folder that it is given."""
    with staged(folder, overwrite, MANIFEST, listed_files(folder)) as scratch:
        yield scratch
        _save_volume(result.volume, scratch / VOLUME)
        if result.fitted_volume is not None:
            _save_volume(result.fitted_volume, scratch / FITTED)
        if result.calibration:
            write_calibration(result.calibration, scratch / CALIBRATION)
        manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "grid": asdict(result.grid),
            "energy_kev": result.energy_kev,
            "info": result.info,
            "history": {name: values.tolist() for name, values in result.history.items()},
            "spectrum": result.spectrum and {name: values.tolist() for name, values in asdict(result.spectrum).items()},
            "model": result.model and _save_model(result.model, result.coarse, scratch / MODEL),
            "files": sorted(entry.name for entry in scratch.iterdir()),
        }
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def save(result: Result, folder: str | PathLike[str], overwrite: bool) -> None:
    with saving(result, Path(folder), overwrite):
        pass


def _save_volume(volume: np.ndarray, path: Path) -> None:
    file, step = DiskArray(path, volume.shape), max(SLAB_VOXELS // volume[0].size, 1)
    for run in (slice(start, start + step) for start in range(0, len(volume), step)):
        file.write(fetch(volume, run), run)


def _load_volume(path: Path, grid: Grid) -> np.ndarray:
    volume = np.load(path, mmap_mode="r", allow_pickle=False)
    if (volume.shape, volume.dtype) != (grid.shape, np.float32):
        raise InputError(f"{path.name} is {volume.dtype} of the shape {volume.shape}, not float32 of {grid.shape}")
    return volume if volume.nbytes > held_bytes(None) else np.array(volume)


def _save_model(model: Model, coarse: tuple[np.ndarray, Grid] | None, path: Path) -> dict[str, Any]:
    arrays = {name: getattr(model.gaussians, name) for name in _GAUSSIANS}
    if coarse:
        arrays["coarse_volume"] = coarse[0]
    np.savez(path, kept=model.kept, curve_u=model.curve.u, curve_shares=model.curve.shares, **arrays)
    return {
        "energy_kev": model.curve.energy_kev,
        "tied": model.tied,
        "coarse_grid": coarse and asdict(coarse[1]),
        "basis": [asdict(each) for each in model.curve.basis],
        "tie": {name: values.tolist() for name, values in asdict(model.tie).items()},
    }


def _load_model(entry: dict[str, Any], path: Path) -> tuple[Model, tuple[np.ndarray, Grid] | None]:
    arrays = read_arrays(path, (*_GAUSSIANS, "kept", "curve_u", "curve_shares"), ("coarse_volume",))
    basis = tuple(
        Material(
            str(m["name"]), tuple(map(int, m["elements"])), tuple(map(float, m["mass_fractions"])), m["density_g_cm3"]
        )
        for m in entry["basis"]
    )
    curve = MaterialCurve(
        basis, within("the energy", entry["energy_kev"], *ENERGY_RANGE_KEV), arrays["curve_u"], arrays["curve_shares"]
    )
    tie = Tie(**{name: finite_numbers(name, values) for name, values in entry["tie"].items()})
    gaussians = Gaussians(*(arrays[name] for name in _GAUSSIANS))
    coarse = (arrays["coarse_volume"], Grid(**entry["coarse_grid"])) if entry["coarse_grid"] else None
    return Model(gaussians, curve, tie, arrays["kept"], entry["tied"]), coarse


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
        grid, files = Grid(**manifest["grid"]), manifest["files"]
        model, coarse = _load_model(manifest["model"], folder / MODEL) if manifest["model"] else (None, None)
        return Result(
            _load_volume(folder / VOLUME, grid),
            grid,
            None if manifest["energy_kev"] is None else within("energy_kev", manifest["energy_kev"], *ENERGY_RANGE_KEV),
            Spectrum(**manifest["spectrum"]) if manifest["spectrum"] else None,
            model,
            {name: np.array(values) for name, values in manifest["history"].items()},
            dict(manifest["info"]),
            _load_volume(folder / FITTED, grid) if FITTED in files else None,
            read_calibration(folder) if CALIBRATION in files else None,
            coarse,
        )
    except (
        KeyError,
        TypeError,
        ValueError,
        AttributeError,
        EOFError,
        OSError,
        RecursionError,
        OverflowError,
        TokenError,
    ) as error:
        cause = f"{MANIFEST} lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot load the result in {folder}: {cause}") from error
