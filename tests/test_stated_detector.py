"""The blur and the glare that a user states, from the file or the option to `Scan.detector`."""

from dataclasses import astuple, replace

import numpy as np
import pytest
import vendors
from scenes import circle

import cbct_splat as cs
from cbct_splat.io.generic import TEMPLATE
from cbct_splat.preprocess import prepare
from cbct_splat.scanner.detector import Detector
from cbct_splat.settings import Preparation


@pytest.fixture(scope="module")
def small():
    return cs.simulate("teeth", geometry=circle(12, shape=(16, 20)), grid=cs.Grid((30, 36, 38), 1.25)).scan


@pytest.fixture
def stating(tmp_path, small):
    """Writes a folder whose scan.toml ends in these lines of [detector]."""

    def write(lines):
        vendors.plain_tiffs(tmp_path, small, 30)
        without_beam = (tmp_path / "scan.toml").read_text().split("[beam]")[0]  # a tube's spectrum takes a second
        (tmp_path / "scan.toml").write_text(f"{without_beam}[detector]\n{lines}")
        return tmp_path

    return write


@pytest.mark.parametrize("binning", [1, 2])
def test_the_blur_counts_the_pixels_of_the_files(stating, binning):
    scan = cs.read_scan(stating("blur_px = 0.7\nglare = 0.05"), binning, every=2)
    assert astuple(scan.detector) == pytest.approx((0.7 * vendors.PIXEL, 0.05))


def test_options_overrule_the_file_and_the_blur_counts_widths(stating):
    scan = cs.read_scan(stating("blur_px = 0.7\nglare = 0.05"), glare=0, pixel_mm=(0.8, 0.5))
    assert astuple(scan.detector) == pytest.approx((0.35, 0))


@pytest.mark.parametrize("write", vendors.ALL)
def test_every_scanners_folder_takes_them(tmp_path, small, write):
    write(tmp_path, small, 30)
    detector = cs.read_scan(tmp_path, blur_px=2, spectrum=small.spectrum).detector
    assert detector.blur_mm == pytest.approx(2 * vendors.PIXEL, rel=1e-3) and detector.glare is None


@pytest.mark.parametrize("detector", [Detector(), Detector(0.0, None), Detector(0.3, 0.05)], ids=str)
def test_they_survive_preparation_and_a_scan_file(tmp_path, small, detector):
    given = Preparation(air_level=0.01, axis_shift_px=0.5, roll_deg=0.0, reverse=False)
    prepared = prepare(replace(small, detector=detector), given, binning=2)
    cs.write_scan(tmp_path / "scan.npz", prepared.binned)
    assert prepared.scan.detector == cs.read_scan(tmp_path / "scan.npz", 2).detector == detector
    assert cs.read_scan(tmp_path / "scan.npz", glare=0.1).detector == replace(detector, glare=0.1)
    assert cs.read_scan(tmp_path / "scan.npz", 2, blur_px=1).detector.blur_mm == prepared.binned.geometry.pitch_mm[1]


def test_info_shows_them(stating, command):
    text = " ".join(command("info", stating("blur_px = 0.7"), "--bin", 2).split())
    assert f"blur: {0.7 * vendors.PIXEL:.4g} mm, or 0.35 of these pixels glare: not stated" in text
    text = " ".join(command("info", stating(""), "--blur-px", 0, "--glare", 0.05).split())
    assert "blur: 0 mm, or 0 of these pixels glare: 0.05" in text


def test_the_templates_lines_can_be_read(stating):
    lines = TEMPLATE.read_text().split("# [detector]\n")[1].split("\n\n")[0].splitlines()
    assert None not in astuple(cs.read_scan(stating("\n".join(line.removeprefix("# ") for line in lines))).detector)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("blur_px = -1", "scan.toml: blur_px, a standard deviation in pixels, must be a number from 0 to 16, not -1"),
        ("blur_px = nan", "from 0 to 16, not nan"),
        ("blur_px = [1, 2]", "blur_px must be a number"),
        ("blur_mm = 0.1", "no key 'blur_mm'; try blur_px"),
        ("glare = 5", "glare, a share of the light, must be a number from 0 to 0.4, not 5"),
        ("glare = true", "glare must be a number"),
    ],
)
def test_slips_in_the_file_are_named(stating, line, cause):
    with pytest.raises(cs.InputError, match=cause):
        cs.read_scan(stating(line))


def test_slips_elsewhere_are_named(tmp_path, small, command):
    vendors.nikon(tmp_path, small, 30)
    assert "in pixels, must be a number from 0 to 16, not 150" in command("info", tmp_path, "--blur-px=150", fails=True)
    (tmp_path / "scan.toml").write_text("[detector]\nglare = 0.05")
    assert "give --blur-px and --glare" in command("info", tmp_path, fails=True)
    np.savez(tmp_path / "scan.npz", projections=small.projections, vectors=small.geometry.vectors, blur_mm=[1, 2])
    with pytest.raises(cs.InputError, match="blur_mm must be a number"):
        cs.read_scan(tmp_path / "scan.npz")
    with pytest.raises(cs.InputError, match="detector must be a Detector, not dict"):
        replace(small, detector={"glare": 0.05})
