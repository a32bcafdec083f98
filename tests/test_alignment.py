"""Axis, roll and direction are found where they are wrong, left alone where they are right, and doubted aloud."""

import numpy as np
import pytest
from scenes import block, circle

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.messages import collected
from cbct_splat.preprocess.alignment import Alignment, estimate_alignment
from cbct_splat.simulation.phantoms import lung

BEAM = cs.Spectrum([35, 70], [1, 1])


def column(material, radius, fill=1.0, centre=(0, 0, 0)):
    return Shape(material, centre, (radius, radius, 2), "cylinder", fill=fill)


BEADS = [Shape.ball("bone", place, 0.06) for place in [(0.24, 0, 0.25), (0, 0.24, -0.22), (-0.2, -0.1, 0.22)]]
SAMPLES = {
    "block": block("water", "Ti").shapes,
    "lung": lung().shapes,
    "core": [column("water", 0.35)],
    "tube": [column("Al", 0.4), column("Al", 0.35, fill=0)],
    "wound cell": [column(("Al", "water")[layer % 2], 0.7 - 0.04 * layer) for layer in range(17)],
    "wire": [column("Fe", 0.02)],
    "bead": [Shape.ball("Fe", (0, 0, 0), 0.04)],
    "too wide": [column("water", 0.9)],
    "round in the middle": [Shape.ball("water", (0, 0, 0), 0.42), *BEADS],
    "above the middle": [Shape.ball("water", (0.05, 0, 0.3), 0.16), Shape.ball("Al", (0.1, 0.05, 0.3), 0.05)],
    "air": [Shape.ball("water", (0, 0, 0), 0.1, fill=0)],
}


def scanner(views=72, arc_deg=360, shape=(48, 48), aside_px=0, distance_mm=120):
    """Its field is about 34 mm wide."""
    angles, pixel_mm = np.arange(views) * arc_deg / views, 86 / shape[1]
    return cs.ConeBeam.circular(
        angles, distance_mm, 2.5 * distance_mm, shape, pixel_mm, detector_offset_mm=(0, aside_px * pixel_mm)
    )


SCANNERS = {
    "full": scanner(),
    "13 views": scanner(13),
    "short": scanner(60, 200),
    "narrow fan": scanner(distance_mm=750),
    "offset": scanner(aside_px=14),
    "one row": scanner(shape=(1, 96)),
}


def views_of(sample, geometry, photons=3e4):
    phantom = cs.Phantom(tuple(SAMPLES[sample]), (), 30)
    return cs.simulate(phantom, 2, geometry=geometry, spectrum=BEAM, photons=photons).scan.projections


def aligned(projections, geometry, **given):
    with collected(muted=True) as warnings:
        return estimate_alignment(projections, geometry, cs.Preparation(**given)), warnings


def assert_found(fault, projections, geometry, px=0.1, deg=0.3):
    found, warnings = aligned(projections, geometry)
    assert found.axis_shift_px == pytest.approx(fault.axis_shift_px, abs=px)
    assert found.roll_deg == pytest.approx(fault.roll_deg, abs=deg)
    assert found.reverse == fault.reverse and not warnings


