"""From files to one stack, whatever their format: TIFF, .npy or HDF5."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from cbct_splat.disk.views import fetch
from cbct_splat.errors import InputError
from cbct_splat.io.images import hdf5, tiff
from cbct_splat.io.images.order import MOST_EXPOSURES, series_starts
from cbct_splat.io.images.stack import Stack, joined, names_in, naming

SUFFIXES = (*tiff.SUFFIXES, ".npy", *hdf5.SUFFIXES)


def _of_array(source: Path, array: np.ndarray) -> Stack:
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"{source} has the shape {array.shape}: expected (rows, columns) or (views, rows, columns)")
    if array.ndim == 2:
        return Stack(1, array.shape, array.dtype, names_in(source, 1), lambda _: fetch(array, ...))
    return Stack(len(array), array.shape[1:], array.dtype, names_in(source, len(array)), lambda k: fetch(array, k))


def open_file(source: Path, files: ExitStack, is_one_of_many: bool = False) -> Stack:
    """The images in one file, or in a dataset inside one. `files` closes what stays open."""
    with naming(source):
        if hdf5.is_hdf5(source):
            dataset, group, linked = hdf5.open_dataset(source, files, 3)
            stack = _of_array(source, dataset)
            roles, fills = hdf5.stated_roles(group, stack.count), (0, dataset.fillvalue)
            stack = replace(stack, stated_roles=roles, fill_values=fills, linked=linked)
        elif source.suffix.lower() == ".npy":
            stack = _of_array(source, np.load(source, mmap_mode="r", allow_pickle=False))
        elif source.suffix.lower() in tiff.SUFFIXES:
            stack = tiff.open_tiff(source, files, is_one_of_many)
        else:
            raise InputError(f"{source} is not a TIFF, .npy or HDF5 file")
    if stack.dtype.kind not in "uif":
        raise InputError(f"{source} holds values of the type {stack.dtype}, which no detector gives")
    return stack


def _alike(stack: Stack, first: Stack) -> Stack:
    if stack.shape != first.shape:
        raise InputError(
            f"the image {stack.name(0)} has the shape {stack.shape}, but {first.name(0)} has {first.shape}"
        )
    if (stack.dtype.itemsize == 1) != (first.dtype.itemsize == 1):
        raise InputError(f"the image {stack.name(0)} is {stack.dtype}, but {first.name(0)} is {first.dtype}")
    return stack


def open_stack(sources: Sequence[Path], files: ExitStack) -> Stack:
    """One image in each of many files, or stacks end to end. `files` closes what stays open."""
    first = open_file(sources[0], files, len(sources) > 1)
    if len(sources) == 1:
        return first
    if first.count > MOST_EXPOSURES:
        return joined([first, *(_alike(open_file(source, files), first) for source in sources[1:])])

    def load(index: int) -> np.ndarray:
        with ExitStack() as own:
            if (single := open_file(sources[index], own, True)).count > 1:
                raise InputError(
                    f"{sources[index]} holds {single.count} images: "
                    f"projections are one image a file, or stacks of over {MOST_EXPOSURES}"
                )
            return _alike(single, first).load(0)

    return replace(
        first,
        count=len(sources),
        name=lambda index: str(sources[index]),
        load=load,
        stated_roles=None,
        seams=series_starts(sources),
    )
