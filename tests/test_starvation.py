from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from scenes import block, circle

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.messages import collected
from cbct_splat.recon.gaussians.opaque import OpaqueParts
from cbct_splat.recon.starvation import LostRays, warn_of_guesses
from cbct_splat.scanner.scatter import Scatter

CPU = cs.get_backend("cpu")
CEILING = 10.0
HAZE = 0.01  # of the open beam


@cache
def ball_in_water(metal):
    """A ball of 8 mm radius, off the axis, without noise."""
    shapes = Shape("water", (0, 0, 0), (0.45, 0.45, 0.4), "cylinder"), Shape.ball(metal, (0.1, 0, 0), 0.16)
    return cs.simulate(cs.Phantom(shapes, (metal,), 50), 48, geometry=circle(24), photons=None)


def judged(simulation, haze, grid=None):
    scan, grid = simulation.scan, grid or simulation.scan.grid
    recorded = -np.log((1 - haze) * np.exp(-scan.projections) + haze)
    lost = LostRays.of(
        scan.with_projections(recorded), cs.Calibration(cs.Spectrum.line(60), scatter=Scatter(even=haze)), CEILING, CPU
    )
    with collected() as said:
        return warn_of_guesses(lost, simulation.truth, grid, 0.03, 0.0, CPU), said


@pytest.mark.parametrize(("haze", "cause"), [(0, "no photons"), (HAZE, "drowned in scatter and glare")])
def test_an_opaque_ball_is_a_guess_and_the_cause_is_named(haze, cause):
    estimates, (line,) = judged(ball_in_water("W"), haze)
    # A disc hides half of the directions out to the root of 2 times its radius.
    assert estimates["guessed_mm3"] == pytest.approx(2 * 4 / 3 * np.pi * 8**3, rel=0.15)
    assert cause in line and "higher voltage" in line and "solid" not in line


def test_a_ball_that_the_beam_crosses_is_no_guess_in_the_same_haze():
    assert judged(ball_in_water("Al"), HAZE) == ({}, [])


def test_what_no_view_sees_is_not_called_starved():
    assert judged(ball_in_water("W"), HAZE, cs.Grid((48,) * 3, 1, (0, 0, 45))) == ({}, [])


def test_usable_directions_are_those_that_miss_an_opaque_ball():
    scan = ball_in_water("W").scan
    lost = LostRays.of(scan, cs.Calibration(cs.Spectrum.line(60)), CEILING, CPU)
    share = lost.usable_share(cs.Grid((1, 1, 3), 16, (5, 0, 0)), CPU).ravel()
    assert share == pytest.approx([2 / 3, 0, 2 / 3], abs=0.06)  # from two radii away, it hides 60 of 180 degrees
    assert not lost.usable_share(cs.Grid((1, 1, 1), 1, (0, 0, 90)), CPU).any()


@pytest.mark.parametrize(("metal", "warnings"), [("Au", 1), ("Ti", 0)])
def test_an_unnamed_metal_is_warned_of_if_it_is_opaque(metal, warnings):
    scan = cs.simulate(block("tissue", metal, 30, 0.12), 16).scan
    info = cs.reconstruct(scan, preparation=False, settings=cs.Settings(calibrate=False, steps=80)).info
    assert ["is a guess" in line for line in info["warnings"]] == [True] * warnings
    assert ("guessed_mm3" in info["estimates"]) == warnings and "filled_mm3" not in info["estimates"]


@pytest.mark.parametrize(
    ("bright", "filled"),
    [(np.s_[24, 24, 28], True), (np.s_[22:26, 22:26, 8:12], True), (np.s_[20:28, 20:28, 25:33], False)],
    ids=["one voxel of it", "another part", "its core"],
)
def test_an_opaque_part_is_filled_unless_it_reads_far_above_the_named_metal(bright, filled):
    simulation = ball_in_water("W")
    level, first = float(simulation.truth.max()), 0.3 * simulation.truth
    first[bright] = 3 * level
    stats = SimpleNamespace(scan=simulation.scan, grid=simulation.scan.grid, ceiling=CEILING, dense_per_mm=0.1 * level)
    parts = OpaqueParts.of(first, stats, cs.Calibration(cs.Spectrum.line(60)), [level], CPU)
    assert (parts.filled_mm3 if parts else 0) == pytest.approx(filled * 4 / 3 * np.pi * 8**3, rel=0.15)


def test_a_named_opaque_rod_in_air_keeps_its_value():
    rod = cs.Phantom((cs.Shape("Au", (0, 0, 0), (0.3, 0.3, 0.3), "cylinder"),), ("Au",), 10)
    simulation = cs.simulate(rod, 24)
    volume = cs.reconstruct(simulation.scan, materials=["Au"], settings=cs.Settings(calibrate=False)).volume
    assert volume[9:15, 9:15, 9:15].mean() == pytest.approx(simulation.truth.max(), rel=0.03)
