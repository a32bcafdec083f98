"""Volumes for other programs. Each is written a little at a time."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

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
