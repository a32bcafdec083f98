"""A NIfTI file: version 1, or 2 for a side that is too long for that."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from cbct_splat.io.viewers.values import display_range, slices, title
from cbct_splat.result import Result


def write_nifti(result: Result, path: Path) -> None:
    import nibabel

    header = nibabel.Nifti2Header() if max(result.grid.shape) > np.iinfo(np.int16).max else nibabel.Nifti1Header()
    affine = np.diag([result.grid.voxel_mm] * 3 + [1.0])
    affine[:3, 3] = result.grid.origin_mm
    affine[:2] *= -1  # NIfTI's axes are RAS
    header.set_data_dtype(np.float32)
    header.set_data_shape(result.grid.shape[::-1])
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm")
    header["descrip"] = title(result, header["descrip"].itemsize - 1).encode()
    header["cal_min"], header["cal_max"] = display_range(result)
    with path.open("wb") as file:
        header.write_to(file)
        file.writelines(plane.tobytes() for plane in slices(result))
