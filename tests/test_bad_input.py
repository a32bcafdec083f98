"""Each slip is refused before the work starts, with a message that names it."""

from dataclasses import replace

import numpy as np
import pytest
from scenes import circle

import cbct_splat as cs

GEOMETRY, LINE = circle(20, shape=(10, 12), pixel_mm=8), cs.Spectrum.line(60)
SCAN = cs.Scan(np.ones((20, 10, 12)), GEOMETRY, LINE)


def with_value(value):
    projections = np.ones((20, 10, 12))
    projections[3, 4, 5] = value
    return cs.Scan(projections, GEOMETRY)


def helix():
    return cs.ConeBeam(GEOMETRY.vectors + np.outer(np.arange(20) * 3, [0, 0, 1] * 2 + [0] * 6), (10, 12))


SLIPS = {
    "another order": lambda: cs.Scan(np.ones((20, 12, 10)), GEOMETRY),
    r"\(19, 10, 12\), but the geometry": lambda: cs.Scan(np.ones((19, 10, 12)), GEOMETRY),
    "NaN or infinity, first at view 3, row 4, column 5": lambda: with_value(np.nan),
    "NaN or infinity": lambda: with_value(np.inf),
    "not raw counts": lambda: with_value(50_000),
    "floating-point": lambda: cs.Scan(np.ones((20, 10, 12), np.uint16), GEOMETRY),
    "must be a Spectrum": lambda: cs.Scan(np.ones((20, 10, 12)), GEOMETRY, 90),
    r"shape \(views, 12\)": lambda: cs.ConeBeam.from_vectors(np.ones((5, 9)), (4, 4)),
    "degenerate": lambda: cs.ConeBeam.from_vectors(np.ones((5, 12)), (4, 4)),
    "measured from the source": lambda: cs.ConeBeam.circular([0], 300, 200, (4, 4), 1),
    "degrees, not radians": lambda: circle(np.linspace(0, 2 * np.pi, 50)),
    "pixel_mm must be a number from": lambda: circle(pixel_mm=0),
    "whole numbers": lambda: cs.Grid((4, 4.5, 4), 1),
    "over the limit": lambda: cs.Grid((10**5,) * 3, 1),
    "inside the volume": lambda: cs.reconstruct(SCAN, cs.Grid((64, 64, 64), 64)),
    "no view sees": lambda: cs.reconstruct(SCAN, cs.Grid((4, 4, 4), 1, (0, 0, 500))),
    "no spectrum": lambda: cs.reconstruct(replace(SCAN, spectrum=None)),
    "not a number of pixels": lambda: cs.reconstruct(replace(SCAN, geometry=circle(20, shape=(10, 12), pixel_mm=200))),
    "in mm, not in pixels": lambda: cs.fdk(replace(SCAN, geometry=circle(20, shape=(10, 12), axis_offset_mm=12))),
    "shows no object": lambda: cs.reconstruct(replace(SCAN, projections=np.zeros((20, 10, 12)))),
    "needs a circular orbit": lambda: cs.fdk(replace(SCAN, geometry=helix())),
    "wrap projections": lambda: cs.reconstruct(np.ones((20, 10, 12))),
    "no method 'sirt'": lambda: cs.reconstruct(SCAN, method="sirt"),
    "no preset": lambda: cs.reconstruct(SCAN, preset="quick"),
    "not both": lambda: cs.reconstruct(SCAN, preset="fast", settings=cs.Settings()),
    "no filter window": lambda: cs.fdk(SCAN, window="box"),
    "must be in keV": lambda: cs.reconstruct(SCAN, energy_kev=70_000),
    "calibrate must be one of True, False": lambda: cs.Settings(calibrate="no"),
    "views_per_step must be a whole number": lambda: cs.Settings(views_per_step=None),
    "steps must be a whole number": lambda: cs.Settings(steps=0),
    "smoothing must be a number": lambda: cs.Settings(smoothing=float("nan")),
    "from 1 to 5,000,000": lambda: cs.Settings(gaussians=10**9),
    "GB of memory": lambda: cs.simulate("lung", 1100),
    "allow at least": lambda: cs.reconstruct(SCAN, memory_gb=0.1),
    "must be a Settings, not dict": lambda: cs.reconstruct(SCAN, settings={"steps": 5}),
    "only the splat method does": lambda: cs.reconstruct(SCAN, method="fdk", blind=True),
    "neither materials nor": lambda: cs.reconstruct(SCAN, blind=True, materials=["Fe"]),
    "cannot read the calibration": lambda: cs.reconstruct(SCAN, calibration="no/such/file"),
    "does not exist": lambda: cs.reconstruct("no/such/folder"),
}


@pytest.mark.parametrize("cause", SLIPS)
def test_the_message_names_the_cause(cause):
    with pytest.raises(cs.InputError, match=cause):
        SLIPS[cause]()


def test_transmission_given_as_line_integrals(lung):
    with pytest.raises(cs.InputError, match="transmissions"):
        cs.reconstruct(replace(lung.scan, projections=np.exp(-lung.scan.projections)))


def test_a_job_too_large_for_the_memory_or_the_disk_is_refused():
    with pytest.raises(cs.InputError, match="GB of memory"):
        cs.reconstruct(SCAN, cs.Grid((800, 800, 800), 0.05), method="nmar", memory_gb=1)
    with pytest.raises(cs.InputError, match="GB of disk"):
        cs.reconstruct(SCAN, cs.Grid((8000, 8000, 8000), 0.005))


@pytest.mark.parametrize("views", [1, 2, 5])
@pytest.mark.parametrize("shape", [(1, 24), (3, 3), (24, 20)])
def test_tiny_scans_give_a_finite_volume(views, shape):
    scan = cs.simulate("teeth", 8, geometry=circle(views, shape=shape, pixel_mm=6)).scan
    volume = cs.reconstruct(replace(scan, grid=None), preset="fast").volume
    assert np.isfinite(volume).all() and volume.max() > 0
