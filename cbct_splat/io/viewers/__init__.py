"""Volumes for other programs. Each is written a little at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from cbct_splat.errors import InputError
from cbct_splat.io.viewers.dicom import write_dicom
from cbct_splat.io.viewers.nifti import write_nifti
from cbct_splat.io.viewers.ome_zarr import write_zarr
from cbct_splat.io.viewers.tiff import write_tiff
from cbct_splat.result import Result

# The name of each format's file or folder in a result, and its writer.
WRITERS: dict[str, tuple[str, Callable[[Result, Path], None]]] = {
    "tiff": ("volume.tif", write_tiff),
    "nifti": ("volume.nii", write_nifti),
    "zarr": ("volume.ome.zarr", write_zarr),
    "dicom": ("dicom", write_dicom),
}
# The longest side and the most voxels of a slice: these formats count sides in 16 or 32 bits, and bytes in 32.
_SLICE_LIMITS = {"dicom": (2**16 - 1, 2**31 - 1), "tiff": (2**32 - 1, 2**30 - 1)}


def check_shape(shape: tuple[int, ...], formats: Iterable[str]) -> None:
    """Fail now, not after the work, if one of those formats cannot hold the volume."""
    _, rows, columns = shape
    for name in set(formats) & set(_SLICE_LIMITS):
        side, voxels = _SLICE_LIMITS[name]
        if max(rows, columns) > side or rows * columns > voxels:
            raise InputError(
                f"a slice of {rows} x {columns} voxels is too large for --format {name}: choose zarr or nifti"
            )
