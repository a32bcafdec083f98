import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
import tifffile
import zarr
from scenes import block

import cbct_splat as cs
from cbct_splat.io.result_folder import saving
from cbct_splat.io.viewers import WRITERS

GRID = cs.Grid((20, 24, 28), 1.1, (1, -2, 0.5))
BALL, ROD, PORE = (5.4, -2.4, 0), (-6, 0, -5), (0, 4.8, 3)


@pytest.fixture(scope="module")
def result():
    return cs.reconstruct(cs.simulate(block("water", "Fe"), 28, grid=GRID).scan, preset="fast")


@pytest.fixture(autouse=True)
def thin_slabs(monkeypatch):
    monkeypatch.setattr("cbct_splat.result.SLAB_VOXELS", 2000)


def test_a_result_comes_back_whole(tmp_path, result):
    saved = result.at_energy(70)
    saved.save(tmp_path)
    loaded = cs.load(tmp_path)
    assert (loaded.grid, loaded.energy_kev, loaded.info) == (GRID, 70, result.info)
    np.testing.assert_array_equal(loaded.volume, np.load(tmp_path / "volume.npy"))
    np.testing.assert_array_equal(loaded.volume, result.attenuation(70))
    np.testing.assert_array_equal(loaded.attenuation(40), result.attenuation(40))
    np.testing.assert_array_equal(loaded.material(), result.material())
    np.testing.assert_array_equal(loaded.gaussians.factors_mm, result.gaussians.factors_mm)
    np.testing.assert_array_equal(loaded.history["loss"], result.history["loss"])


def test_an_earlier_result_is_replaced_only_when_asked_and_other_files_stay(tmp_path, result):
    result.save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    plain = cs.Result(np.ones(GRID.shape, np.float32), GRID)
    with pytest.raises(cs.InputError, match="exists already"):
        plain.save(tmp_path)
    assert cs.load(tmp_path).model
    plain.save(tmp_path, overwrite=True)
    assert {entry.name for entry in tmp_path.iterdir()} == {"notes.txt", "result.json", "volume.npy"}
    with pytest.raises(cs.InputError, match="no Gaussians"):
        _ = cs.load(tmp_path).gaussians


def test_a_failed_save_keeps_the_earlier_result(tmp_path, result):
    result.save(tmp_path)
    with pytest.raises(OSError, match="full"), saving(replace(result, volume=0 * result.volume), tmp_path, True):
        raise OSError("the disk is full")
    np.testing.assert_array_equal(cs.load(tmp_path).volume, result.volume)
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (
            "result.json",
            lambda data: json.dumps(json.loads(data) | {"format_version": 3}).encode(),
            "version 3.*upgrade",
        ),
        ("result.json", lambda data: data[:50], "cannot load"),
        ("volume.npy", lambda data: data[:-50], "cannot load"),
        ("model.npz", lambda data: data[:-50], "model.npz"),
        ("volume.npy", lambda data: data[:-4] + np.float32(0.5).tobytes(), "volume.npy has been damaged"),
    ],
)
def test_damaged_or_newer_results_are_refused(tmp_path, result, name, damage, cause):
    result.save(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(cs.InputError, match=cause):
        cs.load(tmp_path)


def test_a_large_volume_is_read_through_only_once_it_has_been_touched(tmp_path, result, monkeypatch):
    result.save(tmp_path)
    monkeypatch.setattr("cbct_splat.io.manifest.QUICK_BYTES", 0)
    with monkeypatch.context() as untouched:
        untouched.setattr("cbct_splat.io.manifest.file_crc32", pytest.fail)
        cs.load(tmp_path)
    os.utime(tmp_path / "volume.npy", (1, 1))
    cs.load(tmp_path)
    np.save(tmp_path / "volume.npy", 2 * result.volume)
    with pytest.raises(cs.InputError, match="damaged or changed"):
        cs.load(tmp_path)


def test_nan_is_neither_written_nor_loaded_from_a_result_without_checksums(tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("result_v1"), tmp_path / "result")
    result = cs.load(stored)
    result.volume[-1, 0, 0] = np.nan
    with pytest.raises(cs.InputError, match="NaN"):
        result.save(tmp_path / "copy")
    np.save(stored / "volume.npy", result.volume)
    with pytest.raises(cs.InputError, match="NaN"):
        cs.load(stored)


def written(kind, result, folder):
    name, write = WRITERS[kind]
    write(result, folder / name)
    path = str(folder / name)
    return SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(path) if kind == "dicom" else path)


@pytest.mark.parametrize("kind", ["nifti", "dicom"])
def test_a_viewer_finds_each_part_at_its_place_with_its_hu(tmp_path, result, kind):
    image = written(kind, result, tmp_path)
    np.testing.assert_allclose(image.GetSpacing(), 1.1, rtol=1e-6)
    np.testing.assert_allclose(image.GetDirection(), np.eye(3).ravel(), atol=1e-6)
    np.testing.assert_allclose(image.GetOrigin(), GRID.origin_mm, atol=1e-4)
    np.testing.assert_allclose(SimpleITK.GetArrayFromImage(image), result.hounsfield(), atol=1.01)
    ball, rod, pore, mirrored = (
        image[image.TransformPhysicalPointToIndex(point)] for point in (BALL, ROD, PORE, (0, -4.8, 3))
    )
    assert min(ball, rod) > 2**15 and pore < -800 and abs(mirrored) < 200


def test_imagej_gets_a_calibrated_stack(tmp_path, result):
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(written("tiff", result, tmp_path)), result.hounsfield())
    with tifffile.TiffFile(tmp_path / "volume.tif") as tiff:
        assert [tiff.imagej_metadata[key] for key in ("slices", "spacing", "unit")] == [20, 1.1, "mm"]
        assert tiff.pages.first.resolution == pytest.approx((1 / 1.1, 1 / 1.1))


def test_ome_zarr_has_the_values_their_places_and_a_pyramid(tmp_path, result, monkeypatch):
    monkeypatch.setattr("cbct_splat.io.viewers.ome_zarr.CHUNK", (8, 4, 16))
    WRITERS["zarr"][1](result, tmp_path / "volume.ome.zarr")
    group = zarr.open_group(tmp_path / "volume.ome.zarr", mode="r")
    (image,) = group.attrs["multiscales"]
    assert [group[level["path"]].shape for level in image["datasets"]] == [(20, 24, 28), (10, 12, 14), (5, 6, 7)]
    np.testing.assert_array_equal(group["0"][:], result.hounsfield())
    means = result.hounsfield().reshape(5, 4, 6, 4, 7, 4).mean(axis=(1, 3, 5))
    np.testing.assert_allclose(group["2"][:], means, rtol=1e-4, atol=0.01)
    scale, shift = image["datasets"][2]["coordinateTransformations"]
    assert scale["scale"] == [4.4] * 3 and shift["translation"] == pytest.approx(GRID.coarsened(4).origin_mm[::-1])
