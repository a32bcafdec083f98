"""Nothing of the user's is deleted or taken for ours, and an earlier result outlives a failure to replace it."""

import errno
import json
import os
import resource
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import tifffile

import cbct_splat as cs
from cbct_splat.errors import explained
from cbct_splat.io.manifest import without_outputs
from cbct_splat.io.result_folder import saving, write_volume
from cbct_splat.io.staging import PARTIAL, files_in, staged
from cbct_splat.io.viewers import WRITERS

FDK = "--method", "fdk", "--no-report"


def save(folder, slices, formats=(), overwrite=True):
    result = cs.Result(np.full((slices, 5, 6), slices / 100, np.float32), cs.Grid((slices, 5, 6), 1), 60)
    with saving(result, folder, overwrite) as scratch:
        for name, write in map(WRITERS.get, formats):
            write(result, scratch / name)


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


@pytest.fixture(scope="module")
def scan_file(tmp_path_factory, simulated):
    cs.write_scan(path := tmp_path_factory.mktemp("scan") / "teeth.npz", simulated("teeth", 16))
    return path


@pytest.mark.parametrize("name", ["volume.npy", "volume.tif", "dicom/mine.dcm", "result.json"])
def test_what_no_result_lists_is_never_replaced(tmp_path, command, scan_file, name):
    put(tmp_path / name, json.dumps({"format_version": 1, "files": ["raw", "volume.npy"]}))
    put(tmp_path / "raw/view.tif")
    before, formats = contents(tmp_path), ("--format", "dicom", "--format", "tiff")
    printed = command("reconstruct", scan_file, "-o", tmp_path, "--overwrite", *formats, *FDK, fails=True)
    assert "no earlier result lists it" in printed
    with pytest.raises(cs.InputError, match="no earlier result lists it"):
        save(tmp_path, 2, ["dicom", "tiff"])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("formats", [(), ("dicom", "zarr")])
@pytest.mark.parametrize("lists_each_file", [True, False])
def test_the_users_files_inside_our_folders_stay(tmp_path, formats, lists_each_file):
    save(tmp_path, 3, ["dicom", "zarr", "tiff"])
    if not lists_each_file:  # as version 0.1 wrote it
        manifest = json.loads((tmp_path / "result.json").read_text())
        put(tmp_path / "result.json", json.dumps({key: manifest[key] for key in {*manifest} - {"sizes", "checksums"}}))
    mine = {"dicom/00009.dcm", "dicom/notes/a.txt", "volume.ome.zarr/labels/0/0"}
    for name in mine:
        put(tmp_path / name)
    save(tmp_path, 2, formats)
    save(fresh := tmp_path.with_name(f"{tmp_path.name}-fresh"), 2, formats)
    assert set(files_in(tmp_path)) == mine | set(files_in(fresh))
    assert (tmp_path / "volume.ome.zarr/0").exists() == bool(formats)


def test_a_users_file_in_the_way_inside_our_folder_undoes_the_replacement(tmp_path):
    save(tmp_path, 2, ["dicom"])
    put(tmp_path / "dicom/00003.dcm")
    before = contents(tmp_path)
    with pytest.raises(cs.InputError, match=r"00003\.dcm exists already"):
        save(tmp_path, 3, ["dicom"])
    assert contents(tmp_path) == before


def test_a_stored_result_of_version_1_is_replaced(tmp_path):
    save(stored := shutil.copytree(Path(__file__).with_name("result_v1"), tmp_path / "result"), 2)
    assert files_in(stored) == ["expected.npz", "result.json", "volume.npy"]


def test_links_are_not_followed(tmp_path):
    save(out := tmp_path / "out", 2, ["dicom"])
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for name in ("dicom", "volume.npy"):
        (out / name).symlink_to((out / name).rename(elsewhere / name))
    (out / f"{PARTIAL}link").symlink_to(elsewhere)
    (out / "volume.tif").symlink_to(elsewhere / "nothing")
    before = contents(elsewhere)
    with pytest.raises(cs.InputError, match=r"volume\.tif exists already"):
        save(out, 3, ["tiff"])
    save(out, 3, ["dicom"])
    assert contents(elsewhere) == before and len(cs.load(out).volume) == len(files_in(out / "dicom")) == 3


