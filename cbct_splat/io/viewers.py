"""Volumes for other programs: ImageJ TIFF, NIfTI and a DICOM CT series.

Values are Hounsfield units, or 1/mm where the scan had no spectrum. Our (x, y, z) are DICOM's patient axes (LPS).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import numpy as np

from cbct_splat import __version__
from cbct_splat.result import Result


def _values(result: Result) -> tuple[np.ndarray, str]:
    if result.energy_kev is None:
        return result.volume, "attenuation in 1/mm"
    return result.hounsfield(), f"HU at {result.energy_kev:.1f} keV"


def write_tiff(result: Result, path: Path) -> None:
    import tifffile

    (values, label), voxel = _values(result), result.grid.voxel_mm
    metadata = {"axes": "ZYX", "spacing": voxel, "unit": "mm", "Info": label}
    tifffile.imwrite(
        path,
        values,
        imagej=True,
        resolution=(1 / voxel, 1 / voxel),
        metadata=metadata,
        truncate=values.nbytes > 2**32 - 2**25,
    )


def write_nifti(result: Result, path: Path) -> None:
    import nibabel

    (values, label), affine = _values(result), np.diag([result.grid.voxel_mm] * 3 + [1.0])
    affine[:3, 3] = result.grid.origin_mm
    affine[:2] *= -1  # NIfTI's axes are RAS
    image = nibabel.Nifti1Image(values.T, affine)
    image.set_qform(affine, "scanner")
    image.set_sform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = label
    nibabel.save(image, path)


def write_dicom(result: Result, folder: Path) -> None:
    """Metal is far beyond 16 bits of HU, so the rescale slope grows until the largest value fits."""
    from pydicom import Dataset, FileMetaDataset, uid
    from pydicom.valuerep import format_number_as_ds as decimal

    values, grid, now = result.hounsfield(), result.grid, datetime.now()
    intercept = min(math.floor(values.min()), -1024)
    slope = max(math.ceil((float(values.max()) - intercept) / 65535), 1)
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
        "SeriesDescription": f"HU at {result.energy_kev:.1f} keV",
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
    for index, plane in enumerate(values):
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
    "dicom": ("dicom", write_dicom),
}
