"""`batch`, on real Dask clusters on loopback."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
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
