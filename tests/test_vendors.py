"""Each key of a vendor's file, against a scanner that is modelled here and shares no code with the readers."""

import json

import numpy as np
import pytest
import vendors
from scenes import relative_error
from scipy.spatial.transform import Rotation
from vendors import FAR, NEAR, PIXEL

import cbct_splat as cs
from cbct_splat.io.recipe import stated_filters

VIEWS, STEP, ROWS, COLUMNS, VOXEL = 30, 12, 28, 32, PIXEL * NEAR / FAR
TURN = np.arange(VIEWS) * STEP
BEAD_MM, BEAD_RADIUS_MM = np.array([4.0, -2.5, 3.0]), 1.5
GRID = cs.Grid((10, 10, 10), VOXEL, tuple(BEAD_MM))
FILES = {"bruker": "tooth_.log", "nikon": "a tooth.xtekct", "waygate": "scan_410.pca"}
SCAN = {"bruker": "[Acquisition]", "nikon": "[XTekCT]", "waygate": "[Geometry]"}


def scanned(turn_deg=TURN, stage=0.0, right=0.0, up=0.0, lean_left_deg=0.0, lean_away_deg=0.0):
    """A bead on a stage that turns clockwise from above, in a room with the beam along -x and z up.

    Seen from the source, the stage stands `stage` mm to the right, its axis leans at the top, and the detector is moved
    `right` and `up` by pixels.
    """
    centre = [NEAR - FAR, right * PIXEL, up * PIXEL]
    room = np.array([[NEAR, -stage, 0], np.subtract(centre, [0, stage, 0]), [0, PIXEL, 0], [0, 0, -PIXEL]])
    leaning = Rotation.from_euler("xy", [lean_left_deg, -lean_away_deg], degrees=True)
    poses = [leaning * Rotation.from_euler("z", -angle, degrees=True) for angle in turn_deg]
    vectors = np.array([pose.inv().apply(room) for pose in poses])
    source, centre, along, down = vectors.transpose(1, 0, 2)[:, :, None, None]
    row, column = (np.indices((ROWS, COLUMNS)) - np.reshape([ROWS - 1, COLUMNS - 1], (2, 1, 1)) / 2)[..., None]
    rays = centre + column * along + row * down - source
    miss = np.linalg.norm(np.cross(rays, BEAD_MM - source), axis=-1) / np.linalg.norm(rays, axis=-1)
    geometry = cs.ConeBeam(vectors.reshape(-1, 12), (ROWS, COLUMNS))
    return cs.Scan(np.exp(-((miss / BEAD_RADIUS_MM) ** 2)), geometry, cs.Spectrum.line(60), GRID)


def written(folder, vendor, entries="", scan=None):
    """The scanner's file, with `entries` in place of its own. They are apart by bars, and start in its main section."""
    getattr(vendors, vendor)(folder, scan or scanned(), STEP)
    path = folder / FILES[vendor]
    extra = f"{SCAN[vendor]}|{'CalibValue=0|' * (vendor == 'waygate')}{entries}"
    path.write_bytes(path.read_bytes() + f"|{extra}|".replace("|", "\r\n").encode("latin-1"))
    return path


def table(path, headings, *columns):
    lines = ["\t".join(map(str, cells)) for cells in zip(range(1, len(columns[0]) + 1), *columns, strict=True)]
    path.write_text("\n".join([headings, *lines]))


def assert_is_read_as(path, true, **overrides):
    scan = cs.read_scan(path, spectrum=true.spectrum, **overrides)
    assert not scan.warnings
    points = BEAD_MM * np.array([[1], [-1]])
    np.testing.assert_allclose(scan.geometry.locate(points)[:2], true.geometry.locate(points)[:2], atol=0.06)
    found, wanted = (
        cs.reconstruct(each, GRID, method="fdk", preparation=False).volume
        for each in (scan.with_projections(scan.projections + np.log(0.97)), true)
    )
    assert relative_error(found, wanted) < 0.03 and wanted[4:6, 4:6, 4:6].max() == wanted.max()


