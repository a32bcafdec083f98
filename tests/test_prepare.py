from dataclasses import replace

import numpy as np
import pytest
from scenes import circle, relative_error

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.preprocess import prepare
from cbct_splat.preprocess.alignment import Alignment

ON_AXIS = cs.Phantom((Shape.ball("water", (0, 0, 0), 0.3), Shape.rod("Fe", (0, 0, -0.2), (0, 0, 0.2), 0.005)))


@pytest.mark.parametrize(
    "phantom", ["lung", "teeth", "broccoli", ON_AXIS], ids=["lung", "teeth", "broccoli", "on-axis"]
)
@pytest.mark.parametrize(
    "geometry", [circle(), circle(60, 200), circle(shape=(40, 40))], ids=["full", "short", "cut-off"]
)
def test_a_scan_that_needs_nothing_is_left_alone(phantom, geometry):
    scan = cs.simulate(phantom, 8, geometry=geometry).scan
    prepared, _, found = prepare(scan)
    assert prepared is scan and not any(found.values())


@pytest.mark.parametrize("arc_deg", [360, 200])
@pytest.mark.parametrize("fault", [Alignment(-6.3, 1.2), Alignment(2.5, 0, True), Alignment(reverse=True)], ids=str)
def test_axis_roll_and_direction_are_found(arc_deg, fault):
    stated = circle(120, arc_deg)
    scan = cs.simulate("lung", 8, geometry=fault.applied_to(stated)).scan
    found = prepare(replace(scan, geometry=stated)).found
    assert found["axis_shift_px"] == pytest.approx(fault.axis_shift_px, abs=0.1)
    assert found["roll_deg"] == pytest.approx(fault.roll_deg, abs=0.25)
    assert found["reverse"] == fault.reverse


def test_the_alignments_signs_are_those_of_the_geometry():
    wanted = circle(-np.arange(10) * 20.0 - 7, detector_offset_mm=(0, -3 * 1.8), detector_roll_deg=2)
    found = Alignment(3, 2, True).applied_to(circle(np.arange(10) * 20.0 + 7))
    np.testing.assert_allclose(found.vectors, wanted.vectors, atol=1e-9)


def test_values_given_by_hand_are_taken_as_they_are(lung):
    prepared, _, found = prepare(lung.scan, cs.Preparation(air_level=0.1, axis_shift_px=2, roll_deg=0, reverse=False))
    assert (found["air_level"], found["axis_shift_px"]) == (0.1, 2)
    np.testing.assert_allclose(prepared.projections, lung.scan.projections - 0.1, atol=1e-6)
    np.testing.assert_allclose(prepared.geometry.locate(np.zeros(3))[1], 39.5 + 2)


def test_a_drifting_air_level_is_removed(lung):
    drift = np.linspace(-0.05, 0.2, len(lung.scan.geometry), dtype=np.float32)[:, None, None]
    prepared, _, _ = prepare(replace(lung.scan, projections=lung.scan.projections + drift))
    assert np.abs(prepared.projections - lung.scan.projections).max() < 1e-3


def test_dead_and_hot_pixels_and_a_dead_column_are_mended(lung):
    faulty = lung.scan.projections.copy()
    faulty[:, 20, 30], faulty[:, 0, 0], faulty[:, :, 55] = 12, 12, 12
    faulty[:, 60, 25] -= 0.8
    prepared, _, found = prepare(replace(lung.scan, projections=faulty))
    assert found["bad_pixels"] == 83
    assert np.abs(prepared.projections - lung.scan.projections).mean(axis=0).max() < 0.25
    assert faulty[0, 20, 30] == 12


def test_rings_are_mostly_removed(simulated, rng):
    broccoli = simulated("broccoli", 40)
    clean = broccoli.scan.projections
    ringed = replace(broccoli.scan, projections=clean + rng.normal(0, 0.02, (80, 80)).astype(np.float32))
    assert (prepare(ringed)[0].projections - clean).std() < 0.013
    mended, raw = (cs.reconstruct(ringed, method="fdk", preparation=on).volume for on in (True, False))
    assert relative_error(mended, cs.fdk(broccoli.scan)) < 0.9 * relative_error(raw, cs.fdk(broccoli.scan))


def test_a_repeated_last_view_is_dropped():
    prepared, _, found = prepare(cs.simulate("teeth", 8, geometry=circle(np.linspace(0, 360, 41))).scan)
    assert found["repeated_last_view"] and len(prepared.geometry) == len(prepared.projections) == 40
