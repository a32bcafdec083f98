"""A result as a folder. docs/results.md describes it."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from io import BytesIO
from itertools import chain
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from cbct_splat.arrays import finite_numbers
from cbct_splat.disk.archives import read_arrays
from cbct_splat.disk.checksums import file_crc32, write_summed
from cbct_splat.disk.views import fetch
from cbct_splat.errors import InputError, within
from cbct_splat.geometry.grid import Grid
from cbct_splat.io.calibration_file import CALIBRATION, read_calibration, write_calibration
from cbct_splat.io.manifest import MANIFEST, VOLUME, Manifest, check_file, listing, own_files
from cbct_splat.io.scan_name import without_folders
from cbct_splat.io.staging import check_free, recover, staged
from cbct_splat.memory import held_bytes
from cbct_splat.model import Model
from cbct_splat.operators.gaussians import Gaussians
from cbct_splat.physics.curve import MaterialCurve
from cbct_splat.physics.material_prior import MaterialPrior
from cbct_splat.physics.materials import ENERGY_RANGE_KEV, Material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.result import SLAB_VOXELS, Result

FORMAT_VERSION = 2
MODEL, FITTED = "model.npz", "fitted.npy"
_GAUSSIANS = ("centres_mm", "factors_mm", "masses_mm2", "u")


def check_destination(folder: Path, overwrite: bool, extras: Iterable[str] = ()) -> None:
    """Fail now, not after the work, if a result cannot go into `folder`."""
    check_free(folder, (MANIFEST, VOLUME, MODEL, CALIBRATION, *extras), overwrite, own_files)


@contextmanager
def saving(result: Result, folder: Path, overwrite: bool, origin: dict[str, Any] | None = None) -> Iterator[Path]:
    """Save `result` along with whatever the block writes into the folder that it is given."""
    check_free(folder, (MANIFEST, VOLUME), overwrite, own_files)
    with staged(folder, overwrite, own_files, MANIFEST) as scratch:
        sums = {VOLUME: write_volume(result.volume, scratch / VOLUME)}
        if result.fitted_volume is not None:
            sums[FITTED] = write_volume(result.fitted_volume, scratch / FITTED)
        if result.calibration:
            write_calibration(result.calibration, scratch / CALIBRATION)
        model = result.model and _save_model(result.model, result.coarse, scratch / MODEL)
        if model:
            sums[MODEL] = file_crc32(scratch / MODEL)
        yield scratch
        manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "grid": asdict(result.grid),
            "energy_kev": result.energy_kev,
            "info": without_folders(result.info),
            "origin": origin,
            "history": {name: values.tolist() for name, values in result.history.items()},
            "spectrum": result.spectrum
            and {name: np.asarray(values).tolist() for name, values in asdict(result.spectrum).items()},
            "model": model,
            **listing(scratch, sums),
        }
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def save(result: Result, folder: str | PathLike[str], overwrite: bool) -> None:
    with saving(result, Path(folder), overwrite):
        pass


def _finite_slabs(volume: np.ndarray, name: str) -> Iterator[np.ndarray]:
    step = max(SLAB_VOXELS // volume[0].size, 1)
    for start in range(0, len(volume), step):
        if not np.isfinite(slab := fetch(volume, slice(start, start + step))).all():
            raise InputError(f"{name} holds NaN or infinity")
        yield np.ascontiguousarray(slab)


def write_volume(volume: np.ndarray, path: Path) -> int:
    """As a float32 .npy file, a little at a time. Returns the file's CRC-32."""
    header, slabs = BytesIO(), (slab.data for slab in _finite_slabs(volume, "the volume to be saved"))
    layout = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": volume.shape}
    np.lib.format.write_array_header_1_0(header, layout)
    with path.open("wb") as file:
        return write_summed(file, chain([header.getbuffer()], slabs))


def _load_volume(folder: Path, name: str, manifest: Manifest, grid: Grid) -> np.ndarray:
    check_file(folder, name, manifest)
    volume = np.load(folder / name, mmap_mode="r", allow_pickle=False)
    if (volume.shape, volume.dtype) != (grid.shape, np.float32):
        raise InputError(f"{name} is {volume.dtype} of the shape {volume.shape}, not float32 of {grid.shape}")
    if name not in manifest.get("checksums", {}):
        deque(_finite_slabs(volume, name), 0)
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


def _load_model(folder: Path, manifest: Manifest) -> tuple[Model, tuple[np.ndarray, Grid] | None]:
    check_file(folder, MODEL, manifest)
    entry = manifest["model"]
    arrays = read_arrays(folder / MODEL, (*_GAUSSIANS, "kept", "curve_u", "curve_shares"), ("coarse_volume",))
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InputError(f"{MODEL} holds NaN or infinity")
    basis = tuple(
        Material(
            str(m["name"]), tuple(map(int, m["elements"])), tuple(map(float, m["mass_fractions"])), m["density_g_cm3"]
        )
        for m in entry["basis"]
    )
    curve = MaterialCurve(
        basis, within("the energy", entry["energy_kev"], *ENERGY_RANGE_KEV), arrays["curve_u"], arrays["curve_shares"]
    )
    tie = MaterialPrior(**{name: finite_numbers(name, values) for name, values in entry["tie"].items()})
    gaussians = Gaussians(*(arrays[name] for name in _GAUSSIANS))
    coarse = (arrays["coarse_volume"], Grid(**entry["coarse_grid"])) if entry["coarse_grid"] else None
    if coarse and coarse[0].shape != coarse[1].shape:
        raise InputError(f"the volume in {MODEL} has the shape {coarse[0].shape}, not {coarse[1].shape}")
    return Model(gaussians, curve, tie, arrays["kept"], entry["tied"]), coarse


def load(folder: str | PathLike[str]) -> Result:
    """The result that `Result.save` or the command line wrote into `folder`."""
    folder = Path(folder)
    if not (folder / MANIFEST).is_file():
        recover(folder)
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
        model, coarse = _load_model(folder, manifest) if manifest["model"] else (None, None)
        return Result(
            _load_volume(folder, VOLUME, manifest, grid),
            grid,
            None if manifest["energy_kev"] is None else within("energy_kev", manifest["energy_kev"], *ENERGY_RANGE_KEV),
            Spectrum(**manifest["spectrum"]) if manifest["spectrum"] else None,
            model,
            {name: np.array(values) for name, values in manifest["history"].items()},
            dict(manifest["info"]),
            _load_volume(folder, FITTED, manifest, grid) if FITTED in files else None,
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
