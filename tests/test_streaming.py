"""A fit on binned data, and the pass at full resolution that goes through files."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scenes import block, circle, psnr, relative_error

import cbct_splat as cs
from cbct_splat.geometry.grid import resampled
from cbct_splat.preprocess import prepare

BINNED = cs.Settings.preset("fast", fit_binning=2)
GRID = cs.Grid((44, 37, 41), 1.1, (1, -1, 0.5))
RISE = np.outer(np.linspace(-15, 15, 100), [0, 0, 1] * 2 + [0] * 6)
GEOMETRIES = {
    "rolled": circle(detector_roll_deg=2, detector_offset_mm=(5, 9)),
    "sideways": circle(shape=(76, 80)).transposed(),
    "helix": cs.ConeBeam(circle(arc_deg=720).vectors + RISE, (80, 80)),
}


def stored(tmp_path, scan):
    np.save(tmp_path / "views.npy", scan.projections)
    return replace(scan, projections=np.load(tmp_path / "views.npy", mmap_mode="r"))


@pytest.mark.parametrize("name", GEOMETRIES)
def test_small_blocks_give_the_same_volume_as_one(name, monkeypatch):
    simulation = cs.simulate("lung", geometry=GEOMETRIES[name], grid=GRID)
    whole = cs.reconstruct(simulation.scan, settings=BINNED)
    monkeypatch.setattr("cbct_splat.runtime.stream.MOST_VOXELS", 16 * 41 * 10)
    blocks = cs.reconstruct(simulation.scan, settings=BINNED)
    np.testing.assert_allclose(blocks.volume, whole.volume, atol=1e-4 * whole.volume.max())
    assert psnr(blocks.volume, simulation) > psnr(resampled(*whole.coarse, GRID), simulation) + 2


def test_the_full_resolution_pass_brings_no_streaks_back_beside_very_dense_metal():
    simulation = cs.simulate(block("tissue", "W", 12), 64, spectrum=cs.Spectrum.tube(140, {"Al": 2, "Cu": 0.3}))
    result = cs.reconstruct(simulation.scan, settings=cs.Settings(fit_binning=2), materials=["W"])
    assert cs.score(result.volume, simulation)["near_hu"] < 300


def test_streamed_fdk_is_the_fdk_of_the_whole(tmp_path, lung, monkeypatch):
    whole = cs.fdk(lung.scan)
    monkeypatch.setattr("cbct_splat.runtime.stream.MOST_VOXELS", 16 * 40 * 10)
    monkeypatch.setattr("cbct_splat.runtime.plan.HELD_VOXELS", 1000)
    result = cs.reconstruct(stored(tmp_path, lung.scan), method="fdk", checkpoint=tmp_path / "work")
    assert list((tmp_path / "work").glob("*/backprojected.npy")) and relative_error(result.volume, whole) < 1e-4


def test_a_volume_that_stays_on_disk_is_converted_saved_and_loaded(tmp_path, lung, monkeypatch):
    held = cs.reconstruct(lung.scan, settings=BINNED)
    for module in ("runtime.job", "memory"):
        monkeypatch.setattr(f"cbct_splat.{module}.HELD_SHARE", 0)
    mapped = cs.reconstruct(lung.scan, settings=BINNED, energy_kev=70)
    mapped.save(tmp_path)
    for result in (mapped, cs.load(tmp_path)):
        assert isinstance(result.volume, np.memmap)
        np.testing.assert_array_equal(result.volume, held.attenuation(70))
        np.testing.assert_array_equal(result.material(), held.material())
        np.testing.assert_array_equal(result.project(lung.scan.geometry[:2]), held.project(lung.scan.geometry[:2]))


def test_a_stored_scan_is_mended_and_aligned_at_full_resolution(tmp_path, rng):
    true = cs.simulate(
        "lung", 8, geometry=circle(90, shape=(120, 160), pixel_mm=1.0, detector_offset_mm=(0, -3.3))
    ).scan
    faulty = true.projections + np.float32(0.05)
    faulty[:, 50, 70] = 9
    scan = stored(tmp_path, replace(true, projections=faulty, geometry=circle(90, shape=(120, 160), pixel_mm=1.0)))
    fine, binned, found = prepare(scan, binning=4, every=2)
    assert fine.is_stored and found["bad_pixels"] == 1 and found["axis_shift_px"] == pytest.approx(3.3, abs=0.1)
    assert np.abs(fine.loaded().projections - true.projections).mean() < 0.002
    np.testing.assert_allclose(binned.projections, fine[::2].binned(4).loaded().projections, atol=1e-5)
    np.testing.assert_allclose(binned.geometry.vectors, fine.geometry[::2].binned(4).vectors, atol=1e-9)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_scan_three_times_the_memory_limit_stays_under_it(tmp_path, lung_result):
    limit_gb, simulation = 0.4, cs.simulate("lung", 64, geometry=circle(1150, shape=(128, 128), pixel_mm=1.14))
    scan = simulation.scan
    views = np.broadcast_to(scan.projections[:, :, None, :, None], (1150, 128, 4, 128, 4)).reshape(1150, 512, 512)
    cs.write_scan(
        path := tmp_path / "scan.npz",
        replace(scan, projections=views, geometry=circle(1150, shape=(512, 512), pixel_mm=0.285)),
    )
    assert path.stat().st_size > 3e9 * limit_gb
    program = "from cbct_splat.cli import main; main(standalone_mode=False); print(open('/proc/self/status').read())"
    options = "--memory-gb", str(limit_gb), "--preset", "fast", "--backend", "cpu"
    printed = subprocess.check_output(
        [sys.executable, "-c", program, "reconstruct", path, "-o", tmp_path, *options], text=True
    )
    path.unlink()
    assert int(printed.split("VmHWM:")[1].split()[0]) * 1024 < limit_gb * 1e9
    assert psnr(np.load(tmp_path / "volume.npy"), simulation) > 30


def test_air_that_reads_high_does_not_make_a_job_look_large(lung, monkeypatch):
    monkeypatch.setattr("cbct_splat.runtime.plan.FIT_VOXELS", 52**3)
    scan = replace(lung.scan, projections=lung.scan.projections + np.float32(0.1))
    assert "fit_binning" not in cs.reconstruct(scan, preset="fast").info


def test_a_containers_limit_counts_as_the_free_memory(tmp_path, lung, monkeypatch):
    monkeypatch.setattr("cbct_splat.memory.CONTAINER_LIMITS", [limit := tmp_path / "memory.max"])
    limit.write_text("max\n")
    assert cs.fdk(lung.scan).any()
    limit.write_text("1000000\n")
    with pytest.raises(cs.InputError, match="GB of memory"):
        cs.fdk(lung.scan)
