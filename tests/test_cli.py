import json
import subprocess
import sys

import numpy as np
import pytest
import vendors
from matplotlib.image import imread
from scenes import circle, psnr

import cbct_splat as cs


@pytest.fixture
def scan_file(tmp_path, command):
    command("simulate", "teeth", "--size", 24, "-o", tmp_path / "teeth.npz")
    return tmp_path / "teeth.npz"


def test_help_loads_nothing_heavy():
    code = "import sys, cbct_splat.cli; print({'numpy', 'numba', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_demo_draws_its_picture_and_can_be_run_again(tmp_path, command):
    for scanner in ([], ["--ideal"]):
        printed = command("demo", "-o", tmp_path, "--size", 24, *scanner)
    assert "left" in printed and imread(tmp_path / "demo.png").std() > 0.1
    assert cs.load(tmp_path).volume.shape == (24, 24, 24)


def test_a_scanners_folder_becomes_files_for_the_viewer(tmp_path, command):
    simulation = cs.simulate("teeth", 36, geometry=circle(90, axis_offset_mm=2))
    vendors.bruker(tmp_path, simulation.scan, 4)
    printed = command(
        "reconstruct",
        tmp_path,
        "-o",
        tmp_path / "out",
        "--voxel-mm",
        50 / 36,
        "--shape",
        36,
        36,
        36,
        "--format",
        "nifti",
        "--format",
        "dicom",
    )
    assert "axis_shift_px 2.7" in printed
    assert {entry.name for entry in (tmp_path / "out").iterdir()} == {
        "volume.npy",
        "volume.nii",
        "dicom",
        "model.npz",
        "calibration.json",
        "result.json",
        "report.html",
    }
    assert psnr(np.load(tmp_path / "out/volume.npy"), simulation) > 35


def test_options_reach_the_reconstruction(tmp_path, command, scan_file):
    flags = "--preset fast --energy-kev 70 --kvp 100 --filter Al:0.5 --filter Cu:0.1 --material Ti"
    flags += " --bin 2 --every 2 --axis-shift-px 0.5"
    command("reconstruct", scan_file, "-o", tmp_path / "out", "--backend", "cpu", *flags.split())
    scan = cs.read_scan(scan_file, 2, 2, kvp=100, filters_mm={"Al": 0.5, "Cu": 0.1})
    wanted = cs.reconstruct(
        scan,
        backend="cpu",
        preset="fast",
        energy_kev=70,
        materials=["Ti"],
        preparation=cs.Preparation(axis_shift_px=0.5),
    )
    np.testing.assert_array_equal(cs.load(tmp_path / "out").volume, wanted.volume)


def test_a_result_is_not_overwritten_unless_asked(tmp_path, command, scan_file):
    arguments = "reconstruct", scan_file, "-o", tmp_path / "out", "--method"
    command(*arguments, "fdk")
    assert "--overwrite" in command(*arguments, "li", fails=True)
    assert "exists already" in command("demo", "-o", tmp_path / "out", fails=True)
    command(*arguments, "li", "--overwrite")
    assert cs.load(tmp_path / "out").info["method"] == "li"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--filter Al", "such as Al:0.5"),
        ("--filter Al:1", "--kvp"),
        ("--material Kryptonite", "cannot read the material"),
        ("--voxel-mm 64 --shape 64 64 64", "inside the volume"),
    ],
)
def test_slips_end_in_one_plain_message_and_write_nothing(tmp_path, command, scan_file, flags, cause):
    assert cause in command("reconstruct", scan_file, "-o", tmp_path / "out", *flags.split(), fails=True)
    assert not (tmp_path / "out").exists()


def test_compare_scores_against_the_truth_or_else_measures_roughness(tmp_path, command, scan_file):
    cs.write_scan(tmp_path / "bare.npz", cs.read_scan(scan_file))
    for scan, figure, best in ((scan_file, "psnr", max), (tmp_path / "bare.npz", "rough_hu", min)):
        assert figure in command("compare", scan, "-o", tmp_path / figure)
        table = json.loads((tmp_path / figure / "compare.json").read_text())
        assert (
            list(table) == ["fdk", "li", "nmar", "splat"]
            and best(table, key=lambda name: table[name][figure]) == "splat"
        )
        assert imread(tmp_path / figure / "compare.png").std() > 0.1


def test_info_says_what_was_understood_assumed_and_estimated(tmp_path, command, lung):
    vendors.waygate(tmp_path, lung.scan, 360 / len(lung.scan.geometry))
    (tmp_path / "scan_410.pca").write_text((tmp_path / "scan_410.pca").read_text().replace("0.5 mm Al", "Unknown"))
    printed = command("info", tmp_path)
    assert all(
        part in printed for part in ("Waygate", "'Unknown' gives no material", "circular, 360.0 degrees", "air_level")
    )


def test_init_writes_a_template_that_works_once_filled_in(tmp_path, command, lung):
    vendors.nikon(tmp_path, lung.scan, 1)
    command("init", tmp_path)
    assert "exists already" in command("init", tmp_path, fails=True)
    assert "source_origin_mm" in command("info", tmp_path, fails=True)
    text = (tmp_path / "scan.toml").read_text()
    for key, value in {"source_origin_mm": 200, "source_detector_mm": 500, "pixel_mm": 1.8, "kvp": 90}.items():
        text = text.replace(f"\n{key} = 0", f"\n{key} = {value}")
    (tmp_path / "scan.toml").write_text(text)
    np.testing.assert_allclose(
        cs.read_scan(tmp_path).projections[:, 40, 40], lung.scan.projections[:, 40, 40], atol=0.02
    )


def test_the_check_compares_cuda_with_the_cpu(cuda_on_host, command):
    printed = command("info", "--check")
    assert "cuda against cpu" in printed and printed.count(" ok ") == 28


def test_no_prepare_bins_a_dead_pixel_as_it_is(tmp_path, command, simulated):
    scan = simulated("teeth", 16).scan
    scan = scan.with_projections(np.where(np.arange(32 * 32).reshape(32, 32) == 500, 9, scan.projections))
    cs.write_scan(path := tmp_path / "scan.npz", scan)
    wanted = cs.reconstruct(scan.binned(2), method="fdk", preparation=False).volume
    for name, flags in (("raw", ["--no-prepare"]), ("mended", [])):
        command("reconstruct", path, "-o", tmp_path / name, "--bin", 2, "--method", "fdk", "--no-report", *flags)
    np.testing.assert_allclose(np.load(tmp_path / "raw/volume.npy"), wanted, atol=1e-6)
    assert cs.load(tmp_path / "mended").info["scan"]["bad pixels mended before binning"] == "1"
