"""`batch`, on real Dask clusters on loopback."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import vendors
from distributed import Client, LocalCluster
from scenes import psnr

import cbct_splat as cs

QUICK = "--preset", "fast", "--no-report"


@pytest.fixture
def scans(tmp_path, simulated):
    paths = [tmp_path / name for name in ("monday/tooth.npz", "tuesday/tooth.npz", "tuesday/chest.npz")]
    for path, phantom in zip(paths, ("teeth", "broccoli", "lung"), strict=True):
        cs.write_scan(path, simulated(phantom, 24))
    return paths


def test_a_bad_scan_stops_no_other_and_a_second_run_skips_what_is_done(tmp_path, scans, simulated, command):
    (bad := tmp_path / "bad.npz").write_text("not a scan")
    arguments = "batch", bad, *scans, "-o", tmp_path / "out", "--workers", 2, *QUICK
    printed = command(*arguments, fails=True)
    assert "bad: FAILED" in printed and "not a whole .npz" in printed and "1 of 4 scans failed" in printed
    for name, phantom in (("monday/tooth", "teeth"), ("tuesday/tooth", "broccoli"), ("chest", "lung")):
        assert psnr(cs.load(tmp_path / "out" / name).volume, simulated(phantom, 24)) > 28

    written = (tmp_path / "out/chest/volume.npy").stat().st_mtime_ns
    cs.write_scan(bad, simulated("teeth", 24), overwrite=True)
    assert command(*arguments).count("skipped") == 3
    assert cs.load(tmp_path / "out/bad").model and (tmp_path / "out/chest/volume.npy").stat().st_mtime_ns == written


def test_a_lost_worker_loses_no_scan(tmp_path, scans, command):
    def kill_at_work(pid):
        deadline = time.monotonic() + 120
        while not any(tmp_path.glob("out/*/*/.cbct-splat")) and time.monotonic() < deadline:
            time.sleep(0.005)
        os.kill(pid, signal.SIGTERM)

    with (
        LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor() as pool,
    ):
        (first,) = client.run(os.getpid).values()
        pool.submit(kill_at_work, first)
        command("batch", *scans, "-o", tmp_path / "out", "--scheduler", cluster.scheduler_address, *QUICK)
        assert first not in client.run(os.getpid).values()
    assert len(list((tmp_path / "out").rglob("result.json"))) == 3


def test_only_a_whole_result_of_the_same_files_and_options_counts_as_done(tmp_path, simulated, command):
    scan, flags = simulated("teeth", 16).scan, ("--method", "fdk", "--no-report")
    (folder := tmp_path / "molar").mkdir()
    vendors.nikon(folder, scan, 360 / len(scan.geometry))
    command("reconstruct", folder, "-o", tmp_path / "out/molar", *flags)
    folder, volume = folder.rename(tmp_path / "moved"), tmp_path / "out/moved/volume.npy"
    (tmp_path / "out/molar").rename(volume.parent)
    (folder / "notes.txt").write_text("of no bearing")
    arguments = "batch", folder, tmp_path / "out", "-o", tmp_path / "out", *flags
    assert "skipped" in command(*arguments, "--memory-gb", 2)
    assert "other options (kvp)" in command(*arguments, "--kvp", 120, fails=True)
    assert "no dicom" in command(*arguments, "--format", "dicom", fails=True)

    np.save(volume, np.load(volume) + 1)
    assert "volume.npy has been damaged" in command(*arguments, fails=True)
    os.utime(max(folder.glob("*.tif")), (1, 1))
    assert "files have changed" in command(*arguments, fails=True)


def test_a_scheduler_that_is_not_there_is_named(tmp_path, scans, command, monkeypatch):
    monkeypatch.setattr("cbct_splat.cli.cluster.CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        printed = command("batch", scans[0], "-o", tmp_path / "out", "--scheduler", address, fails=True)
    assert f"cannot reach a Dask scheduler at {address}" in printed and "Traceback" not in printed


def test_a_lost_scheduler_is_named(tmp_path, scans, command):
    def close_at_work():
        deadline = time.monotonic() + 60
        while not cluster.scheduler.tasks and time.monotonic() < deadline:
            time.sleep(0.005)
        cluster.close()

    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(close_at_work)
        printed = command("batch", *scans, "-o", tmp_path / "out", "--scheduler", cluster.scheduler_address, fails=True)
    assert "was lost" in printed and "Traceback" not in printed
