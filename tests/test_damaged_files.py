"""Damage any file that we parse, and it is read or refused with an InputError. Nothing else may be raised."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import vendors
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import circle

import cbct_splat as cs

WORDS = [
    "",
    "0",
    "-1",
    "1e999",
    "1e-320",
    "nan",
    "inf",
    "99999999999999999999",
    "1,5",
    "x",
    '"',
    "[",
    "{}",
    "\0",
    "\n=",
    "²",
]
VALUES = [None, True, -1, 0, 1e308, float("nan"), "", "x", [], [0], [[1]], {}, {"a": 1}]


@st.composite
def damage(draw):
    """A function that changes a word, a line or some bytes."""
    kind, where, word = draw(st.integers(0, 4)), draw(st.floats(0, 0.999)), draw(st.sampled_from(WORDS)).encode()

    def apply(data):
        pattern = [rb"-?[\d.]+", rb"[\w.]+", rb".*\n", rb"(?s).{1,3}", rb"(?s).{1,3}"][kind]
        places = [match.span() for match in re.finditer(pattern, data)] or [(0, 0)]
        start, stop = places[int(where * len(places))]
        return data[:start] + word + data[stop:] * (kind < 4)

    return apply


@contextlib.contextmanager
def changed(path, change):
    whole = path.read_bytes()
    path.write_bytes(change(whole))
    try:
        with contextlib.suppress(cs.InputError):
            yield
    finally:
        path.write_bytes(whole)


@pytest.fixture(scope="module")
def scan():
    return cs.simulate("teeth", geometry=circle(12, shape=(16, 20), pixel_mm=7), grid=cs.Grid((8, 9, 10), 5)).scan


@pytest.fixture(scope="module", params=vendors.ALL)
def folder(request, tmp_path_factory, scan):
    request.param(path := tmp_path_factory.mktemp("scan"), scan, 30)
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory, scan):
    cs.reconstruct(scan, preset="fast", energy_kev=70).save(path := tmp_path_factory.mktemp("result"))
    cs.write_scan(path / "scan.npz", scan)
    return path


def use(result):
    assert result.attenuation(50).shape == result.material().shape == result.grid.shape


@settings(max_examples=40)
@given(st.integers(0, 9), damage())
def test_a_scanners_files(folder, which, change):
    texts = sorted(path for path in folder.iterdir() if path.is_file() and path.suffix not in (".tif", ".npy"))
    with changed(texts[which % len(texts)], change):
        assert np.isfinite(cs.read_scan(folder).loaded().projections).all()


@settings(max_examples=80)
@given(st.sampled_from(["result.json", "calibration.json", "model.npz", "volume.npy", "scan.npz"]), damage())
def test_the_bytes_of_our_own_files(saved, name, change):
    with changed(saved / name, change):
        cs.read_scan(saved / name) if name == "scan.npz" else use(cs.load(saved))


@settings(max_examples=120)
@given(
    st.sampled_from(["result.json", "calibration.json"]),
    st.lists(st.integers(0, 20), min_size=1, max_size=4),
    st.sampled_from(VALUES),
)
def test_the_entries_of_a_result(saved, name, route, value):
    def put(entry, route):
        if not route or not entry or not isinstance(entry, dict | list):
            return value
        key = list(entry if isinstance(entry, dict) else range(len(entry)))[route[0] % len(entry)]
        entry[key] = put(entry[key], route[1:])
        return entry

    with changed(saved / name, lambda text: json.dumps(put(json.loads(text), route)).encode()):
        use(cs.load(saved))


@given(st.tuples(*[st.integers(1, 5)] * 3), st.floats(1e-4, 1e3), st.floats(-1e3, 1e3), st.none() | st.floats(1, 800))
def test_any_volume_comes_back_as_it_was_saved(tmp_path_factory, shape, voxel_mm, centre_mm, energy_kev):
    volume = np.asfortranarray(np.random.default_rng(0).normal(size=shape), np.float32)
    result = cs.Result(volume, cs.Grid(shape, voxel_mm, (centre_mm, 0, 1)), energy_kev)
    result.save(path := tmp_path_factory.mktemp("volume"))
    loaded = cs.load(path)
    assert (loaded.grid, loaded.energy_kev) == (result.grid, energy_kev) and (loaded.volume == volume).all()


def test_a_result_of_format_version_1_opens_whole(tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("result_v1"), tmp_path / "result")
    result, expected = cs.load(stored), np.load(stored / "expected.npz")
    assert result.calibration.scatter and result.coarse and result.history["loss"].size
    np.testing.assert_allclose(result.attenuation(40), expected["at_40_kev"], rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(result.project(circle(2, shape=(16, 20), pixel_mm=7)), expected["views"], atol=1e-3)
