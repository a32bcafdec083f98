"""Each format is read back by another library than wrote it, or by the field's usual one."""

import json

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
import zarr

import cbct_splat as cs
from cbct_splat.io.scan_name import without_folders
from cbct_splat.io.staging import files_in
from cbct_splat.io.viewers import WRITERS, check_shape

SHAPES = [(1, 1, 1), (1, 7, 9), (3, 5, 7), (4, 4, 4), (5, 3, 4), (5, 7, 3), (5, 7, 1), (2, 1, 5), (2, 1, 33000)]


def write_all(result, folder):
    for name, write in WRITERS.values():
        write(result, folder / name)


def by_itk(path):
    paths = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else str(path)
    image = SimpleITK.ReadImage(paths)
    assert image.GetNumberOfComponentsPerPixel() == 1
    return SimpleITK.GetArrayFromImage(image)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_shape_comes_back_as_grey_slices(tmp_path, rng, shape):
    result = cs.Result(0.05 * rng.random(shape, np.float32), cs.Grid(shape, 0.0037), 60)
    write_all(result, tmp_path)
    wanted = result.hounsfield()
    np.testing.assert_array_equal(by_itk(tmp_path / "volume.tif").reshape(-1, *shape[1:]), wanted)
    np.testing.assert_allclose(by_itk(tmp_path / "dicom").reshape(shape), wanted, atol=0.501)  # ITK drops a side of 1
    assert pydicom.dcmread(tmp_path / "dicom/00001.dcm").pixel_array.shape == shape[1:]
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "volume.ome.zarr", mode="r")["0"][:], wanted)
    nifti = nibabel.load(tmp_path / "volume.nii")
    np.testing.assert_array_equal(nifti.get_fdata().T, wanted)
    assert nifti.header.get_zooms() == pytest.approx([0.0037] * 3)
    with tifffile.TiffFile(tmp_path / "volume.tif") as tiff:
        assert (tiff.imagej_metadata.get("slices", 1), tiff.pages.first.shape) == (shape[0], shape[1:])


def test_a_slice_past_a_formats_limit_is_refused():
    check_shape((1, 2, 70000), ["tiff", "nifti", "zarr"])
    with pytest.raises(cs.InputError, match="too large for --format dicom"):
        check_shape((1, 2, 70000), ["dicom"])


@pytest.mark.parametrize(("bulk", "pin"), [(0.002, 0.002), (0.02, 5), (0.9, 5)], ids=["foam", "tissue", "steel"])
def test_the_bulk_opens_in_mid_grey(tmp_path, bulk, pin):
    volume = np.pad(np.full((12, 12, 12), bulk, np.float32), 4)
    volume[9, 9, 9] = pin
    result = cs.Result(volume, cs.Grid(volume.shape, 1), 60)
    write_all(result, tmp_path)
    with tifffile.TiffFile(tmp_path / "volume.tif") as tiff:
        imagej = tiff.imagej_metadata
    nifti, dicom = nibabel.load(tmp_path / "volume.nii").header, pydicom.dcmread(tmp_path / "dicom/00001.dcm")
    omero = json.loads((tmp_path / "volume.ome.zarr/.zattrs").read_text())["omero"]["channels"][0]["window"]
    for black, white in (
        (imagej["min"], imagej["max"]),
        (nifti["cal_min"], nifti["cal_max"]),
        (omero["start"], omero["end"]),
        (dicom.WindowCenter - dicom.WindowWidth / 2, dicom.WindowCenter + dicom.WindowWidth / 2),
    ):
        assert black == pytest.approx(-1000, abs=1)
        assert 0.25 < (result.hounsfield()[6, 6, 6] - black) / (white - black) < 0.6


def test_outputs_hold_the_scans_name_and_none_of_its_folders(tmp_path, command, simulated):
    name = "Zähne\\^ 臼歯 " + "é" * 40
    cs.write_scan(scan := tmp_path / "Doe_Jane" / f"{name}.npz", simulated("teeth", 16))
    formats = [word for kind in WRITERS for word in ("--format", kind)]
    command("reconstruct", scan, "-o", out := tmp_path / "out", "--method", "fdk", *formats)
    for file in files_in(out):
        assert b"Doe_Jane" not in (out / file).read_bytes().replace(b"\0", b"")
    assert cs.load(out).info["scan"]["name"] == scan.name
    with tifffile.TiffFile(out / "volume.tif") as tiff:
        assert tiff.imagej_metadata["Info"].startswith(name)
    assert zarr.open_group(out / "volume.ome.zarr", mode="r").attrs["multiscales"][0]["name"].startswith(name)
    assert nibabel.load(out / "volume.nii").header["descrip"].item().decode().startswith(name[:20])
    assert pydicom.dcmread(out / "dicom/00001.dcm").PatientName.family_name.startswith("Zähne__ 臼歯 é")


@pytest.mark.parametrize("path", ["1/molar", "1/molar/scan.toml", "../{here}/1/molar", "{whole}/1/molar"])
def test_the_folders_go_from_warnings_too(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    path = path.format(here=tmp_path.name, whole=tmp_path)
    warning = f"Warning: {path.removesuffix('/scan.toml')}/v1.tif and {tmp_path}/flat.tif are not in 1/mm"
    assert without_folders({"scan": {"path": path}, "warnings": [warning]}) == {
        "scan": {"name": "molar"},
        "warnings": ["Warning: molar/v1.tif and flat.tif are not in 1/mm"],
    }


def test_the_folders_go_from_the_images_beside_a_named_log():
    info = {"scan": {"path": "Doe/molar/a_.log"}, "warnings": ["Warning: Doe/molar/a_01.tif is blank"]}
    assert without_folders(info)["warnings"] == ["Warning: a_01.tif is blank"]