TOP_MM = ROWS * PIXEL / 2 * np.tan(np.radians(3))  # of an axis that leans by 3 degrees, on the detector
APPLIED = [
    ("bruker", "", {}),
    ("bruker", "Rotation Direction=CW", {"turn_deg": -TURN}),
    ("bruker", "Scanning Start Angle=25", {"turn_deg": TURN + 25}),
    ("bruker", "Optical Axis (line)=11", {"up": 3}),
    ("bruker", "[Reconstruction]|Postalignment=2.5|Postalignment Applied=1", {"right": -2.5}),
    ("bruker", "[Reconstruction]|Connected Reconstruction (parts)=1|Sub-scan post alignment [0]=-2", {"right": 2}),
    ("bruker", "Partial Width=80%|Image crop origin X=4", {}),
    ("bruker", "Partial Width=80%|Image crop origin X=7", {"right": 3}),
    ("bruker", f"Image Pixel Size (um)={VOXEL * 960}|Scaled Image Pixel Size (um)={VOXEL * 1000}", {}),
    ("nikon", "InitialAngle=40|AngularStep=12", {"turn_deg": -40 - TURN}),
    ("nikon", "ObjectOffsetX=2", {"stage": 2}),
    ("nikon", "CentreOfRotationTop=-5|CentreOfRotationBottom=-5", {"stage": -2}),
    ("nikon", f"CentreOfRotationTop={TOP_MM}|CentreOfRotationBottom={-TOP_MM}", {"lean_left_deg": -3}),
    ("nikon", "ObjectRoll=3|DetectorOffsetX=5.4|DetectorOffsetY=3.6", {"lean_left_deg": 3, "right": 3, "up": 2}),
    ("nikon", "ObjectTilt=1", {"lean_away_deg": 1}),
    ("waygate", "CalibValue=3", {"stage": 3 * VOXEL}),
    ("waygate", "CalibValue=-4|[CT]|Type=16|[Axis]|XSample=-3", {"stage": -4 * VOXEL}),
    ("waygate", "CalibValue=0.5|[CT]|Type=16|[Axis]|XSample=-3", {"stage": 0.5 * VOXEL - 3}),
    ("waygate", "cx=17.5|cy=16.5", {"right": -2, "up": 3}),
    ("waygate", "[Image]|Top=0|Bottom=55|[Detector]|NrPixelsY=28|[VSensor]|EnableTiles=1|NumTiles=1", {}),
]


@pytest.mark.parametrize(("vendor", "entries", "setup"), APPLIED)
def test_a_key_is_applied_with_its_sign(tmp_path, vendor, entries, setup):
    true = scanned(**setup)
    assert_is_read_as(written(tmp_path, vendor, entries, true), true)


def test_laminography_is_read_once_the_user_states_the_tilt(tmp_path):
    true = scanned(lean_away_deg=20)
    assert_is_read_as(written(tmp_path, "nikon", "ObjectTilt=20", true), true, tilt_deg=-20)


def r2_gaussian(folder, scan, **changes):
    vendors.r2_gaussian(folder, scan, STEP)
    meta = json.loads((path := folder / "meta_data.json").read_text())
    path.write_text(json.dumps(meta | {"scanner": meta["scanner"] | changes}))
    return path


def test_r2_gaussians_offsets_point_right_and_up(tmp_path):
    true = scanned(right=2, up=3)
    scan = cs.read_scan(r2_gaussian(tmp_path, true, offDetector=[2 * PIXEL, 3 * PIXEL], offOrigin=BEAD_MM.tolist()))
    assert relative_error(cs.reconstruct(scan, method="fdk", preparation=False).volume, cs.fdk(true)) < 0.01


@pytest.mark.parametrize(
    "changes",
    [{"mode": "parallel"}, {"rotDetector": [0.1, 0, 0]}, {"COR": 1}, {"dDetector": [1, 1]}, {"offDetector": [0, 0, 1]}],
    ids=str,
)
def test_r2_gaussians_other_keys_are_refused_by_name(tmp_path, changes):
    with pytest.raises(cs.InputError, match=f"its {next(iter(changes))}"):
        cs.read_scan(r2_gaussian(tmp_path, scanned(), **changes))


REFUSED = {
    "bruker": [
        "Scanning Trajectory=SPIRAL",
        "Table Feed (micron)=2",
        "High Aspect Ratio=YES",
        "Flat Field Correction=OFF",
        "Image Format=BMP",
        "Image Rotation=90",
        "Camera binning=2x1",
        "Rotation Direction=left",
        "Scaled Image Pixel Size (um)=100",
        "Partial Width=OFF|Image crop origin X=6",
        "Image crop origin Y=4",
        "Optical Axis (line)=528",
        "Camera Offset=ON",
        "Number Of Horizontal Offset Positions=2",
        "TS modified at=June12,13:18:32 ---  12 of 30 projections",
    ],
    "nikon": ["ObjectTilt=30", "ObjectOffsetY=1", "Units=inch", "Increment=2", "[CTPro]|AngleFile_Use=True"],
    "waygate": [
        "Tilt=5",
        "DetectorRot=3",
        "[CT]|Type=2",
        "[CT]|NoRotation=1",
        "[Helixscan]|Active=1",
        "[Trajectory]|Active=1",
        "[Image]|Rotation=90",
        "[Detector]|NrPixelsY=40|[Image]|Bottom=39|Top=12",
        "[Axis]|XDetector=10",
        "[VSensor]|EnableTiles=1|SingleImgX=32|NumTiles=2",
    ],
}


