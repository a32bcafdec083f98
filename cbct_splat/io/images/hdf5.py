"""Datasets of HDF5 files. The library fills in what a file lacks and says nothing, so that is looked for here."""

from __future__ import annotations

import math
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.io.images.stack import Role

SUFFIXES = (".h5", ".hdf5", ".hdf", ".nxs", ".nx")
_INSIDE = re.compile("|".join(map(re.escape, SUFFIXES)), re.IGNORECASE)


def file_of(source: Path) -> Path:
    """The file itself, where `source` names a dataset inside one."""
    parents = source.parents if _INSIDE.search(str(source)) else ()  # which are slow to make, for thousands of TIFFs
    return next((each for each in parents if each.suffix.lower() in SUFFIXES and not each.is_dir()), source)


def is_hdf5(source: Path) -> bool:
    return file_of(source).suffix.lower() in SUFFIXES


def _names(file: Any) -> list[str]:
    found: list[str] = []
    file.visit_links(found.append)
    return found


class Opened(NamedTuple):
    dataset: Any
    group: Any  # that lists it, which a link may place in another file than its data
    linked: list[Path]  # the files that hold its data


def _name_in(file: Any, source: Path, ndim: int) -> str:
    import h5py

    path = file_of(source)
    if isinstance(file.get(name := source.relative_to(path).as_posix()), h5py.Dataset):
        return name
    if source != path and isinstance(link := file.get(name, getlink=True), h5py.ExternalLink):
        raise InputError(f"{source} is a link into {link.filename}, which is missing or lacks {link.path}")
    names = list({item: name for name in _names(file) if getattr(item := file.get(name), "ndim", 0) == ndim}.values())
    if source != path or len(names) != 1:
        raise InputError(
            f"name a dataset of {path}, as in {path.name}/{names[0] if names else 'exchange/data'}; "
            f"its {ndim}D ones: {', '.join(names[:20]) or 'none'}"
        )
    return names[0]


def open_dataset(source: Path, files: ExitStack, ndim: int) -> Opened:
    """The dataset that `source` names, or the file's only one of `ndim` axes."""
    import h5py
    import hdf5plugin  # noqa: F401  (it registers LZ4, bitshuffle, Blosc and other filters)

    file = files.enter_context(h5py.File(file_of(source), "r"))
    name, access = _name_in(file, source, ndim), h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    if file[name].external:  # raw data lie beside the file, wherever the program was started
        access.set_efile_prefix(b"${ORIGIN}")
    dataset = h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access), readonly=True)
    home = Path(dataset.file.filename)
    if dataset.is_virtual:
        linked = _virtual_sources(dataset, home)
    elif dataset.external:
        linked = _raw_files(dataset, home)
    else:
        linked = []
        _require_chunks(source, dataset)
    return Opened(dataset, file[name.rpartition("/")[0] or "/"], [home, *linked])


def _require_chunks(source: Path, dataset: Any) -> None:
    if not dataset.id.get_storage_size():
        raise InputError(f"{source} is empty: its data were never written")
    if dataset.chunks:
        chunks = math.prod(-(-length // step) for length, step in zip(dataset.shape, dataset.chunks, strict=True))
        if (lost := chunks - dataset.id.get_num_chunks()) > 0:
            raise InputError(f"{source} is not whole: {lost} of its {chunks} chunks were never written")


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


def stated_roles(group: Any, count: int) -> np.ndarray | None:
    """From the image_key in the images' group, or else from the first of their length in the file."""
    if (keys := group.get("image_key")) is None:
        named = (group.file.get(name) for name in _names(group.file) if Path(name).name == "image_key")
        if (keys := next((each for each in named if getattr(each, "shape", None) == (count,)), None)) is None:
            return None
    if keys.size != count:
        raise InputError(f"{group.file.filename} has {keys.size} values of image_key for {count} images")
    roles = np.ravel(keys[()])
    control = keys.parent.get("image_key_control")  # where -1 marks the views that are taken again for alignment
    if control is not None and control.size == count:
        roles = np.where(np.ravel(control[()]) < 0, Role.UNUSED, roles)
    return roles
