"""Datasets of HDF5 files. The library fills in what a file lacks and says nothing, so that is looked for here."""

from __future__ import annotations

import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.io.images.stack import Role

SUFFIXES = (".h5", ".hdf5", ".hdf", ".nxs", ".nx")


def file_of(source: Path) -> Path:
    """The file itself, where `source` names a dataset inside one."""
    return next((each for each in source.parents if each.suffix.lower() in SUFFIXES and not each.is_dir()), source)


def is_hdf5(source: Path) -> bool:
    return file_of(source).suffix.lower() in SUFFIXES


def _names(file: Any) -> list[str]:
    found: list[str] = []
    file.visit(found.append)
    return found


def open_dataset(source: Path, files: ExitStack, ndim: int) -> tuple[Any, list[Path]]:
    """The dataset that `source` names, or the file's only one of `ndim` axes; and the other files with its data."""
    import h5py
    import hdf5plugin  # noqa: F401  (it registers LZ4, bitshuffle, Blosc and other filters)

    path = file_of(source)
    file, name = files.enter_context(h5py.File(path, "r")), source.relative_to(path).as_posix()
    if not isinstance(file.get(name), h5py.Dataset):
        names = [name for name in _names(file) if getattr(file[name], "ndim", 0) == ndim]
        if source != path or len(names) != 1:
            raise InputError(
                f"name a dataset of {path}, as in {path.name}/{names[0] if names else 'exchange/data'}; "
                f"its {ndim}D ones: {', '.join(names[:20]) or 'none'}"
            )
        name = names[0]
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    if file[name].external:  # raw data lie beside the file, wherever the program was started
        access.set_efile_prefix(b"${ORIGIN}")
    dataset = h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access), readonly=True)
    home = Path(dataset.file.filename)  # another file, if the name is a link
    if dataset.is_virtual:
        return dataset, [home, *_virtual_sources(dataset, home)]
    if dataset.external:
        return dataset, [home, *_raw_files(dataset, home)]
    if dataset.chunks:
        chunks = math.prod(-(-length // step) for length, step in zip(dataset.shape, dataset.chunks, strict=True))
        if (written := dataset.id.get_num_chunks()) < chunks:
            raise InputError(
                f"{source} is not whole: {chunks - written} of its {chunks} chunks were never written. "
                "Was the scan stopped?"
            )
    return dataset, [home]


def _virtual_sources(dataset: Any, home: Path) -> list[Path]:
    import h5py

    found = []
    for file_name, name in sorted({(each.file_name, each.dset_name) for each in dataset.virtual_sources()}):
        if "%b" in file_name + name:  # a pattern, and the dataset ends with the last file that fits it
            continue
        stated = Path(home.name if file_name == "." else file_name)
        folders = [*filter(None, os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)), str(home.parent), "."]
        within = stated.name if stated.is_absolute() else stated
        places = [stated] * stated.is_absolute() + [Path(folder, within) for folder in folders]  # as HDF5 looks
        if not (path := next(filter(Path.is_file, places), None)):
            raise InputError(f"{home} is not whole: some of its data are in {file_name}, which is missing")
        with h5py.File(path, "r") as part:
            if part.get(name) is None:
                raise InputError(f"{home} is not whole: {path} lacks the dataset {name}")
        found.append(path)
    return found


def _raw_files(dataset: Any, home: Path) -> list[Path]:
    found, left = [], dataset.nbytes
    for name, offset, size in dataset.external:
        path, used = home.parent / name, min(size, left)
        if used and (not path.is_file() or path.stat().st_size < offset + used):
            raise InputError(f"{home} is not whole: some of its data are in {path}, which is missing or cut short")
        found.append(path)
        left -= used
    return found


def stated_roles(dataset: Any, count: int) -> np.ndarray | None:
    """From the image_key beside the images, or else from the file's only one of their length."""
    keys = dataset.parent.get("image_key")
    if keys is None:
        named = [dataset.file[name] for name in _names(dataset.file) if Path(name).name == "image_key"]
        if len(named := [each for each in named if each.shape == (count,)]) != 1:
            return None
        keys = named[0]
    if keys.size != count:
        raise InputError(f"{dataset.file.filename} has {keys.size} values of image_key for {count} images")
    roles = np.ravel(keys[()])
    control = keys.parent.get("image_key_control")  # where -1 marks the views that are taken again for alignment
    if control is not None and control.size == count:
        roles = np.where(np.ravel(control[()]) < 0, Role.UNUSED, roles)
    return roles
