import contextlib

import h5py
import numpy as np
import pytest
import tifffile
import vendors
from hypothesis import given
from hypothesis import strategies as st
from scenes import circle, psnr

import cbct_splat as cs
from cbct_splat.io.reading import find_recipe
from cbct_splat.io.recipe import stated_filters
from cbct_splat.io.tables import read_angles, read_spectrum, read_table

GRID = cs.Grid((30, 36, 38), 1.25)


@pytest.fixture(scope="module")
def small():
    return cs.simulate("teeth", geometry=circle(12, shape=(16, 20)), grid=GRID).scan


@pytest.fixture(scope="module", params=[1, -1], ids=["anticlockwise", "clockwise"])
def turned(request):
    simulation = cs.simulate("lung", geometry=circle(90, 360 * request.param, (70, 80)), grid=GRID)
    return simulation, psnr(cs.reconstruct(simulation.scan, preset="fast").volume, simulation)


@pytest.mark.parametrize("write", vendors.ALL)
def test_every_scanners_folder_gives_the_same_volume_whichever_way_it_turned(tmp_path, turned, write):
    simulation, wanted = turned
    write(tmp_path, simulation.scan, 4)
    assert psnr(cs.reconstruct(tmp_path, GRID, preset="fast").volume, simulation) == pytest.approx(wanted, abs=0.5)


@pytest.mark.parametrize("name", ["views.tif", "views.npy", "scan.h5", "scan.h5/exchange/data"])
def test_stacks_binned_and_thinned_while_reading(tmp_path, small, name):
    tifffile.imwrite(tmp_path / "views.tif", small.projections, photometric="minisblack")
    np.save(tmp_path / "views.npy", small.projections)
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file["exchange/data"] = small.projections
    vendors.toml(tmp_path, 30, f'projections = "{name}"\nvalues = "line-integrals"')
    found, wanted = cs.read_scan(tmp_path, binning=3, every=2), small[::2].binned(3)
    np.testing.assert_allclose(found.projections, wanted.projections, atol=1e-6)
    np.testing.assert_allclose(found.geometry.vectors, wanted.geometry.vectors, atol=1e-9)


def test_vectors_and_a_spectrum_from_text_files(tmp_path, small):
    np.save(tmp_path / "views.npy", small.projections)
    np.savetxt(tmp_path / "vectors.csv", small.geometry.vectors, delimiter=",")
    (tmp_path / "beam.txt").write_text("40 1\n60 3\n")
    text = '[images]\nprojections="views.npy"\nvalues="line-integrals"\n'
    text += '[geometry]\nvectors="vectors.csv"\n[beam]\nspectrum="beam.txt"'
    (tmp_path / "scan.toml").write_text(text)
    scan = cs.read_scan(tmp_path)
    np.testing.assert_allclose(scan.geometry.vectors, small.geometry.vectors)
    assert scan.spectrum.mean_kev == 55


def test_overrides_win_over_the_file(tmp_path, small):
    vendors.bruker(tmp_path, small, 30)
    scan = cs.read_scan(tmp_path, kvp=60, filters_mm={"Cu": 0.1}, source_origin_mm=150)
    assert scan.spectrum.mean_kev == cs.Spectrum.tube(60, {"Cu": 0.1}).mean_kev
    assert scan.geometry.sources[0, 0] == 150


@pytest.mark.parametrize("write", vendors.ALL)
def test_a_scan_that_is_large_for_the_memory_stays_on_disk(tmp_path, small, write, monkeypatch):
    write(tmp_path, small, 30)
    held = cs.read_scan(tmp_path, binning=2, every=2)
    monkeypatch.setattr("cbct_splat.memory.HELD_SHARE", 0)
    stored = cs.read_scan(tmp_path, binning=2, every=2)
    assert stored.is_stored and not held.is_stored
    np.testing.assert_array_equal(stored[1:4].loaded().projections, held.projections[1:4])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("layout", [np.float16, ">f8", np.asfortranarray], ids=["half", "big-endian", "by-columns"])
def test_a_large_scan_file_stays_on_disk(tmp_path, small, save, layout, monkeypatch):
    projections = layout(small.projections) if layout is np.asfortranarray else small.projections.astype(layout)
    save(tmp_path / "scan.npz", vectors=small.geometry.vectors, projections=projections)
    monkeypatch.setattr("cbct_splat.memory.HELD_SHARE", 0)
    stored = cs.read_scan(tmp_path / "scan.npz")
    assert stored.is_stored
    np.testing.assert_array_equal(stored.loaded().projections, projections)


@pytest.mark.parametrize("write", vendors.ALL)
@pytest.mark.parametrize("damage", ["missing", "cut short", "odd size"])
def test_a_damaged_image_is_named(tmp_path, small, write, damage):
    write(tmp_path, small, 30)
    victim = find_recipe(tmp_path).images()[7]
    if damage == "missing":
        victim.unlink()
    elif damage == "cut short":
        victim.write_bytes(victim.read_bytes()[:-300])
    else:
        (np.save if victim.suffix == ".npy" else tifffile.imwrite)(victim, np.ones((5, 5), np.uint16))
    with pytest.raises(cs.InputError, match=victim.name):
        cs.read_scan(tmp_path)


def test_pixels_that_are_nan_or_have_no_flat_are_mended(tmp_path, small):
    light, flat = np.exp(-small.projections), np.ones((16, 20), np.float32)
    light[3, 5, 5], flat[8, 2] = np.nan, 0
    np.save(tmp_path / "views.npy", light)
    np.save(tmp_path / "flat.npy", flat)
    vendors.toml(tmp_path, 30, 'projections = "views.npy"\nvalues = "intensity"\nflats = "flat.npy"')
    assert np.abs(cs.read_scan(tmp_path).projections - small.projections).max() < 0.3


