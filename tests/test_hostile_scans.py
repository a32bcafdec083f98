"""Whatever the scan holds, the outcome is a finite volume or a refusal that names its cause, within a cap on memory."""

import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import circle

import cbct_splat as cs

MOST_BYTES = 200e6
TUBE, QUICK = cs.Spectrum.tube(90, {"Al": 0.5}), cs.Settings(effort=0.1, steps=45, detail_passes=3)
BEAMS = [TUBE, cs.Spectrum.line(1), cs.Spectrum([5, 800], [1, 1]), cs.Spectrum([20, 21, 90], [1e-11, 1, 1e-9]), None]
OPTIONS = [{}, {"blind": True}, {"materials": ["Au", "pmma"]}, {"settings": replace(QUICK, fit_binning=2)}]
OPTIONS += [{"energy_kev": 800}, {"method": "fdk"}, {"method": "li"}, {"method": "nmar"}]
REFUSALS = ["has no spectrum", "shows no object", "far more than they have rays for", "far from a right angle"]
REFUSALS += ["is inside the volume", "falls beside the detector", "no view sees", "is over the limit"]
CONTENTS = {
    "air": lambda rng, shape: np.zeros(shape),
    "noisy air": lambda rng, shape: rng.normal(0, 0.01, shape),
    "faint": lambda rng, shape: 1e-30 * blob(shape),
    "constant": lambda rng, shape: np.full(shape, 3.0),
    "opaque": lambda rng, shape: np.full(shape, 80.0),
    "negative": lambda rng, shape: -25 * blob(shape),
    "wild": lambda rng, shape: rng.uniform(-25, 80, shape),
    "one pixel": lambda rng, shape: 5.0 * (np.arange(np.prod(shape)).reshape(shape) == rng.integers(np.prod(shape))),
    "blob": lambda rng, shape: 2 * blob(shape) + rng.normal(0, 0.01, shape),
    "starved blob": lambda rng, shape: np.minimum(500 * blob(shape), 80),
    "flickering blob": lambda rng, shape: blob(shape) * rng.choice([0, 1, 30], (shape[0], 1, 1)),
}


def blob(shape):
    _, y, x = np.meshgrid(*(np.linspace(-1, 1, length + 2)[1:-1] for length in shape), indexing="ij")
    return np.sqrt(np.maximum(1 - 3 * (x**2 + y**2), 0))


def finite_or_refused(scan, **options):
    """The last guard against NaN raises an InputError too, so only the causes in `REFUSALS` pass."""
    try:
        volume = cs.reconstruct(scan, backend="cpu", **{"settings": QUICK} | options).volume
    except cs.InputError as error:
        if not re.search("|".join(REFUSALS), str(error)):
            raise
    else:
        assert np.isfinite(volume).all()


@pytest.fixture(autouse=True)
def capped(lung_result):
    """`lung_result` has the kernels compiled first."""
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MOST_BYTES


@settings(max_examples=60)
@given(
    content=st.sampled_from(list(CONTENTS)),
    shape=st.tuples(st.sampled_from([1, 2, 3, 9, 24]), st.sampled_from([1, 2, 7, 20]), st.sampled_from([1, 2, 9, 24])),
    arc_deg=st.sampled_from([360, 200, 30, -720]),
    scale=st.sampled_from([1, 1e-4, 1e4]),
    spectrum=st.sampled_from(BEAMS),
    options=st.sampled_from(OPTIONS),
)
def test_no_scan_gives_nan(content, shape, arc_deg, scale, spectrum, options):
    geometry = cs.ConeBeam(circle(shape[0], arc_deg, shape[1:], 4).vectors * scale, shape[1:])
    scan = cs.Scan(CONTENTS[content](np.random.default_rng(0), shape), geometry, spectrum)
    finite_or_refused(scan, **options)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([1, 3, 12]), st.sampled_from([0.01, 0.3, 3]))
def test_no_trajectory_gives_nan(seed, views, disorder):
    rng = np.random.default_rng(seed)
    vectors = circle(views, shape=(10, 12), pixel_mm=8).vectors + disorder * rng.normal(size=(views, 12)) * np.repeat(
        [100, 0.2], 6
    )
    finite_or_refused(cs.Scan(blob((views, 10, 12)), cs.ConeBeam.from_vectors(vectors, (10, 12)), TUBE))


@pytest.mark.parametrize("energy_kev", [4.5, 5.4])
def test_a_beam_between_the_k_edges_of_calcium_and_iron_is_fitted(energy_kev):
    scan = cs.Scan(blob((9, 7, 9)), circle(9, shape=(7, 9), pixel_mm=4), cs.Spectrum.line(energy_kev))
    assert cs.reconstruct(scan, backend="cpu", settings=QUICK).volume.max() > 0


def test_a_correction_does_not_push_a_value_out_of_range():
    scan = cs.Scan(CONTENTS["starved blob"](None, (9, 7, 9)), circle(9, shape=(7, 9)))
    assert cs.reconstruct(scan, method="fdk", preparation=cs.Preparation(air_level=-1)).volume.max() > 0


def test_a_volume_with_nan_is_stopped_and_is_no_accepted_refusal(monkeypatch):
    monkeypatch.setattr("cbct_splat.runtime.job.fdk_volume", lambda scan, grid, *_: np.full(grid.shape, np.nan))
    with pytest.raises(cs.InputError, match="range of float32"):
        finite_or_refused(cs.Scan(blob((9, 7, 9)), circle(9, shape=(7, 9))), method="fdk")


ABSURD = {
    "no views": lambda: cs.Scan(np.zeros((0, 4, 4)), circle(np.zeros(0), shape=(4, 4))),
    "no rows": lambda: cs.Scan(np.zeros((3, 0, 4)), circle(3, shape=(0, 4))),
    "detector": lambda: cs.Projector(circle(3, shape=(10**7, 10**7))),
    "views": lambda: cs.simulate("lung", 16, views=10**12),
    "size": lambda: cs.simulate("lung", 10**6),
    "photons": lambda: cs.simulate("lung", 8, photons=1e30),
    "voxels": lambda: cs.fdk(cs.Scan(blob((9, 9, 9)), circle(9, shape=(9, 9))), cs.Grid((8000,) * 3, 1e-3)),
    "distances": lambda: cs.ConeBeam.circular([0, 90], 1e200, 1e300, (4, 4), 1),
    "pixels": lambda: cs.ConeBeam.circular([0, 90], 1e-200, 1e-190, (4, 4), 1e-210),
    "voxel size": lambda: cs.Grid((4, 4, 4), 1e-300),
    "voltage": lambda: cs.Spectrum.tube(1e9),
    "filter": lambda: cs.Spectrum.tube(90, {"Pb": 1e6}),
    "energies": lambda: cs.Settings(energies=10**9),
    "effort": lambda: cs.Settings(effort=1e30),
    "rate": lambda: cs.Settings(mass_rate=1e30),
}


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_sizes_are_refused(name):
    with pytest.raises(cs.InputError):
        ABSURD[name]()