@pytest.mark.parametrize(("vendor", "entries"), [(vendor, each) for vendor in REFUSED for each in REFUSED[vendor]])
def test_a_key_that_cannot_be_applied_is_refused_by_name(tmp_path, vendor, entries):
    with pytest.raises(cs.InputError) as refusal:
        cs.read_scan(written(tmp_path, vendor, entries))
    assert entries.split("|")[-1] in str(refusal.value)


def test_the_option_that_a_refusal_names_settles_it(tmp_path):
    true = scanned(right=4)
    assert_is_read_as(written(tmp_path, "bruker", "Camera Offset=ON", true), true, detector_offset_mm=(0, 4 * PIXEL))


UNEVEN = np.r_[TURN, 360] + 3 * (np.arange(VIEWS + 1) % 3)


@pytest.mark.parametrize(("name", "header"), [("a tooth.ang", "Proj\tAngle"), ("_ctdata.txt", "N\n30\nProj\tAngle")])
def test_nikons_angle_file_is_the_scans_own(tmp_path, name, header):
    true = scanned(-10 - UNEVEN[:-1])
    path = written(tmp_path, "nikon", "InitialAngle=10|[CTPro]|AngleFile_Use=True", true)
    table(tmp_path / name, header, UNEVEN)
    table(tmp_path / "a bone.ang", "Proj\tAngle", TURN)
    (tmp_path / "a bone.xtekct").touch()
    assert_is_read_as(path, true)


def test_waygates_views_that_are_not_for_use_are_left_out(tmp_path):
    true, used = scanned(UNEVEN[:-1]), np.arange(VIEWS + 1) != 7
    path = written(tmp_path, "waygate", scan=true)
    table(path.with_suffix(".pcp"), "datos|x 2\nImgNr\tRotPos\tUse", UNEVEN, used.astype(int))
    assert_is_read_as(path, true[np.flatnonzero(used[:-1])])


def test_waygates_stage_log_and_reconstruction_fill_in_what_the_pca_lacks(tmp_path):
    true = scanned(UNEVEN[:-1], stage=2 * VOXEL)
    path = written(tmp_path, "waygate", scan=true)
    path.with_suffix(".pcp").unlink()
    table(path.with_suffix(".pcj"), "[Data]\n;ImgNr\tYS\tRS", 0 * UNEVEN + 240, UNEVEN)
    path.with_suffix(".pcr").write_text("[Reconstruction Settings]\nCorrectionValue=2")
    assert_is_read_as(path, true)


@pytest.mark.parametrize(
    ("suffix", "headings", "columns", "cause"),
    [
        (".pcp", "RotPos", [TURN[:20]], "30 views, and it has 20"),
        (".pcp", "RotPos", [np.arange(60) * 6], "30 views, and it has 60"),
        (".pcp", "RotPos", [np.where(TURN == 24, np.nan, TURN)], "lacks a number"),
        (".pcp", "RotPos\tCValue", [TURN, TURN / 100], "CValue"),
        (".pcp", "RotPos\tXDShift", [TURN, TURN % 5], "XDShift"),
        (".pcj", "YS\tRS", [TURN / 100, TURN], "moves YS"),
    ],
)
def test_waygates_tables_that_do_not_fit_are_refused(tmp_path, suffix, headings, columns, cause):
    path = written(tmp_path, "waygate", f"[Image]|Right={COLUMNS - 1}")
    table(path.with_suffix(suffix), f"ImgNr\t{headings}", *columns)
    with pytest.raises(cs.InputError, match=cause):
        cs.read_scan(path)


@pytest.mark.parametrize("pixels", [0.4, 6])
@pytest.mark.parametrize(
    ("vendor", "name", "text"),
    [
        ("bruker", "tooth__TS.csv", "CURVE, Y1, Y2\r\r\n0.0, 0.0, {}\n1.0, 0.0, 0.0\n"),
        ("waygate", "scan_410.pcr", "[SCO_Values]\nSCO_NumPoints=1\nSCO_0_Y={}"),
    ],
)
def test_a_measured_drift_that_shows_is_warned_of(tmp_path, vendor, name, text, pixels):
    path = written(tmp_path, vendor)
    (tmp_path / name).write_text(text.format(pixels))
    assert ["drift of 6 pixels" in each for each in cs.read_scan(path).warnings] == [True] * (pixels > 1)


