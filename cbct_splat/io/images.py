"""Stacks of detector images that stay on disk until a view is asked for: TIFF, .npy and HDF5."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.disk.views import fetch
from cbct_splat.errors import InputError, NoImagesError

TIFF, HDF5 = (".tif", ".tiff"), (".h5", ".hdf5", ".hdf", ".nxs")


def natural_order(path: Path) -> list[Any]:
    """Sorts view_2 before view_10."""
    return [int(part) if k % 2 else part.lower() for k, part in enumerate(re.split(r"(\d+)", path.name))]


def numbered_files(folder: Path, prefix: str, first: int, count: int) -> list[Path]:
    """The TIFFs named prefix + number, `count` of them from `first` on."""
    pattern = re.compile(re.escape(prefix) + r"(\d+)\.tiff?", re.IGNORECASE)
    found = {int(match[1]): entry for entry in folder.iterdir() if (match := pattern.fullmatch(entry.name))}
    if not found:
        raise NoImagesError(f"{folder} holds none of the {count} images, which are named {prefix}<number>.tif")
    sample = next(iter(found.values()))
    for number in range(first, first + count):
        if number not in found:
            raise InputError(
                f"the image {folder / prefix}{number:0{len(sample.stem) - len(prefix)}}{sample.suffix} is missing"
            )
    return [found[number] for number in range(first, first + count)]


def refuse_gaps(paths: Sequence[Path]) -> None:
    """If the files count up by one, none may be left out."""
    matches = [match for path in paths if (match := re.fullmatch(r"(.*?)(\d+)(\D*)", path.name))]
    if len(matches) == len(paths) > 3 and len({(match[1], match[3]) for match in matches}) == 1:
        steps = np.diff([float(match[2]) for match in matches])
        if np.median(steps) == 1 and steps.max() > 1:
            head, digits, tail = matches[int(np.argmax(steps > 1))].groups()
            raise InputError(f"the image {paths[0].parent / head}{int(digits) + 1:0{len(digits)}}{tail} is missing")


@contextmanager
def _naming(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each codec has errors of its own
        raise InputError(f"cannot read the image {name}, which may be missing or cut short: {error}") from error


@dataclass(frozen=True)
class Stack:
    count: int
    shape: tuple[int, ...]
    name: Callable[[int], str]
    load: Callable[[int, tuple[int, ...]], np.ndarray]

    def read(self, index: int) -> np.ndarray:
        with _naming(self.name(index)):
            return self.load(index, self.shape).astype(np.float32, copy=False)


def file_of(source: Path) -> Path:
    """The file itself, where `source` names a dataset inside one."""
    return next((parent for parent in source.parents if parent.suffix.lower() in HDF5 and not parent.is_dir()), source)


def _open(source: Path, files: ExitStack) -> tuple[tuple[int, ...], Callable[[Any], np.ndarray]]:
    """A file's shape, and a function that reads one image of it, or with `...` all of it."""
    if (inside := file_of(source)).suffix.lower() in HDF5:
        import h5py

        file, names = files.enter_context(h5py.File(inside, "r")), list[str]()
        if source == inside:
            file.visititems(lambda name, item: names.append(name) if getattr(item, "ndim", 0) == 3 else None)
            if len(names) != 1:
                raise InputError(
                    f"name the dataset, as in {inside.name}/exchange/data; 3D ones: {', '.join(names) or 'none'}"
                )
        array = file[names[0] if names else source.relative_to(inside).as_posix()]
    elif source.suffix.lower() == ".npy":
        array = np.load(source, mmap_mode="r", allow_pickle=False)
    elif source.suffix.lower() in TIFF:
        import tifffile

        tiff, lock = files.enter_context(tifffile.TiffFile(source)), threading.RLock()
        pages, first = list(tiff.pages), tiff.pages.first
        if first.samplesperpixel > 1:
            raise InputError(f"{source} is a colour image: projections have one value a pixel")
        if len(pages) > 1 and pages[1].shape == first.shape:
            tiff.filehandle.set_lock(True)
            return (len(pages), *first.shape), lambda index: pages[index].asarray(lock=lock)
        if tiff.series[0].ndim < 3:
            return first.shape, lambda index: first.asarray()
        array = tifffile.memmap(source, mode="r")  # ImageJ lists only the first page of a large stack
    else:
        raise InputError(f"{source} is not a TIFF, .npy or HDF5 file")
    return array.shape, lambda index: fetch(array, index)


def open_stack(sources: Sequence[Path], files: ExitStack) -> Stack:
    """One file with any number of images, or one image in each of many files. `files` closes what stays open."""
    with _naming(sources[0]):
        shape, read = _open(sources[0], files)
    if len(shape) == 3 and len(sources) == 1:
        return Stack(shape[0], shape[1:], lambda index: f"{index} of {sources[0]}", lambda index, _: read(index))
    if len(shape) != 2:
        raise InputError(
            f"{sources[0]} has the shape {shape}: expected one image of (rows, columns), or a single stack"
        )

    def load(index: int, wanted: tuple[int, ...]) -> np.ndarray:
        with ExitStack() as own:
            found, read = _open(sources[index], own)
            if found != wanted:
                raise InputError(
                    f"the image {sources[index]} has the shape {found}, but {sources[0].name} has {wanted}"
                )
            return read(...)

    return Stack(len(sources), shape, lambda index: str(sources[index]), load)
