"""Volumes for other programs: ImageJ TIFF, NIfTI, OME-Zarr and a DICOM CT series. Each is written a little at a time.

Values are Hounsfield units, or 1/mm where the scan had no spectrum. Our (x, y, z) are DICOM's patient axes (LPS).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat import __version__
from cbct_splat.result import Result

ZARR_CHUNK = (64, 128, 128)


def _label(result: Result) -> str:
    if result.energy_kev is not None:
        return f"HU at {result.energy_kev:.1f} keV"
    return "relative attenuation" if result.calibration else "attenuation in 1/mm"


def _values(result: Result) -> np.ndarray:
    return result.volume if result.energy_kev is None else result.hounsfield()


def _slices(result: Result) -> Iterator[np.ndarray]:
    return (plane for slab in result.slabs() for plane in _values(slab))


def write_tiff(result: Result, path: Path) -> None:
    import tifffile

    shape, voxel = result.grid.shape, result.grid.voxel_mm
    metadata = {"axes": "ZYX", "spacing": voxel, "unit": "mm", "Info": _label(result)}
    layout = {"shape": shape, "dtype": np.float32, "truncate": 4 * math.prod(shape) > 2**32 - 2**25}
    tifffile.imwrite(path, _slices(result), imagej=True, resolution=(1 / voxel, 1 / voxel), metadata=metadata, **layout)  # type: ignore[arg-type]


def write_nifti(result: Result, path: Path) -> None:
    import nibabel

    header, affine = nibabel.Nifti1Header(), np.diag([result.grid.voxel_mm] * 3 + [1.0])
    affine[:3, 3] = result.grid.origin_mm
    affine[:2] *= -1  # NIfTI's axes are RAS
    header.set_data_dtype(np.float32)
    header.set_data_shape(result.grid.shape[::-1])
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm")
    header["descrip"] = _label(result)
    with path.open("wb") as file:
        header.write_to(file)
        file.writelines(plane.tobytes() for plane in _slices(result))


def write_zarr(result: Result, folder: Path) -> None:
    """OME-Zarr 0.4, with each level half as fine as the one before, until one fits in a chunk or so."""
    import zarr

    group, grid, datasets = zarr.create_group(folder, zarr_format=2), result.grid, list[dict[str, Any]]()
    finer: Any = None
    while finer is None or max(finer.shape) > 2 * ZARR_CHUNK[1]:
        keys: Any = {"name": "v2", "separator": "/"}
        level = group.create_array(
            str(len(datasets)), shape=grid.shape, chunks=ZARR_CHUNK, dtype="<f4", chunk_key_encoding=keys
        )
        for corner in product(*(range(0, *each) for each in zip(grid.shape, ZARR_CHUNK, strict=True))):
            runs = tuple(slice(start, start + size) for start, size in zip(corner, ZARR_CHUNK, strict=True))
            doubled = tuple(slice(2 * run.start, 2 * run.stop) for run in runs)
            level[runs] = _values(result.part(*runs)) if finer is None else _halved(finer[doubled])
        origin = result.grid.origin_mm[::-1] + (grid.voxel_mm - result.grid.voxel_mm) / 2
        placing = [
            {"type": "scale", "scale": [grid.voxel_mm] * 3},
            {"type": "translation", "translation": origin.tolist()},
        ]
        datasets.append({"path": level.basename, "coordinateTransformations": placing})
        finer, grid = level, grid.coarsened(2)
    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    group.attrs["multiscales"] = [{"version": "0.4", "name": _label(result), "axes": axes, "datasets": datasets}]


def _halved(block: np.ndarray) -> np.ndarray:
    block = np.pad(block, [(0, length % 2) for length in block.shape], "edge")
    block = block[::2] + block[1::2]
    block = block[:, ::2] + block[:, 1::2]
    return (block[..., ::2] + block[..., 1::2]) / 8


def write_dicom(result: Result, folder: Path) -> None:
    """Metal is far beyond 16 bits of HU, so the rescale slope grows until the largest value fits."""
    from pydicom import Dataset, FileMetaDataset, uid
    from pydicom.valuerep import format_number_as_ds as decimal

    grid, now, ends = result.grid, datetime.now(), np.array([(each.min(), each.max()) for each in _slices(result)])
    intercept = min(math.floor(ends.min()), -1024)
    slope = max(math.ceil((float(ends.max()) - intercept) / 65535), 1)
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    unknown = "PatientBirthDate PatientSex ReferringPhysicianName AccessionNumber"
    unknown += " PositionReferenceIndicator KVP PatientPosition Laterality"
    for keyword, value in {
        **dict.fromkeys(unknown.split()),
        **{name: uid.generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "PatientName": "Sample^",
        "PatientID": f"{now:%Y%m%d%H%M%S}",
        "StudyDate": f"{now:%Y%m%d}",
        "StudyTime": f"{now:%H%M%S}",
        "StudyID": "1",
        "SeriesNumber": 1,
        "AcquisitionNumber": 1,
        "SeriesDescription": _label(result),
        "Manufacturer": "cbct-splat",
        "SoftwareVersions": __version__,
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [decimal(grid.voxel_mm)] * 2,
        "SliceThickness": decimal(grid.voxel_mm),
        "RescaleIntercept": intercept,
        "RescaleSlope": slope,
        "RescaleType": "HU",
        "WindowCenter": 300,
        "WindowWidth": 2600,
    }.items():
        setattr(image, keyword, value)
    folder.mkdir()
    for index, plane in enumerate(_slices(result)):
        position = grid.origin_mm + np.array([0, 0, index * grid.voxel_mm])
        image.InstanceNumber, image.ImagePositionPatient = index + 1, [decimal(each) for each in position.tolist()]
        image.set_pixel_data(
            np.rint((plane - intercept) / slope).astype(np.uint16), "MONOCHROME2", 16
        )  # gives it a new UID
        image.save_as(folder / f"{index + 1:05}.dcm", enforce_file_format=True)


# The name of each format's file or folder in a result, and its writer.
WRITERS: dict[str, tuple[str, Callable[[Result, Path], None]]] = {
    "tiff": ("volume.tif", write_tiff),
    "nifti": ("volume.nii", write_nifti),
    "zarr": ("volume.ome.zarr", write_zarr),
    "dicom": ("dicom", write_dicom),
}
