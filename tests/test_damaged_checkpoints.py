"""Whatever happens to a checkpoint's files, the job ends with the right volume and the warnings that it gave."""

import shutil

import numpy as np
import pytest

import cbct_splat as cs
from cbct_splat.disk.checkpoint import Checkpoint
from cbct_splat.messages import collected, warn
from cbct_splat.recon.splat import Splat

HOW = {"settings": cs.Settings(fit_binning=2, steps=12, calibrate=False), "backend": "cpu", "preparation": False}


def overwritten(path):
    data = bytearray(path.read_bytes())
    middle = len(data) // 2
    data[middle : middle + 64] = bytes(byte ^ 64 for byte in data[middle : middle + 64])
    path.write_bytes(data)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "altered": overwritten,
}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, simulated):
    """A scan, its result, and the checkpoint as it stood at the end of each stage. The fit gives a warning."""
    scan, folder, keep, run = simulated("teeth", 16).scan, tmp_path_factory.mktemp("work"), Checkpoint.keep, Splat.run

    def copied(self, name, state, now=False):
        keep(self, name, state, True)
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(folder / "job", folder / name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "keep", copied)
        patch.setattr(Splat, "run", lambda *given, **named: warn("a doubt") or run(*given, **named))
        return scan, cs.reconstruct(scan, checkpoint=folder / "job", **HOW), folder


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("stage", "piece"),
    [
        ("binning", "binned.npy"),
        ("detail", "fit.npz"),
        ("coarse", "coarse/volume.npy"),
        ("rays", "coarse/result.json"),
        ("rays", "rays0.npy"),
        ("backprojection", "backprojected.npy"),
        ("denoising", "denoised.npy"),
    ],
)
def test_a_damaged_piece_is_made_again(tmp_path, stopped, stage, piece, damage):
    scan, whole, folder = stopped
    (path,) = shutil.copytree(folder / stage, tmp_path / "work").glob(f"*/{piece}")
    DAMAGE[damage](path)
    np.testing.assert_array_equal(cs.reconstruct(scan, checkpoint=tmp_path / "work", **HOW).volume, whole.volume)


def test_a_finished_job_does_no_work_again_and_keeps_its_warnings(stopped, monkeypatch):
    scan, whole, folder = stopped
    monkeypatch.setattr(Checkpoint, "keep", lambda self, name, *_: pytest.fail(f"{name} was done again"))
    resumed = cs.reconstruct(scan, checkpoint=folder / "job", **HOW)
    np.testing.assert_array_equal(resumed.volume, whole.volume)
    assert "Warning: a doubt" in resumed.info["warnings"] and resumed.info["warnings"] == whole.info["warnings"]


def test_a_state_is_believed_only_as_it_was_saved_and_after_the_stages_before_it(tmp_path):
    with collected() as warnings:
        first = Checkpoint(tmp_path, warnings)
        for name in ("early", "late", "edited"):
            first.restore(name)
            warn(name)
            first.keep(name, lambda: {"done": 3}, True)
    np.savez(tmp_path / "edited.npz", **dict(np.load(tmp_path / "edited.npz")) | {"done": 4})
    shutil.copy(tmp_path / "late.npz", tmp_path / "renamed.npz")
    with collected() as warnings:
        second = Checkpoint(tmp_path, warnings)
        assert [second.restore(name) for name in ("edited", "renamed", "early")] == [{}, {}, {"done": 3}]
        second.keep("early", lambda: {"done": 5})
        assert second.restore("late") == {} and warnings == ["Warning: early"]
