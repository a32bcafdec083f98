"""A job that is stopped anywhere goes on from there, to the same result."""

import errno
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from filelock import FileLock

import cbct_splat as cs
from cbct_splat.disk.checkpoint import Checkpoint
from cbct_splat.io.viewers import WRITERS

SETTINGS = cs.Settings(fit_binning=2, steps=240)
STAGES = ["binning", "fit", "detail", "rays", "backprojection", "denoising"]


@pytest.fixture
def offers(monkeypatch):
    """Makes every offer a save, and lists them. `offers.stop` interrupts at the so-manieth of a stage."""

    class Offers(list):
        stop = None

    made, keep = Offers(), Checkpoint.keep

    def keep_now(self, name, state, now=False):
        keep(self, name, state, True)
        made.append(name)
        if (name, made.count(name)) == made.stop:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "keep", keep_now)
    monkeypatch.setattr("cbct_splat.runtime.stream.MOST_VOXELS", 16 * 40 * 40)
    monkeypatch.setattr("cbct_splat.runtime.stream.RAY_COPIES", 10**4)
    return made


def test_a_stop_in_any_stage_loses_no_work_and_changes_nothing(tmp_path, simulated, offers):
    scan = replace(simulated("teeth", 40).scan, spectrum=cs.Spectrum.tube(90))  # so that it calibrates too
    whole, uninterrupted = cs.reconstruct(scan, settings=SETTINGS, backend="cpu"), list(offers)
    assert whole.calibration.changes_spectrum
    offers.clear()
    for stage in STAGES:
        offers.stop = stage, uninterrupted.count(stage) * 2 // 3
        with pytest.raises(KeyboardInterrupt):
            cs.reconstruct(scan, settings=SETTINGS, backend="cpu", checkpoint=tmp_path)
    resumed = cs.reconstruct(scan, settings=SETTINGS, backend="cpu", checkpoint=tmp_path)
    assert offers == uninterrupted
    np.testing.assert_array_equal(resumed.volume, whole.volume)


def test_another_scan_or_setting_does_not_take_up_a_checkpoint(tmp_path, simulated, offers):
    scan = simulated("teeth", 16).scan
    other = replace(scan, projections=scan.projections * 1.1)
    for each, seed in ((scan, 0), (other, 0), (other, 1)):
        options = {"settings": cs.Settings.preset("fast", seed=seed), "backend": "cpu"}
        found = cs.reconstruct(each, checkpoint=tmp_path, **options).volume
        np.testing.assert_array_equal(found, cs.reconstruct(each, **options).volume)


@pytest.mark.parametrize(
    ("failure", "cause"), [(OSError(errno.ENOSPC, "No space"), "disk is full"), (MemoryError(), "card is full")]
)
def test_a_full_disk_or_card_is_named_and_keeps_the_checkpoint(
    tmp_path, simulated, command, offers, monkeypatch, failure, cause
):
    def fail(result, path):
        raise failure

    cs.write_scan(tmp_path / "scan.npz", simulated("teeth", 16))
    arguments = "reconstruct", tmp_path / "scan.npz", "-o", tmp_path / "out"
    with monkeypatch.context() as full:
        full.setitem(WRITERS, "tiff", ("volume.tif", fail))
        printed = command(*arguments, fails=True)
    assert cause in printed and "the same command goes on" in printed
    assert [entry.name for entry in (tmp_path / "out").iterdir()] == [".cbct-splat"]
    offers.clear()
    command(*arguments)
    assert not offers and cs.load(tmp_path / "out").model and not (tmp_path / "out/.cbct-splat").exists()


def test_the_same_command_goes_on_after_a_kill(tmp_path, lung):
    cs.write_scan(tmp_path / "scan.npz", lung)
    program = "import cbct_splat.disk.checkpoint as c; c.SOONEST = 0; from cbct_splat.cli import main; main()"
    command = [sys.executable, "-c", program, "reconstruct", tmp_path / "scan.npz", "-o", tmp_path / "out"]
    with subprocess.Popen(command) as first:
        while first.poll() is None and not any(tmp_path.glob("out/.cbct-splat/*/fit.npz")):
            time.sleep(0.005)
        first.kill()
    assert not (tmp_path / "out/volume.npy").exists()
    assert "Resuming" in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert cs.score(cs.load(tmp_path / "out").volume, lung)["psnr"] > 35


def test_two_runs_cannot_share_a_folder(tmp_path, simulated, command):
    cs.write_scan(tmp_path / "scan.npz", simulated("teeth", 16))
    with FileLock(tmp_path / "out/.cbct-splat/lock"):
        assert "another run" in command("reconstruct", tmp_path / "scan.npz", "-o", tmp_path / "out", fails=True)
        assert (tmp_path / "out/.cbct-splat/lock").exists()