@pytest.mark.parametrize(
    ("values", "cause"), [("line-integrals", "not raw counts"), ("intensity", 'values = "line-integrals"')]
)
def test_counts_and_line_integrals_mixed_up(tmp_path, lung, values, cause):
    images = lung.scan.projections if values == "intensity" else 5e4 * np.exp(-lung.scan.projections)
    np.save(tmp_path / "views.npy", images)
    vendors.toml(tmp_path, 3, f'projections = "views.npy"\nvalues = "{values}"')
    with pytest.raises(cs.InputError, match=cause):
        cs.read_scan(tmp_path, binning=2)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("pixel_mm", "pixels_mm", "no key 'pixels_mm'; try pixel_mm"),
        ("= 1.8", '= "1.8"', "must be a number"),
        ("= 1.8", "= 1,8", "not valid TOML"),
        ("[beam]", "[tube]", "not one of the sections"),
        ("[beam]", "arc_deg = 360\n[beam]", "both arc_deg and angle_step_deg"),
        ("angle_step_deg = 30", "angles_deg = [0, 30]", "12 images, but the geometry has 2"),
        ("flat*", "white*", "no file"),
    ],
)
def test_slips_in_a_scan_toml(tmp_path, small, old, new, cause):
    vendors.plain_tiffs(tmp_path, small, 30)
    (tmp_path / "scan.toml").write_text((tmp_path / "scan.toml").read_text().replace(old, new))
    with pytest.raises(cs.InputError, match=cause):
        cs.read_scan(tmp_path)


def test_a_folder_with_two_scans_asks_which(tmp_path, small):
    vendors.waygate(tmp_path, small, 30)
    for file in list(tmp_path.iterdir()):
        file.with_name(file.name.replace("scan_410", "other")).write_bytes(file.read_bytes())
    with pytest.raises(cs.InputError, match="several scans"):
        cs.read_scan(tmp_path)
    assert len(cs.read_scan(tmp_path / "other.pca").geometry) == 12


@pytest.mark.parametrize(
    ("text", "layers"),
    [
        ("Al 1mm", {"Al": 1}),
        ("0.5 mm Al", {"Al": 0.5}),
        ("AL 0,25mm", {"Al": 0.25}),
        ("Al 0.5mm + Cu 38um", {"Al": 0.5, "Cu": 0.038}),
        ("No Filter", {}),
        ("Al+Cu", None),
        ("Unknown", None),
    ],
)
def test_filters_in_free_text(text, layers):
    values, assumed = stated_filters(text)
    assert values.get("filters_mm") == layers and bool(assumed) == (layers is None)


@pytest.mark.parametrize(
    "text",
    [
        "0\n90.5\n-1e1\n",
        "0, 90.5, -10",
        "\ufeffScan 7\r\nangle\r\n0\r\n\r\n90.5 # note\r\n\u221210\r\n",
        "view;Angle (deg);time\n1;0;3\n2;90,5;4\n3;-10;5\n;;\n",
        "file,angle,date\n,deg,\na.tif,0,2024-05-01\nb.tif,90.5,2024-05-01\nc.tif,-10,2024-05-02",
        "1\t0\n2\t90.5\n3\t-10",
        '"theta_rad"\n"0"\n"1.5795229731"\n"-0.1745329252"',
    ],
)
def test_angle_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "angles").write_bytes(text.encode())
    np.testing.assert_allclose(read_angles(tmp_path / "angles"), [0, 90.5, -10])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,5\n1,5\n2,5", "decimal commas"),
        ("0\nn/a\n2", "line 2"),
        ("1;1.200\n2;3,5", "thousands"),
        ("", "no numbers"),
        ("1 #DIV/0!\n2 90.5", "line 1"),
        ("0°\n1°", "line 1"),
    ],
)
def test_ambiguous_angle_lists(tmp_path, text, cause):
    (tmp_path / "angles").write_bytes(text.encode())
    with pytest.raises(cs.InputError, match=cause):
        read_angles(tmp_path / "angles")


def test_a_spectrums_columns_go_by_their_headings(tmp_path):
    (tmp_path / "beam.csv").write_text("weight,energy_kev\n10,40\n30,60\n")
    assert read_spectrum(tmp_path / "beam.csv").mean_kev == 55


@given(st.text('0123456789.,;e-\t\n "#ab', max_size=40))
def test_any_text_gives_numbers_or_a_plain_error(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("fuzz") / "table"
    path.write_text(text)
    with contextlib.suppress(cs.InputError):
        assert read_table(path).values.ndim == 2


def test_a_scan_file_round_trip(tmp_path, small):
    cs.write_scan(tmp_path / "scan.npz", small)
    scan = cs.read_scan(tmp_path / "scan.npz")
    np.testing.assert_array_equal(scan.projections, small.projections)
    np.testing.assert_array_equal(scan.geometry.vectors, small.geometry.vectors)
    assert scan.grid == GRID and scan.spectrum.mean_kev == pytest.approx(small.spectrum.mean_kev)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vectors": None}, "lacks 'vectors'"),
        ({"spectrum": [1.0]}, "needs both"),
        ({"vectors": np.array([{}])}, "plain arrays"),
    ],
)
def test_bad_scan_files(tmp_path, small, changes, cause):
    arrays = {"projections": small.projections, "vectors": small.geometry.vectors} | changes
    np.savez(tmp_path / "scan.npz", **{name: value for name, value in arrays.items() if value is not None})
    with pytest.raises(cs.InputError, match=cause):
        cs.read_scan(tmp_path / "scan.npz")
