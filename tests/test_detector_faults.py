"""A detector's faults are mended at any binning, and samples that look like them are left alone."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scenes import circle, relative_error

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.arrays import to_host
from cbct_splat.disk.views import StoredViews
from cbct_splat.messages import collected
from cbct_splat.preprocess import prepare
from cbct_splat.preprocess.binning import binned_as_read
from cbct_splat.preprocess.pixels import mender
from cbct_splat.scanner.noise import Noise, estimate_ceiling
from cbct_splat.scanner.scatter import Scatter

ALIGNED = cs.Preparation(axis_shift_px=0, roll_deg=0, reverse=False)
DEAD, HOT = 13.8, -0.14
tube = cache(lambda kvp: cs.Spectrum.tube(kvp, {"Al": 0.5}))


def rod(material, radius, half_height=2.0, fill=1.0):
    return Shape(material, (0, 0, 0), (radius, radius, half_height), "cylinder", fill=fill)


def layers(radius):
    return tuple(rod(("Al", "water")[k % 2], radius - 0.045 * k) for k in range(int(radius / 0.045)))


BODY = (
    Shape("water", (0, 0, 0), (0.42, 0.3, 0.36), "cylinder"),
    Shape.ball("bone", (0.2, 0.05, 0.05), 0.09),
    Shape.ball("Ti", (-0.12, 0.14, -0.1), 0.05),
)
SAMPLES = {  # the detector sees a radius of 0.58
    "body": BODY,
    "wound cell": layers(0.5),
    "wide wound cell": layers(0.75),
    "stack of discs": tuple(rod(("Al", "water")[k % 2], 0.7, 0.6 - 0.04 * k) for k in range(15)),
    "thin tube": (rod("Fe", 0.4), rod("Fe", 0.385, fill=0)),
    "opaque tube": (rod("W", 0.42), rod("W", 0.3, fill=0)),
    "wide tube": (rod("Al", 0.8), rod("Al", 0.7, fill=0), *BODY[1:]),
    "wire": (*BODY, rod("Fe", 0.012)),
    "lone gold wire": (rod("Au", 0.03, 0.4),),
    "bead": (rod("water", 0.3, 0.3), Shape.ball("W", (0, 0, 0), 0.028)),
    "bore": (rod("Al", 0.4, 0.4), rod("Al", 0.015, fill=0)),
    "slightly wide": (rod("water", 0.61), BODY[1]),
    "twice as wide": (rod("water", 1.2), BODY[1]),
    "wide plate": (Shape("pmma", (0, 0, 0), (1.5, 0.05, 2), "cylinder"), BODY[2]),
    "wide in some views": (Shape("Al", (0, 0, 0), (1.0, 0.52, 2), "cylinder"), BODY[2]),
    "wide and dense": (Shape("Ti", (0, 0, 0), (1.5, 1.1, 2), "cylinder"), Shape.ball("W", (0.2, 0, 0), 0.05)),
    "leaves the field": (Shape.ball("Al", (0.7, 0, 0), 0.1),),
}
SCANS = {
    "full": (circle(48, shape=(40, 48), pixel_mm=3),) * 2,
    "few views": (circle(12, shape=(40, 49), pixel_mm=3),) * 2,
    "short, off the axis": (
        circle(30, 200, (40, 48), 3, detector_offset_mm=(0, 9.9)),
        circle(30, 200, (40, 48), 3),
    ),
}


@cache
def scan_of(sample, scanned="full"):
    true, stated = SCANS[scanned]
    scan = cs.simulate(cs.Phantom(SAMPLES[sample], (), 50), 4, geometry=true, spectrum=tube(90)).scan
    return replace(scan, geometry=stated, grid=None)


def damaged(scan, where, values):
    projections = scan.projections.copy()
    projections[where] = values(projections[where].shape) if callable(values) else values
    return scan.with_projections(projections)


def mended(scan, **options):
    """And what was found, given that nothing is warned of."""
    with collected(muted=True) as warnings:
        prepared, _, found = prepare(scan, ALIGNED, **options)
    assert not warnings
    return prepared.loaded(), {name: value for name, value in found.items() if value}


def error(scan, clean):
    return float(np.sqrt(np.mean((to_host(scan.projections) - clean.projections) ** 2)))


def filled(scan, where):
    """The best that interpolation can do, given the true place of a defect."""
    bad = np.zeros(scan.projections.shape, bool)
    bad[where] = True
    return scan.with_projections(mender(bad[0])(scan.projections.copy()))


def counts(mean, deviation):
    return lambda shape: -np.log(np.maximum(np.random.default_rng(1).normal(mean, deviation, shape) / 5e4, 1e-6))


@pytest.fixture
def body():
    return scan_of("body")


@pytest.mark.parametrize("scanned", SCANS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_good_scan_is_left_alone(sample, scanned):
    scan = scan_of(sample, scanned)
    prepared, found = mended(scan)
    assert not found and prepared.projections is scan.projections


AREAS = {
    "gap": np.s_[:, :, 31:34],
    "gap by the axis": np.s_[:, :, 22:25],
    "row": np.s_[:, 11],
    "patch": np.s_[:, 14:20, 15:21],
    "pixel": np.s_[:, 20, 30],
    "margin": np.s_[:, :, :3],
    "top": np.s_[:, :2],
}
READINGS = {"dead": DEAD, "hot": HOT, "offset and read noise": counts(1500, 4), "read noise": counts(0, 6)}


@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("area", AREAS)
def test_dead_and_hot_areas_are_mended(body, area, reading):
    faulty = damaged(body, AREAS[area], READINGS[reading])
    prepared, found = mended(faulty)
    assert found == {"bad_pixels": pytest.approx(body.projections[AREAS[area]].size / 48, rel=0.1)}
    assert error(prepared, filled(body, AREAS[area])) < 0.002


def test_a_dead_column_that_the_flats_have_levelled_is_mended(body):
    prepared, _ = mended(damaged(body, np.s_[:, :, 30], counts(5e4, 150)))
    assert error(prepared, filled(body, np.s_[:, :, 30])) < 0.002


def test_a_column_of_half_the_gain_is_mended(body):
    prepared, _ = mended(damaged(body, np.s_[:, :, 33], body.projections[:, :, 33] + 0.7))
    assert error(prepared, filled(body, np.s_[:, :, 33])) < 0.002


def test_a_gap_is_filled_by_a_straight_line_and_a_dead_corner_from_its_neighbours():
    ramp, bad = np.tile(np.arange(8.0), (1, 6, 1)), np.zeros((6, 8), bool)
    bad[:, 2:5] = bad[0] = True
    filled = mender(bad)(np.where(bad, np.nan, ramp))
    np.testing.assert_allclose(filled[:, 1:], ramp[:, 1:], atol=1e-5)
    assert np.abs(filled - ramp).max() <= 2


@pytest.mark.parametrize("factor", [1, 2])
def test_a_dead_margin_that_the_shadow_reaches_is_cut_off(factor):
    scan = scan_of("wound cell")
    clean, faulty = (binned_as_read(each, factor) for each in (scan, damaged(scan, np.s_[:, :, :6], DEAD)))
    wanted, found = (cs.reconstruct(each, method="fdk", preparation=ALIGNED).volume for each in (clean, faulty))
    assert relative_error(found, wanted) < 0.1


def test_what_the_data_cannot_decide_or_fill_in_is_warned_of(body):
    for where, cause in ((np.s_[:, :, 23:25], "opaque metal"), (np.s_[:, 8:26, 27:40], "too wide")):
        with collected(muted=True) as warnings:
            prepare(damaged(body, where, DEAD), ALIGNED)
        assert len(warnings) == 1 and cause in warnings[0]


@pytest.mark.parametrize("sample", ["body", "twice as wide"])
def test_zingers_are_mended(sample, rng):
    scan = scan_of(sample)
    hit = rng.random(scan.projections.shape) < 1e-3
    hit[5, 18:20, 20:22] = True
    prepared, found = mended(damaged(scan, hit, HOT))
    assert found == {"zingers": hit.sum()}
    assert np.abs(prepared.projections - scan.projections)[hit].mean() < 0.05


def test_a_single_zinger_is_found_and_so_are_dim_ones(body, rng):
    assert mended(damaged(body, np.s_[7, 20, 20], -1))[1] == {"zingers": 1}
    wide = scan_of("twice as wide")
    hit = rng.random(wide.projections.shape) < 1e-3
    assert mended(damaged(wide, hit, 0.2))[1]["zingers"] > 0.8 * hit.sum()


@pytest.mark.parametrize("reading", [DEAD, counts(1500, 4), counts(5e4, 150)], ids=["dark", "offset", "empty"])
@pytest.mark.parametrize("views", [[0], [13, 47], list(range(20, 27))], ids=str)
def test_blank_views_are_dropped(body, views, reading):
    prepared, found = mended(damaged(body, views, reading))
    kept = body[np.delete(np.arange(48), views)]
    assert found == {"blank_views": len(views)}
    np.testing.assert_array_equal(prepared.projections, kept.projections)
    np.testing.assert_array_equal(prepared.geometry.vectors, kept.geometry.vectors)


def test_blank_views_that_leave_directions_unmeasured_are_warned_of(body):
    with collected(muted=True) as warnings:
        prepare(damaged(body[:26], list(range(8, 14)), DEAD), ALIGNED)
    assert len(warnings) == 1 and "6 views are blank" in warnings[0]


@pytest.mark.parametrize("level", [-0.8, 0.8, 2.9])
@pytest.mark.parametrize("sample", ["body", "wound cell"])
def test_flats_of_another_exposure_are_mended(sample, level):
    scan = scan_of(sample)
    assert mended(scan.with_projections(scan.projections + level))[1] == {"air_level": pytest.approx(level, abs=2e-3)}


def test_views_brighter_than_the_flats_without_air_are_warned_of():
    scan = scan_of("twice as wide")
    with collected(muted=True) as warnings:
        prepared = prepare(scan.with_projections(scan.projections - 3.5), ALIGNED).scan
    assert "--air-level" in warnings[0] and abs(np.quantile(prepared.projections, 0.02)) < 0.02


@pytest.mark.parametrize(
    ("sample", "shape"),
    [("wound cell", (40, 48)), ("wide wound cell", (40, 48)), ("wire", (40, 48)), ("lone gold wire", (48,))],
)
def test_rings_go_and_a_round_sample_stays(sample, shape, rng):
    scan = scan_of(sample)
    prepared, _ = mended(scan.with_projections(scan.projections + rng.normal(0, 0.02, shape).astype(np.float32)))
    assert error(prepared, scan) < 0.015


def with_every_fault(scan):
    rng = np.random.default_rng(2)
    faulty = damaged(scan, rng.random(scan.projections.shape) < 5e-4, -1)
    faulty = damaged(damaged(faulty, AREAS["gap"], DEAD), AREAS["pixel"], HOT)
    faulty = damaged(faulty, [9], DEAD)
    return faulty.with_projections(faulty.projections + np.float32(0.9))


@pytest.mark.parametrize("stored", [False, True], ids=["held", "stored"])
@pytest.mark.parametrize(("as_read", "for_the_fit"), [(2, 1), (3, 1), (1, 2)])
def test_faults_are_mended_at_any_binning(body, stored, as_read, for_the_fit):
    faulty = with_every_fault(body)
    faulty = faulty.with_projections(StoredViews.of(faulty.projections, "")) if stored else faulty
    fine, binned, found = prepare(binned_as_read(faulty, as_read), ALIGNED, for_the_fit)
    assert fine.is_stored == stored and found["blank_views"] == 1
    wanted = filled(body, AREAS["gap"])[np.delete(np.arange(48), 9)]
    assert error(binned, wanted.binned(as_read * for_the_fit)) < 0.004


def test_a_card_and_an_axis_lying_down_change_nothing(body, cuda, rng):
    faulty = with_every_fault(body)
    faulty = faulty.with_projections(faulty.projections + rng.normal(0, 0.01, (40, 48)).astype(np.float32))
    wanted, found = mended(faulty)
    assert {"bad_pixels", "zingers", "blank_views", "ring_rms", "air_level"} <= set(found)
    on_card, _ = mended(faulty.with_projections(cuda.asarray(faulty.projections)))
    lying, _ = mended(cs.Scan(faulty.projections.transpose(0, 2, 1), faulty.geometry.transposed()))
    assert not isinstance(on_card.projections, np.ndarray) and error(on_card, wanted) < 1e-4
    assert error(wanted.with_projections(lying.projections.transpose(0, 2, 1)), wanted) < 1e-3


@pytest.mark.parametrize("stored", [False, True], ids=["held", "stored"])
def test_clipped_pixels_stay_marked_through_every_correction(stored, rng):
    scan = cs.simulate(
        cs.Phantom((BODY[0], Shape.ball("Fe", (0.15, 0, 0), 0.2)), (), 50), 4, geometry=SCANS["full"][0]
    ).scan
    offsets = np.linspace(0.1, 0.3, 48)[:, None, None] + rng.normal(0, 0.01, (40, 48))
    values = np.minimum(scan.projections + offsets, 3).astype(np.float32)
    clipped = values == 3
    values[:, 5, 40] = DEAD
    prepared, binned, found = prepare(
        scan.with_projections(StoredViews.of(values, "") if stored else values), ALIGNED, 2
    )
    assert found["air_drift"] and found["ring_rms"] and found["bad_pixels"]
    calibration = cs.Calibration(scan.spectrum, scatter=Scatter(glare=0.02, glare_width_mm=20, air=0.01))
    for each, factor in ((prepared, 1), (binned, 2), (calibration.applied_to(binned), 2)):
        share = clipped.reshape(48, 40 // factor, factor, -1, factor).mean(axis=(2, 4))
        marked = each.loaded().projections >= estimate_ceiling(each, Noise(0.003))
        assert marked[share == 1].all() and marked[share == 0].mean() < 0.01
