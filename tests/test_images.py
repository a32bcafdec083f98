"""Images as detectors and people really store them give the views that they hold, or an error that says why not."""

import logging
from functools import cache

import h5py
import hdf5plugin
import numpy as np
import pytest
import tifffile
import vendors
from PIL import Image, ImageOps
from scenes import circle

import cbct_splat as cs
from cbct_splat.io.tables import read_angles, read_spectrum, read_vectors

VIEWS, SHAPE, WHITE, DARK = 60, (32, 36), 50_000, 600
ANGLES = np.arange(VIEWS) * 6.0
BODY = cs.Shape("water", (0, 0, 0), (0.4, 0.3, 0.35), "cylinder"), cs.Shape.ball("Ti", (-0.1, 0.2, 0), 0.06)
SCENES = {
    "body": ((*BODY, cs.Shape.ball("bone", (0.2, 0.05, 0.1), 0.1)), 4.0),
    "wide": ((*BODY, cs.Shape.ball("water", (0, 0, 0), 0.08, 0)), 1.5),
    "rod": ((cs.Shape("pmma", (0, 0, 0), (0.35, 0.35, 2), "cylinder"),), 4.0),
    "plate": ((cs.Shape("Al", (0, 0, 0), (0.03, 0.45, 0.4), "cylinder"),), 4.0),
}


@cache
def light(scene="body"):
    shapes, pixel_mm = SCENES[scene]
    geometry = circle(VIEWS, shape=SHAPE, pixel_mm=pixel_mm)
    return np.exp(-cs.simulate(cs.Phantom(shapes, (), 50), 16, geometry=geometry, photons=None).scan.projections)


def counts(share, white=WHITE, dtype="u2", seed=0):
    photons = np.random.default_rng(seed).poisson(np.multiply(share, 20_000.0))
    return np.minimum(np.rint(photons * white / 20_000), np.iinfo(dtype).max).astype(dtype)


def flats(count):
    return counts(np.ones((count, *SHAPE)), seed=count)


def darks(count):
    return np.random.default_rng(count).normal(DARK, 5, (count, *SHAPE)).astype("u2")


@pytest.fixture(scope="module")
def views():
    return counts(light())


@pytest.fixture
def read(tmp_path):
    def read(projections="views.npy", more=f"white_level = {WHITE}", angles="arc_deg = 360", values="intensity"):
        if isinstance(projections, np.ndarray):
            np.save(tmp_path / "views.npy", projections)
            projections = "views.npy"
        (tmp_path / "scan.toml").write_text(
            f'[images]\nprojections = {projections!r}\nvalues = "{values}"\n{more}\n'
            f"[geometry]\nsource_origin_mm = 200\nsource_detector_mm = 500\npixel_mm = 4\n{angles}\n"
        )
        return cs.read_scan(tmp_path)

    return read


@pytest.fixture
def save(tmp_path):
    def save(images, name, **layout):
        for index, image in enumerate(images):
            (path := tmp_path / name(index)).parent.mkdir(exist_ok=True)
            tifffile.imwrite(path, image, **layout)

    return save


def assert_is(scan, views, angles=ANGLES, atol=1e-5, warned=False):
    np.testing.assert_allclose(scan.projections, -np.log(views / WHITE), atol=atol)
    sources = 200 * np.exp(1j * np.radians(angles))
    np.testing.assert_allclose(scan.geometry.sources @ [1, 1j, 0], sources, atol=1e-3)
    assert bool(scan.warnings) == warned, scan.warnings


def cut(path, length):
    path.write_bytes(path.read_bytes()[:length])


def numbered(index):
    return f"view{index:03}.tif"


LZW = {"compression": "lzw"}