def test_only_the_skyscan_1172_counts_a_file_too_many(tmp_path):
    assert_is_read_as(written(tmp_path, "bruker", "Number of Files=31|[System]|Scanner=Skyscan1172"), scanned())
    with pytest.raises(cs.InputError, match=r"tooth_00000030\.tif is missing"):
        cs.read_scan(written(tmp_path, "bruker", "Number of Files=31|[System]|Scanner=SkyScan1272"))


def renamed(source, target, old, new):
    target.mkdir(exist_ok=True)
    for file in source.iterdir():
        (target / file.name.replace(old, new)).write_bytes(file.read_bytes().replace(old.encode(), new.encode()))


def test_a_stacked_scan_is_read_part_by_part(tmp_path):
    stack = tmp_path / "stack"
    for part in range(2):
        (own := tmp_path / str(part)).mkdir()
        written(own, "bruker", f"Number of connected scans=2|Current scan number={part + 1}")
        (own / "tooth__rec.log").unlink()
        renamed(own, stack, "tooth_", f"fish~0{part}")
    (stack / "fish.log").write_bytes((stack / "fish~00.log").read_bytes())
    with pytest.raises(cs.InputError, match=r"one file of fish~00\.log, fish~01\.log"):
        cs.read_scan(stack)
    with pytest.raises(cs.InputError, match="Number of connected scans=2: it is the master log"):
        cs.read_scan(stack / "fish.log")
    assert "part 2 of a stacked scan of 2" in cs.read_scan(stack / "fish~01.log").warnings[0]
    assert "one part" in cs.read_scan(written(tmp_path, "waygate", "[Multiscan]|Active=1")).warnings[0]


@pytest.mark.parametrize(
    ("vendor", "prefix", "entries"),
    [("bruker", "tooth_", ""), ("bruker", "tooth_", "Filename Index Length=8"), ("waygate", "scan_410", "")],
)
def test_scans_named_1_and_10_stay_apart(tmp_path, vendor, prefix, entries):
    for name, scan in (("scan1", scanned()), ("scan10", scanned(-TURN))):
        (own := tmp_path / name).mkdir()
        path = written(own, vendor, entries, scan)
        renamed(own, tmp_path / "both", prefix, name)
    assert_is_read_as(path := tmp_path / "both" / f"scan1{path.suffix}", scanned())
    for image in (tmp_path / "scan1").glob("*.tif"):
        path.with_name(image.name.replace(prefix, "scan1")).unlink(missing_ok=True)
    with pytest.raises(cs.InputError, match="holds none of the 30 images"):
        cs.read_scan(path)


def test_nikons_stated_digits_pick_its_images(tmp_path):
    path = written(tmp_path, "nikon", "InputDigits=5")
    for image in list(tmp_path.glob("*.tif")):
        image.rename(image.with_name(image.name.replace("_", "_0")))
        image.touch()
    assert_is_read_as(path, scanned())


@pytest.mark.parametrize("vendor", ["bruker", "nikon"])
def test_a_prefix_in_another_code_page_gives_way_to_the_files_own_name(tmp_path, vendor):
    (own := tmp_path / "own").mkdir()
    written(own, vendor)
    renamed(own, tmp_path / "scan", "tooth", "\u0437\u0443\u0431")
    assert_is_read_as(tmp_path / "scan", scanned())


@pytest.mark.parametrize("vendor", FILES)
def test_info_states_the_handedness_even_without_images(tmp_path, command, vendor):
    path = written(tmp_path, vendor)
    for image in tmp_path.glob("*.tif"):
        image.unlink()
    printed = command("info", path)
    assert "seen from the source" in printed and "No images" in printed


@pytest.mark.parametrize(
    ("text", "layers"),
    [
        ("0.2Cu", {"Cu": 0.2}),
        ("SN 250 \xb5m", {"Sn": 0.25}),
        ("PVC 1cm + 1 mm FR4", {"PVC": 10, "FR4": 1}),
        ("stainless steel filter (0,5 mm)", {"stainless steel": 0.5}),
        ("Al 6061", None),
        ("PA6", None),
        ("PBS 1mm", None),
    ],
)
def test_filters_have_a_labs_names(text, layers):
    assert stated_filters(text)[0].get("filters_mm") == layers
