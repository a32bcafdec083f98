"""A scanner with blur, glare, scatter and a scintillator, of which its scans tell nothing."""

from dataclasses import replace

import numpy as np
import pytest
from scenes import block, psnr

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.recon.calibration.first import as_noise_shows
from cbct_splat.scanner.noise import Noise

TUBE = cs.Spectrum.tube(140, {"Cu": 0.25})
QUICK = cs.Settings(steps=80, detail_passes=0)


@pytest.fixture(scope="module")
def part():
    wire = Shape.rod("Cu", (0.1, 0.2, -0.3), (0.16, 0.2, 0.3), 0.3 / 36)
    phantom = block("pmma", "Cu", 24, 0.07)
    simulation = cs.simulate(replace(phantom, shapes=(*phantom.shapes, wire)), 36, spectrum=TUBE, flaws=cs.Flaws())
    return simulation, cs.reconstruct(simulation.scan)


def test_the_scanners_numbers_are_found_and_none_are_invented(part):
    simulation, result = part
    found, flaws = result.calibration, cs.Flaws()
    blur_px = np.hypot(flaws.focal_spot_px, flaws.light_spread_px)
    assert found.blur_mm / simulation.scan.geometry.pitch_mm[1] == pytest.approx(blur_px, rel=0.25)
    assert found.scatter.glare + found.scatter.halo == pytest.approx(flaws.glare, rel=0.4)
    assert found.scintillator_mm and not (found.filter_mm or found.has_wedge or result.info["warnings"])


def test_they_make_the_volume_better_and_the_rays_predictable(part):
    simulation, result = part
    scan, believing = simulation.scan, cs.reconstruct(simulation.scan, settings=cs.Settings(calibrate=False))
    assert psnr(result.volume, simulation) > psnr(believing.volume, simulation) + 4
    own, other = (np.abs(each.project(scan.geometry[:4]) - scan.projections[:4]).mean() for each in (result, believing))
    assert own < other


def test_a_wire_thinner_than_a_voxel_keeps_its_mass(part):
    simulation, result = part
    around = np.s_[10:26, 22:28, 20:26]
    found, wanted = ((each[around] - np.median(each[around])).sum() for each in (result.volume, simulation.truth))
    assert found == pytest.approx(wanted, rel=0.2)


def test_stated_numbers_are_kept(part):
    scan = replace(part[0].scan, detector=cs.Detector(blur_mm=1.0, glare=0.05))
    found = cs.reconstruct(scan, settings=QUICK).calibration
    assert (found.blur_mm, found.scatter.glare + found.scatter.halo) == pytest.approx((1.0, 0.05))


def test_a_saved_calibration_carries_them_to_the_next_scan(tmp_path, part):
    simulation, result = part
    result.save(tmp_path)
    assert cs.reconstruct(simulation.scan, settings=QUICK, calibration=tmp_path).calibration.numbers() == pytest.approx(
        result.calibration.numbers()
    )


def test_a_stated_response_is_not_counted_twice(tmp_path, part):
    spectrum = cs.Spectrum.tube(140, {"Cu": 0.25}, scintillator_mm={"CsI": 0.4})
    cs.write_scan(tmp_path / "scan.npz", replace(part[0].scan, spectrum=spectrum))
    scan = cs.read_scan(tmp_path / "scan.npz")
    found = as_noise_shows(cs.Calibration(scan.spectrum), scan, Noise.of(scan))
    assert found.blur_mm and not found.changes_spectrum


def test_aluminium_in_plastic_is_not_taken_for_bone_behind_a_filter():
    shapes = (
        Shape("pmma", (0, 0, 0), (0.4, 0.3, 0.35), "cylinder"),
        Shape.rod("Al", (0.15, 0, -0.3), (0.15, 0, 0.3), 0.12),
    )
    assert cs.reconstruct(cs.simulate(cs.Phantom(shapes, ("Al",), 30), 32).scan).info["calibration"] == {}
