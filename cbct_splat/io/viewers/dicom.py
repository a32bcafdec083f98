"""A DICOM CT series. Our (x, y, z) are its patient axes (LPS)."""

from __future__ import annotations

import math
import re
import secrets
from datetime import datetime
from io import BytesIO
from pathlib import Path

import numpy as np

from cbct_splat import __version__
from cbct_splat.io.viewers.values import display_range, label, scan_name, slices
from cbct_splat.result import Result

MOST_TEXT_BYTES = 64


def write_dicom(result: Result, folder: Path) -> None:
    """Metal is far beyond 16 bits of HU, so the rescale slope grows until the largest value fits."""
    from pydicom import Dataset, FileMetaDataset, uid
    from pydicom.valuerep import format_number_as_ds as decimal

    grid, now, ends = result.grid, datetime.now(), np.array([(each.min(), each.max()) for each in slices(result)])
    intercept = min(math.floor(ends.min()), -1024)
    slope = max(math.ceil((float(ends.max()) - intercept) / 65535), 1)
    black, white = display_range(result)
    name = re.sub(r"[\\^=]", "_", scan_name(result, MOST_TEXT_BYTES - 1)) or "Sample"  # those part a value in DICOM
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    unknown = "PatientBirthDate PatientSex ReferringPhysicianName AccessionNumber"
    unknown += " PositionReferenceIndicator KVP PatientPosition Laterality"
    for keyword, value in {
        **dict.fromkeys(unknown.split()),
        **{name: uid.generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        "SpecificCharacterSet": "ISO_IR 192",  # UTF-8
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "PatientName": f"{name}^",
        "PatientID": f"{now:%Y%m%d%H%M%S}-{secrets.token_hex(3)}",
        "StudyDate": f"{now:%Y%m%d}",
        "StudyTime": f"{now:%H%M%S}",
        "StudyDescription": name,
        "StudyID": "1",
        "SeriesNumber": 1,
        "AcquisitionNumber": 1,
        "SeriesDescription": label(result),
        "Manufacturer": "cbct-splat",
        "SoftwareVersions": __version__,
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [decimal(grid.voxel_mm)] * 2,
        "SliceThickness": decimal(grid.voxel_mm),
        "RescaleIntercept": intercept,
        "RescaleSlope": slope,
        "RescaleType": "HU",
        "WindowCenter": round((black + white) / 2),
        "WindowWidth": math.ceil(white - black),
    }.items():
        setattr(image, keyword, value)
    folder.mkdir()
    digits = max(len(str(grid.shape[0])), 5)
    for index, plane in enumerate(slices(result)):
        position = grid.origin_mm + np.array([0, 0, index * grid.voxel_mm])
        image.InstanceNumber, image.ImagePositionPatient = index + 1, [decimal(each) for each in position.tolist()]
        image.set_pixel_data(
            np.rint((plane - intercept) / slope).astype(np.uint16), "MONOCHROME2", 16
        )  # gives it a new UID
        image.save_as(encoded := BytesIO(), enforce_file_format=True)  # pydicom would hide a full disk
        (folder / f"{index + 1:0{digits}}.dcm").write_bytes(encoded.getvalue())