@pytest.mark.parametrize("layout", [{}, LZW, LZW | {"predictor": True}, {"tile": (16, 16)}, {"compression": "zlib"}])
def test_a_tiff_that_is_cut_short_is_named(tmp_path, views, read, save, layout):
    save(views[::5], numbered, **layout)
    assert_is(read("*.tif"), views[::5], ANGLES[::5])
    cut(victim := tmp_path / numbered(3), victim.stat().st_size * 3 // 5)
    with pytest.raises(cs.InputError, match=f"{victim.name}.* cut short"):
        read("*.tif")


@pytest.mark.parametrize(("share", "layout"), [(0.5, LZW), (0.5, LZW | {"predictor": True}), (0, LZW)])
def test_a_strip_that_ends_early_inside_its_file(tmp_path, views, read, save, share, layout):
    save(views[::5], numbered, rowsperstrip=16, **layout)
    with tifffile.TiffFile(tmp_path / numbered(3), mode="r+") as tiff:
        first, second = (tag := tiff.pages.first.tags["StripByteCounts"]).value
        tag.overwrite((int(share * first), second))
    with pytest.raises(cs.InputError, match=f"{numbered(3)} is cut short"):
        read("*.tif")


def test_a_copy_that_ends_in_zeros_is_told_from_a_dead_margin(views, read):
    damaged = views.copy()
    damaged[7, 20:] = 0
    with pytest.raises(cs.InputError, match=r"image 7 of .* ends in zeros"):
        read(damaged)
    damaged[:, 29:], damaged[7, :29] = 0, views[7, :29]
    np.testing.assert_allclose(read(damaged).projections[:, :29], -np.log(views[:, :29] / WHITE), atol=1e-5)


STACKS = {
    "plain": {"metadata": None},
    "described": {},
    "compressed": {"compression": "zlib"},
    "big": {"bigtiff": True, "byteorder": ">"},
    "ImageJ": {"imagej": True},
    "ImageJ, one block": {"imagej": True, "truncate": True, "byteorder": ">"},
    "OME": {"ome": True, "metadata": {"axes": "TYX"}},
}


@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_is_read_whole_or_not_at_all(tmp_path, views, read, kind):
    tifffile.imwrite(path := tmp_path / "stack.tif", views, **STACKS[kind])
    assert_is(read("stack.tif"), views)
    for share in (0.97, 0.7, 0.01):
        cut(path, int(path.stat().st_size * share))
        with pytest.raises(cs.InputError, match=r"stack\.tif.* cut short"):
            read("stack.tif")


@pytest.mark.parametrize("kind", ["compressed", "ImageJ", "OME"])
def test_a_stack_that_lists_more_images_than_it_has_pages(tmp_path, views, read, kind):
    tifffile.imwrite(path := tmp_path / "stack.tif", views, **STACKS[kind] | {"compression": "zlib"})
    with tifffile.TiffFile(path, mode="r+") as tiff:
        page = tiff.pages[49]
        tiff.filehandle.seek(page.offset + 2 + 12 * len(page.tags))
        tiff.filehandle.write(bytes(4))
    with pytest.raises(cs.InputError, match="lists 60 images and holds 50"):
        read("stack.tif")


@pytest.mark.parametrize("marked", [0, 1])
def test_previews_are_not_views(tmp_path, views, read, marked):
    with tifffile.TiffWriter(tmp_path / "stack.tif") as writer:
        writer.write(views, metadata=None)
        writer.write(views[0, ::2, ::2], subfiletype=marked, metadata=None)
    assert_is(read("stack.tif"), views)
    for index, view in enumerate(views[::5]):
        with tifffile.TiffWriter(tmp_path / numbered(index)) as writer:
            writer.write(view[::2, ::2], subfiletype=marked)
            writer.write(view)
    assert_is(read("view*.tif"), views[::5], ANGLES[::5])


def test_a_second_channel_is_refused_and_an_image_of_flats_is_used(tmp_path, views, read):
    tifffile.imwrite(tmp_path / "two.tif", np.stack([views, flats(VIEWS)], 1), imagej=True, metadata={"axes": "TCYX"})
    with pytest.raises(cs.InputError, match="2 x 60 images"):
        read("two.tif")
    with tifffile.TiffWriter(tmp_path / "both.tif", ome=True) as writer:
        for name, images in (("projections", views), ("flats", flats(70))):
            writer.write(images, metadata={"axes": "TYX", "Name": name})
    assert_is(read("both.tif", ""), views, atol=0.005)


@pytest.mark.parametrize("tag", range(2, 9))
def test_the_orientation_tag_is_applied_as_pillow_does(tmp_path, views, read, tag):
    tifffile.imwrite(tmp_path / "stack.tif", views[:6], extratags=[(274, "H", 1, tag, False)])
    shown = Image.fromarray(views[0])
    shown.getexif()[274] = tag
    wanted = -np.log(np.asarray(ImageOps.exif_transpose(shown)) / WHITE)
    np.testing.assert_allclose(read("stack.tif").projections[0], wanted, atol=1e-5)


def test_imagejs_signed_values(tmp_path, views, read):
    calibration = {"cf": 0, "c0": -32768.0, "c1": 1.0}
    tifffile.imwrite(tmp_path / "stack.tif", views // 2 + 32768, imagej=True, metadata=calibration)
    assert_is(read("stack.tif", f"white_level = {WHITE // 2}"), views, atol=1e-3)


def test_odd_tags_are_not_printed(views, read, save, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    save(views[::5], numbered, extratags=[(42113, "s", 0, "none", False)])
    assert_is(read("*.tif"), views[::5], ANGLES[::5])
    assert not capsys.readouterr().err


@pytest.mark.parametrize("codec", [hdf5plugin.LZ4(), hdf5plugin.Bitshuffle(), hdf5plugin.Blosc()], ids=type)
def test_hdf5_with_a_detectors_compression_and_its_own_angles(tmp_path, views, read, codec):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_dataset("exchange/data", data=views, chunks=(1, *SHAPE), compression=codec)
        file["exchange/theta"] = np.radians(ANGLES + 720)
        file["exchange/theta"].attrs["units"] = np.bytes_("rad")
    assert_is(read("scan.h5", angles='angles_deg = "scan.h5/exchange/theta"'), views)
    with pytest.raises(cs.InputError, match="1D ones: exchange/theta"):
        read("scan.h5", angles='angles_deg = "scan.h5/exchange/angles"')


@pytest.mark.parametrize(
    "layout", [{}, {"fillvalue": 65535}, {"chunks": (1, *SHAPE)}, {"chunks": (20, *SHAPE)}, {"chunks": (VIEWS, 1, 36)}]
)
def test_hdf5_views_that_were_never_written(tmp_path, views, read, layout):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        data = file.create_dataset("data", views.shape, "u2", **layout)
        data[:25], data[26:] = views[:25], views[26:]
    with pytest.raises(cs.InputError, match=r"scan\.h5.* never written"):
        read("scan.h5")


def test_hdf5_whose_data_are_in_other_files(tmp_path, views, read):
    halves = h5py.VirtualLayout(views.shape, "u2")
    for top in (0, 16):
        with h5py.File(tmp_path / f"module{top}.h5", "w") as part:
            part["data"] = views[:, top : top + 16]
        halves[:, top : top + 16] = h5py.VirtualSource(f"module{top}.h5", "data", (VIEWS, 16, 36))
    views.tofile(tmp_path / "views.raw")
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_virtual_dataset("virtual", halves)
        file.create_dataset("raw", views.shape, "u2", external=[("views.raw", 0, views.nbytes)])
    for name in ("virtual", "raw"):
        assert_is(read(f"scan.h5/{name}"), views)
    (tmp_path / "module16.h5").unlink()
    cut(tmp_path / "views.raw", views.nbytes - 20)
    for name, lost in (("virtual", "module16.h5"), ("raw", "views.raw")):
        with pytest.raises(cs.InputError, match=f"{lost}, which is missing"):
            read(f"scan.h5/{name}")


def test_hdf5_whose_images_are_a_link(tmp_path, views, read):
    with h5py.File(tmp_path / "frames.h5", "w") as file:
        file["frames"] = np.r_[views[:30], flats(9), views[30:]]
    with h5py.File(tmp_path / "scan.nxs", "w") as file:
        file["entry/detector/data"] = h5py.ExternalLink("frames.h5", "frames")
        file["entry/detector/image_key"] = np.repeat([0, 1, 0], [30, 9, 30])
        file["entry/data/data"] = h5py.SoftLink("/entry/detector/data")
    assert_is(read("scan.nxs"), views, atol=0.012)
    (tmp_path / "frames.h5").unlink()
    with pytest.raises(cs.InputError, match=r"frames\.h5, which is missing"):
        read("scan.nxs/entry/detector/data")


@pytest.mark.parametrize("angles", ["arc_deg = 360", 'angles_deg = "scan.nxs/entry/sample/rotation_angle"'])
def test_an_image_key_marks_flats_and_darks(tmp_path, views, read, angles):
    with h5py.File(tmp_path / "scan.nxs", "w") as file:
        file["entry/detector/data"] = np.r_[0 * darks(2), views[:30], flats(20), views[30:], views[:1]]
        file["entry/detector/image_key"] = np.repeat([2, 0, 1, 0, 3], [2, 30, 20, 30, 1])
        file["entry/sample/rotation_angle"] = np.r_[0, 0, ANGLES[:30], [174] * 20, ANGLES[30:], 0]
    assert_is(read("scan.nxs", "", angles), views, atol=0.01)


def test_flats_and_darks_in_several_stacks(tmp_path, views, read):
    gain = np.random.default_rng(1).uniform(0.8, 1.2, SHAPE).astype("f4")
    tifffile.imwrite(
        tmp_path / "flat_after.tif",
        np.repeat([DARK + gain * (WHITE + 1000)], 3, 0),
        photometric="rgb",
        planarconfig="separate",
    )
    tifffile.imwrite(tmp_path / "flat_before.tif", DARK + gain * (WHITE - 1000))
    np.save(tmp_path / "white.npy", np.repeat([DARK + gain * (WHITE - 1000)], 2, 0))
    for number in (1, 2):
        with h5py.File(tmp_path / f"off{number}.h5", "w") as file:
            file["frames"] = np.full((2, *SHAPE), 2 * DARK * (number - 1))
    assert_is(read(DARK + gain * views, 'flats = ["flat*.tif", "white.npy"]\ndarks = "off*.h5/frames"'), views)


def test_margins_that_are_dead_in_the_flats_are_filled_in(tmp_path, views, read):
    flat, raw = flats(9) + darks(9), views + darks(VIEWS)
    flat[..., :4], raw[..., :4] = darks(10)[:9, :, :4], darks(VIEWS)[..., :4]
    np.save(tmp_path / "flat.npy", flat)
    np.save(tmp_path / "dark.npy", darks(8))
    assert_is(read(raw, 'flats = "flat.npy"\ndarks = "dark.npy"'), views, atol=0.06)


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("angles", ["arc_deg = 360", "angle_step_deg = 6", f"angles_deg = {ANGLES.tolist()}"])
def test_flats_and_darks_at_the_ends_of_a_stack(read, scene, angles):
    views = counts(light(scene))
    stack = np.r_[darks(3), flats(12) + DARK, views + DARK, flats(15) + DARK]
    assert_is(read(stack, "", angles), views, atol=0.015)


def test_one_flat_is_extra_only_if_the_turn_is_whole_without_it(views, read):
    assert_is(read(np.r_[flats(1), views]), views, atol=0.04)
    assert_is(read(blank := np.r_[flats(1), views[1:]]), blank)


def test_views_lost_at_the_end_do_not_move_the_others(views, read):
    assert_is(read(np.r_[views[:-2], darks(2)]), views[:-2], ANGLES[:-2], warned=True)
    for left in (50, 20):
        with pytest.raises(cs.InputError, match="was the scan stopped"):
            read(np.r_[views[:left], 0 * views[left:]])


def test_views_of_another_exposure_are_no_flats_or_darks(read):
    views = counts(light() * np.r_[1.25, 1.25, np.ones(VIEWS - 4), 0.2, 0.2][:, None, None])
    assert_is(read(views), views)


def test_a_last_view_that_repeats_the_first_is_at_360_degrees(views, read):
    views = np.r_[views, counts(light()[:1], seed=1)]
    assert_is(read(views), views, np.r_[ANGLES, 360])


GOLDEN = np.arange(VIEWS) * 111.2461 % 360
NAMES = {
    "two folders from 0": (lambda k: f"part{k // 30}/view{k % 30}.tif", ANGLES, False),
    "folders out of order": (lambda k: f"{('morning', 'evening')[k // 30]}/view{k}.tif", ANGLES, False),
    "a folder a view": (lambda k: f"{k}/view.tif", ANGLES, False),
    "after a dash": (lambda k: f"2024-05-01-{k + 1}.tif", ANGLES, False),
    "after a dot": (lambda k: f"scan7.{k}.tif", ANGLES, False),
    "signed": (lambda k: f"view_{6 * k - 180}.tif", ANGLES, False),
    "decimals": (lambda k: f"view_{1.25 * k:g}.tif", ANGLES, False),
    "falling": (lambda k: f"view_{90 - 6 * k}.tif", 90 - ANGLES, True),
    "angle alone": (lambda k: f"view_{GOLDEN[k]:.2f}.tif", GOLDEN, True),
    "angle, then number": (lambda k: f"view_{GOLDEN[k]:.4f}_{k:03}.tif", GOLDEN, True),
    "number, then angle": (lambda k: f"{k}_{-GOLDEN[k] + 90:.1f}deg.tif", GOLDEN, True),
}


@pytest.mark.parametrize("kind", NAMES)
def test_files_are_taken_in_the_order_of_the_scan(tmp_path, views, read, save, kind):
    name, angles, is_listed = NAMES[kind]
    save(views, name)
    (tmp_path / (name(0) + ".xml")).touch()
    scan = read("**/*.tif*", angles=f"angles_deg = {angles.tolist()}" if is_listed else "arc_deg = 360")
    assert_is(scan, views, angles)
    (tmp_path / name(17)).unlink()
    with pytest.raises(cs.InputError, match=r"is missing|59 images"):
        read("**/*.tif*", angles=f"angles_deg = {angles.tolist()}" if is_listed else "arc_deg = 360")


def test_parts_whose_names_do_not_give_their_order_must_be_listed(tmp_path, views, read):
    names = ["start.tif", "middle.tif", "end.tif"]
    for name, part in zip(names, np.split(views, 3), strict=True):
        tifffile.imwrite(tmp_path / name, part)
    with pytest.raises(cs.InputError, match="does not follow on"):
        read("*.tif")
    assert_is(read(names), views)


@pytest.mark.parametrize(
    ("name", "count", "cause"),
    [
        (lambda k: f"io{k:06}.tif", 2, r'flats = "io\*.tif"'),
        (lambda k: f"Darks/{numbered(k)}", 20, r'darks = "Darks/view\*.tif"'),
        (lambda k: "view007 - Copy.tif", 1, "also matches view007 - Copy"),
        (lambda k: f"view{k:03}_low.tif", VIEWS, "also matches view000_low"),
        (lambda k: f"walnut{k:03}.tif", VIEWS, "walnut000.tif does not follow on"),
    ],
)
def test_other_files_that_the_pattern_matches(views, read, save, name, count, cause):
    save(views, numbered)
    save(counts(light("plate"))[:count], name)
    with pytest.raises(cs.InputError, match=cause):
        read("**/*.tif")


def test_two_scans_of_one_sample_and_two_images_of_one_view(views, read, save):
    save(np.r_[views, views], lambda k: f"scan{k // VIEWS}/{numbered(k % VIEWS)}")
    assert "look like a whole turn" in read("scan*/*.tif").warnings[0]
    save(views, lambda k: f"view{k // 2}_channel{k % 2}.tif")
    with pytest.raises(cs.InputError, match="two images of one view"):
        read("*.tif")


@pytest.mark.parametrize(
    ("change", "values", "cause"),
    [
        (lambda views: 65535 - views, "intensity", "Are they inverted"),
        (lambda views: np.maximum(-1e4 * np.log(views / WHITE), 0).astype("u2"), "intensity", "line-integrals"),
        (lambda views: (views.astype(int) - 32768).astype("i2"), "intensity", "far below zero"),
        (lambda views: np.log(views / WHITE), "line-integrals", "is their sign wrong"),
        (lambda views: views + 0j, "intensity", "complex128"),
    ],
)
def test_values_that_cannot_be_projections(views, read, change, values, cause):
    with pytest.raises(cs.InputError, match=cause):
        read(change(views), "", values=values)


def test_the_wrong_sign_in_a_scan_file(tmp_path):
    np.savez(tmp_path / "scan.npz", projections=np.log(light()), vectors=circle(VIEWS, shape=SHAPE).vectors)
    with pytest.raises(cs.InputError, match="is their sign wrong"):
        cs.read_scan(tmp_path / "scan.npz")


def test_inverted_images_in_a_vendors_folder(tmp_path):
    inverted = cs.Scan(-np.log(1.15 - light()), circle(VIEWS, shape=SHAPE))
    vendors.nikon(tmp_path, inverted, 6)
    assert "Are they inverted" in cs.read_scan(tmp_path).warnings[0]


def test_unsigned_counts_that_are_tagged_as_signed(views, read):
    assert_is(read(views.view("i2")), views)


@pytest.mark.parametrize(("white", "dtype"), [(80_000, "u2"), (330, "u1")])
def test_saturated_air_is_warned_of(read, white, dtype):
    (warning,) = read(counts(light(), white, dtype), "").warnings
    assert f"saturated at {np.iinfo(dtype).max}" in warning


def test_saturated_flats_are_warned_of(tmp_path, views, read):
    np.save(tmp_path / "flat.npy", counts(np.ones(SHAPE), 90_000))
    (warning,) = read(views, 'flats = "flat.npy"').warnings
    assert "flat.npy) are saturated" in warning


def with_margins(views, value):
    return np.pad(views[..., 3:-3], [(0, 0), (0, 0), (3, 3)], constant_values=value)


SOUND = {
    "noise-free, up to full scale": lambda light: (np.rint(65535 * light).astype("u2"), 65535),
    "8 bits": lambda light: (counts(light, 230, "u1"), 230),
    "air at the ceiling": lambda light: (counts(light, 65400), 65400),
    "dead margins": lambda light: (with_margins(counts(light), 0), WHITE),
    "hot margins": lambda light: (with_margins(counts(light), 65535), WHITE),
}


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("kind", SOUND)
def test_sound_images_are_read_as_they_are(read, scene, kind):
    views, white = SOUND[kind](light(scene))
    assert_is(read(views, f"white_level = {white}"), np.maximum(views / white, 1e-6) * WHITE)


def test_hot_margins_are_not_taken_for_air(views, read):
    scan = read(with_margins(views // 4, 65535), "")
    np.testing.assert_allclose(scan.projections[..., 3:-3], -np.log(views[..., 3:-3] / WHITE), atol=0.03)


@pytest.mark.parametrize(
    "text",
    [
        "0\n1.5707963268\n3.1415926536\n4.7123889804",
        "radiograph angle\n0\n90\n180\n270",
        "radius,angle,temperature (deg C)\n5,0,20\n5,90,21\n5,180,21\n5,270,22",
    ],
)
def test_the_unit_and_the_column_of_angles(tmp_path, text):
    (tmp_path / "angles.csv").write_text(text)
    np.testing.assert_allclose(read_angles(tmp_path / "angles.csv"), [0, 90, 180, 270])


def test_tables_of_something_else(tmp_path):
    (path := tmp_path / "table.csv").write_text("view,time (s)\n0,0.0\n1,60.5\n2,121.0")
    with pytest.raises(cs.InputError, match="no column headed 'angle'"):
        read_angles(path)
    path.write_text("15.0,20\n90.0,40\n35.0,60")
    with pytest.raises(cs.InputError, match="weights first"):
        read_spectrum(path)


def test_vectors_by_their_headings_beside_view_numbers_or_in_an_array(tmp_path):
    vectors = circle(3, shape=SHAPE).vectors
    names = [f"{part}_{axis} (mm)" for part in ("source", "det", "u", "v") for axis in "XYZ"]
    np.savetxt(tmp_path / "named.csv", vectors[:, ::-1], delimiter=",", header=",".join(names[::-1]), comments="")
    np.savetxt(tmp_path / "numbered.txt", np.c_[1:4, vectors])
    np.save(tmp_path / "array.npy", vectors)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_vectors(path), vectors)
