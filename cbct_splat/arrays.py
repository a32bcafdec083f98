"""What lets one piece of code serve NumPy and CuPy arrays alike."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import numpy as np

from cbct_splat.errors import InputError

type Array = Any  # a NumPy or a CuPy array


def namespace(array: Array) -> Any:
    """`cupy` for a CuPy array, `numpy` for anything else."""
    cupy = sys.modules.get("cupy")
    return cupy.get_array_module(array) if cupy else np


def filters(array: Array) -> Any:
    """The `ndimage` module for the array's device."""
    return import_module("scipy" if namespace(array) is np else "cupyx.scipy").ndimage


def to_host(array: Array) -> np.ndarray:
    """`array` in host memory."""
    xp = namespace(array)
    return np.asarray(array) if xp is np else xp.asnumpy(array)


def padded(array: Array, *borders: tuple[int, int]) -> Array:
    """A contiguous float32 copy, with so many zeros (before, after) along each of its last axes."""
    around = [(0, 0)] * (array.ndim - len(borders)) + list(borders)
    axes = [(before, before + length, after) for (before, after), length in zip(around, array.shape, strict=True)]
    out = namespace(array).zeros([stop + after for _, stop, after in axes], np.float32)
    out[tuple(slice(start, stop) for start, stop, _ in axes)] = array
    return out


def bounding_box(mask: Array) -> tuple[slice, ...]:
    """The runs of a volume's axes that hold all of `mask`, or none if it is empty."""
    reached = [np.flatnonzero(to_host(mask.any(axis=axes))) for axes in ((1, 2), (0, 2), (0, 1))]
    return tuple(slice(int(each[0]), int(each[-1]) + 1) for each in reached if len(each))


def require_finite(volume: Array) -> Array:
    """The last guard: a volume with NaN in it is never handed on."""
    if not namespace(volume).isfinite(volume).all():
        raise InputError(
            "the reconstruction left the range of float32: check the geometry's units and the scan's values"
        )
    return volume


def finite_numbers(name: str, values: Any) -> np.ndarray:
    """A read-only float64 copy of a small array that the user gave."""
    try:
        numbers = np.array(to_host(values), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if not np.isfinite(numbers).all():
        raise InputError(f"{name} must be finite, and holds NaN or infinity")
    numbers.flags.writeable = False
    return numbers