@pytest.mark.parametrize("killed", [False, True])
def test_a_failure_at_any_move_leaves_the_earlier_result_whole(tmp_path, monkeypatch, killed):
    """A kill leaves the folder as it is at that moment, so a copy of it stands for one."""
    save(out := tmp_path / "out", 2, ["dicom", "tiff"])
    before, move = contents(out), Path.replace
    for fatal in count():
        moves, copy = count(), tmp_path / str(fatal)

        def failing(source, target, moves=moves, fatal=fatal, copy=copy):
            if next(moves) == fatal:
                shutil.copytree(out, copy)
                raise OSError(errno.EIO, "the share is gone")
            return move(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", failing)
            try:
                save(out, 3, ["dicom", "nifti"])
                break
            except OSError as error:
                assert error.errno == errno.EIO
        folder = copy if killed else out
        assert len(cs.load(folder).volume) == 2
        with pytest.raises(cs.InputError, match="--overwrite"):
            save(folder, 3, overwrite=False)
        assert contents(folder) == before
    assert fatal > 10 and len(cs.load(out).volume) == 3


def test_only_our_own_leftovers_are_cleared_away(tmp_path, command, scan_file):
    out, scratch = tmp_path / "out", tmp_path / "fast disk"
    mine = [put(out / f"{PARTIAL}mine/notes.txt"), put(scratch / "theirs/data.npz")]
    (out / ".cbct-splat").symlink_to(scratch)
    with staged(out, False) as running:
        put(running / "other.txt")
        killed = shutil.copytree(running.parent, out / f"{PARTIAL}killed")
        command("reconstruct", scan_file, "-o", out, "--fit-bin", 2, "--preset", "fast", "--no-report")
    assert all(map(Path.exists, [*mine, out / "other.txt"])) and not killed.exists()
    assert os.listdir(scratch) == ["theirs"]


def test_the_scan_is_not_replaced_even_under_a_listed_name(tmp_path, command, simulated):
    save(tmp_path, 2, ["tiff"])
    tifffile.imwrite(tmp_path / "volume.tif", simulated("teeth", 16).scan.projections)
    geometry = "source_origin_mm = 200\nsource_detector_mm = 500\npixel_mm = 4\narc_deg = 360"
    images = 'projections = "volume.tif"\nvalues = "line-integrals"'
    put(tmp_path / "scan.toml", f"[images]\n{images}\n[geometry]\n{geometry}")
    before = contents(tmp_path)
    assert "part of the scan" in command("reconstruct", tmp_path, "-o", tmp_path, "--overwrite", *FDK, fails=True)
    assert contents(tmp_path) == before


def test_outputs_are_told_from_views(tmp_path):
    views = [put(tmp_path / "view1.tif"), put(tmp_path / "raw/volume.tif")]
    for folder in (tmp_path, tmp_path / "out"):
        save(folder, 2, ["tiff"])
    assert set(without_outputs([*tmp_path.rglob("*.tif"), *tmp_path.rglob("*.npy")])) == set(views)


@pytest.mark.parametrize("output", [".", "out"])
def test_an_output_inside_the_scans_folder_is_not_read_as_views(tmp_path, command, simulated, output):
    for view, image in enumerate(simulated("teeth", 16).scan.projections):
        tifffile.imwrite(tmp_path / f"view{view:03}.tif", image)
    geometry = "source_origin_mm = 200\nsource_detector_mm = 500\npixel_mm = 4\narc_deg = 360"
    put(tmp_path / "scan.toml", f'[images]\nprojections = "**/*"\nvalues = "line-integrals"\n[geometry]\n{geometry}')
    before = cs.read_scan(tmp_path).projections
    for _ in range(2):
        command("reconstruct", tmp_path, "-o", tmp_path / output, "--overwrite", *FDK)
    np.testing.assert_array_equal(cs.read_scan(tmp_path).projections, before)


def test_compare_simulate_and_init_replace_only_their_own(tmp_path, command, scan_file):
    arguments = "compare", scan_file, "-o", tmp_path, "--overwrite", "--preset", "fast"
    mine = put(tmp_path / "fdk.npy")
    assert "no earlier result" in command(*arguments, fails=True)
    mine.unlink()
    for _ in range(2):
        command(*arguments)

    arguments = "simulate", "--size", 8, "--overwrite", "-o"
    cs.write_scan(tmp_path / "measured.npz", cs.read_scan(scan_file))
    assert "no earlier result" in command(*arguments, tmp_path / "measured.npz", fails=True)
    command(*arguments, shutil.copy(scan_file, tmp_path))
    assert cs.read_scan(tmp_path / scan_file.name).grid.shape == (8, 8, 8)

    put(tmp_path / "scan.toml")
    for _ in range(2):
        command("init", tmp_path, "--overwrite")
    assert (tmp_path / "scan.toml.1.bak").read_text() == "mine" != (tmp_path / "scan.toml").read_text()


@pytest.mark.parametrize("kind", [*WRITERS, "npy", "scan"])
def test_a_full_disk_is_named_in_every_format(tmp_path, rng, simulated, kind):
    result = cs.Result(rng.random((2, 64, 64), np.float32), cs.Grid((2, 64, 64), 1), 60)
    scan = simulated("teeth", 16).scan
    others = {
        "npy": lambda _, path: write_volume(result.volume, path),
        "scan": lambda _, path: cs.write_scan(path, scan),
    }
    write, limits = others.get(kind) or WRITERS[kind][1], resource.getrlimit(resource.RLIMIT_FSIZE)
    write(result, tmp_path / "whole")
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            write(result, tmp_path / "cut")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "the disk is full" in explained(failure.value)
