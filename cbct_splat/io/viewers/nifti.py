"""A NIfTI-1 file."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from cbct_splat.io.viewers.values import label, slices
from cbct_splat.result import Result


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
    header["descrip"] = label(result)
    with path.open("wb") as file:
        header.write_to(file)
        file.writelines(plane.tobytes() for plane in slices(result))