@pytest.mark.parametrize("geometry", SCANNERS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_good_scan_is_neither_changed_nor_doubted(sample, geometry):
    assert aligned(views_of(sample, SCANNERS[geometry]), SCANNERS[geometry]) == (Alignment(), [])


@pytest.mark.parametrize("geometry", SCANNERS)
@pytest.mark.parametrize("sample", ["block", "core", "tube", "wound cell", "bead"])
def test_the_axis_is_found(sample, geometry):
    fault, stated = Alignment(-2.3), SCANNERS[geometry]
    assert_found(fault, views_of(sample, fault.applied_to(stated)), stated, px=0.2)


@pytest.mark.parametrize(
    ("sample", "fault", "stated"),
    [
        ("round in the middle", Alignment(reverse=True), scanner(120)),
        ("above the middle", Alignment(4.4), scanner()),
        ("block", Alignment(22), scanner(aside_px=11)),
        ("block", Alignment(0.6, -1.0), scanner(100, shape=(40, 400))),
        ("lung", Alignment(2.25, -4.5), scanner(50, shape=(50, 100))),
        ("block", Alignment(3, 2, True), scanner().transposed()),
        ("block", Alignment(3, 0, True), scanner()[np.arange(72) * 29 % 72]),
        ("block", Alignment(3, 0, True), scanner(90, 720)),
    ],
    ids=[
        "direction off the plane",
        "empty plane",
        "other side",
        "wide",
        "large roll",
        "sideways",
        "interlaced",
        "two turns",
    ],
)
def test_harder_faults_are_found(sample, fault, stated):
    assert_found(fault, views_of(sample, fault.applied_to(stated)), stated)


def test_the_card_finds_the_same(cuda):
    stated = scanner(40, shape=(12, 200))
    projections = views_of("block", Alignment(3, 0, True).applied_to(stated))
    assert aligned(cuda.asarray(projections), stated) == aligned(projections, stated)


def test_what_is_given_stays_and_the_rest_is_found():
    projections = views_of("block", Alignment(3, 2, True).applied_to(scanner()))
    found = aligned(projections, scanner(), roll_deg=1.9)[0]
    assert found == (pytest.approx(3, abs=0.1), 1.9, True)
    assert aligned(projections, scanner(), axis_shift_px=3.05)[0] == (3.05, pytest.approx(2, abs=0.3), True)


def test_a_sinking_sample_is_not_taken_for_a_roll():
    stated = scanner(99, 198)
    vectors = stated.vectors.copy()
    vectors[:, 3:6] += np.linspace(-1, 1, 99)[:, None] * stated.row_steps
    assert aligned(views_of("block", cs.ConeBeam(vectors, (48, 48))), stated) == (Alignment(), [])


@pytest.mark.parametrize("geometry", ["full", "short"])
@pytest.mark.parametrize("sample", ["block", "core", "too wide"])
@pytest.mark.parametrize("flaw", ["rings", "slope", "flicker", "warming", "dimming"])
def test_uneven_light_is_not_taken_for_a_wrong_geometry(flaw, sample, geometry, rng):
    projections = views_of(sample, SCANNERS[geometry])
    flaws = {
        "rings": rng.normal(0, 0.03, (48, 48)),
        "slope": np.linspace(0, 0.02, 48),
        "flicker": rng.normal(0, 0.01, (len(projections), 1, 1)),
        "warming": 0.02 * np.exp(-np.arange(len(projections)) / 15)[:, None, None],
        "dimming": np.linspace(0, 0.03, len(projections))[:, None, None],
    }
    assert aligned(projections + flaws[flaw].astype(np.float32), SCANNERS[geometry]) == (Alignment(), [])


def test_an_oval_orbit_contradicts_nothing():
    vectors = scanner().vectors.copy()
    vectors[:, :3] *= 1 + 0.2 * np.cos(np.radians(np.arange(72) * 10))[:, None]
    oval = cs.ConeBeam(vectors, (48, 48))
    assert aligned(views_of("block", oval), oval) == (Alignment(), [])


@pytest.mark.parametrize("slip", ["arc", "order", "on their side"])
def test_views_that_contradict_the_geometry_are_warned_of(slip):
    projections = views_of("block", scanner(120, 200 if slip == "arc" else 360))
    projections = projections[sorted(range(120), key=str)] if slip == "order" else projections
    projections = np.rot90(projections, axes=(1, 2)) if slip == "on their side" else projections
    warnings = cs.reconstruct(cs.Scan(projections, scanner(120)), method="fdk").info["warnings"]
    assert len(warnings) == 1 and "contradict the geometry" in warnings[0] and slip in warnings[0]


def test_two_axes_that_fit_alike_are_both_named(rng):
    """Evenly spaced layers mirror themselves every half period: here at 3, 9 and 15 pixels to either side."""
    layers = 1 + 0.3 * np.sin((np.arange(48) - 23.5) * 2 * np.pi / 12)
    found, warnings = aligned(layers + rng.normal(0, 0.01, (72, 48, 48)), scanner())
    assert abs(found.axis_shift_px) == pytest.approx(3, abs=0.1)
    assert len(warnings) == 1 and "--axis-shift-px 3.0" in warnings[0] and "--axis-shift-px -3.0" in warnings[0]


@pytest.mark.parametrize("preparation", [True, False])
@pytest.mark.parametrize(
    ("geometry", "words"),
    [
        (scanner(40, 200, (8, 48), aside_px=14), "200 degrees with an offset detector"),
        (scanner(40, 300, (8, 48), aside_px=-14).transposed(), "the outer 73% of the radius"),
        (scanner(40, 120, (8, 48)), "at least 197 degrees"),
        (scanner(40, 360, (8, 48), aside_px=14), None),
        (scanner(40, 200, (8, 48), aside_px=2), None),
        (scanner(40, 180, (8, 48)), None),
    ],
)
def test_an_arc_too_short_for_the_detector_is_warned_of(geometry, words, preparation):
    scan = cs.Scan(views_of("block", geometry), geometry)
    warnings = cs.reconstruct(scan, method="fdk", preparation=preparation).info["warnings"]
    assert [words in each for each in warnings] == [True] * bool(words)


def test_an_offset_that_only_the_data_show_is_warned_of_too():
    stated = circle(60, 220, (8, 48), 1.8)
    scan = cs.Scan(views_of("block", Alignment(10).applied_to(stated)), stated)
    info = cs.reconstruct(scan, method="fdk").info
    assert info["preparation"]["axis_shift_px"] == pytest.approx(10, abs=0.2)
    assert len(info["warnings"]) == 1 and "offset detector" in info["warnings"][0]
