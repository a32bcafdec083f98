"""Writes a circular scan as each scanner does."""

import json

import numpy as np
import tifffile

NEAR, FAR, PIXEL, WHITE = 200, 500, 1.8, 57000


def _images(folder, scan, name, first):
    for number, view in enumerate(scan.projections, first):
        tifffile.imwrite(folder / name.format(number), np.rint(WHITE * 0.97 * np.exp(-view)).astype(np.uint16))


def _ini(path, text):
    path.write_bytes("\r\n".join(line.strip() for line in text.splitlines()).encode("latin-1"))


def bruker(folder, scan, step):
    views, rows, columns = scan.projections.shape
    _images(folder, scan, "tooth_{:08}.tif", 0)
    tifffile.imwrite(folder / "tooth_arc.tif", np.zeros((3, 3), np.uint16))
    tifffile.imwrite(folder / "tooth__rec00000001.tif", np.zeros((3, 3), np.uint16))
    for name in ("tooth_.log", "tooth__rec.log"):
        _ini(
            folder / name,
            f"""[System]
            Camera Pixel Size (um)=1700
            Home Directory=C:\\\xb5CT
            [Acquisition]
            Filename Prefix=tooth_
            Number Of Files= {views}
            Number of Rows= {rows}
            Number Of Columns= {columns}
            Partial Width= 80%
            Optical Axis (line)= {rows // 2}
            Camera to Source (mm)={FAR}
            Object to Source (mm)={NEAR}
            Source Voltage (kV)=  90
            Image Pixel Size (um)={1000 * PIXEL * NEAR / FAR}
            Reference Intensity={WHITE}
            Rotation Step (deg)={step}
            Filter=Al 0.5mm
            Rotation Direction=CC
            [File name convention]
            Filename Prefix=tooth__rec""",
        )


def nikon(folder, scan, step):
    views, rows, columns = scan.projections.shape
    _images(folder, scan, "a tooth_{:04}.tif", 1)
    for name in ("a tooth.xtekct", "a tooth_01.xtekct"):
        _ini(
            folder / name,
            f"""[XTekCT]
            Name=a tooth
            InputSeparator=_
            InputFolderName=
            SrcToObject={NEAR}
            SrcToDetector={FAR}
            DetectorPixelsX={columns}
            DetectorPixelsY={rows}
            DetectorPixelSizeX={PIXEL}
            DetectorPixelSizeY={PIXEL}
            Projections={views}
            InitialAngle=0
            AngularStep={-step}
            WhiteLevel={WHITE}
            InputName=a tooth
            [Xrays]
            XraykV=90
            [DICOM]
            DICOMTags=<?xml version="1.0"?>
            [CTPro]
            Filter_ThicknessMM=0.5
            Filter_Material=Aluminium""",
        )


def waygate(folder, scan, step):
    views, rows, columns = scan.projections.shape
    _images(folder, scan[np.r_[:views, 0]], "scan_410{:05}.tif", 1)
    _ini(
        folder / "scan_410.pcp",
        "datos|x\nImgNr\tRotPos\tU\n" + "".join(f"{k + 1}\t{k * step}\t90\n" for k in range(views + 1)),
    )
    _ini(
        folder / "scan_410.pca",
        f"""[Geometry]
        FDD={FAR}
        FOD={NEAR}
        VoxelSizeX={PIXEL * NEAR / FAR}
        CalibValue=1.5
        [CT]
        NumberImages={views}
        RotationSector={views * step}
        [CalibValue]
        NumberImages=18
        [Image]
        DimX={columns}
        DimY={rows}
        FreeRay={WHITE}
        [Xray]
        Voltage=90
        Filter=0.5 mm Al""",
    )


def r2_gaussian(folder, scan, step):
    (folder / "proj_train").mkdir()
    views, shape = [], scan.geometry.detector_shape
    for number, view in enumerate(scan.projections):
        np.save(folder / f"proj_train/{number}.npy", view)
        views.append({"file_path": f"proj_train\\{number}.npy", "angle": np.radians(number * step)})
    scanner = {"DSO": NEAR, "DSD": FAR, "nDetector": shape, "sDetector": [PIXEL * side for side in shape]}
    scanner |= {
        "nVoxel": scan.grid.shape[::-1],
        "sVoxel": scan.grid.size_mm.tolist(),
        "offOrigin": [0, 0, 0],
        "offDetector": [0, 0],
    }
    (folder / "meta_data.json").write_text(json.dumps({"scanner": scanner, "proj_train": views}))
    np.savetxt(folder / "spectrum_90_Al.txt", np.c_[scan.spectrum.energies_kev, scan.spectrum.weights])


def toml(folder, step, images):
    geometry = f"source_origin_mm = {NEAR}\nsource_detector_mm = {FAR}\npixel_mm = {PIXEL}\nangle_step_deg = {step}"
    (folder / "scan.toml").write_text(
        f"[images]\n{images}\n[geometry]\n{geometry}\n[beam]\nkvp = 90\nfilters_mm = {{ Al = 0.5 }}\n"
    )


def plain_tiffs(folder, scan, step):
    gain = np.random.default_rng(0).uniform(30_000, 50_000, scan.geometry.detector_shape)
    for number, view in enumerate(scan.projections):
        tifffile.imwrite(
            folder / f"view{number}.tif", np.rint(500 + gain * np.exp(-view)).astype(np.uint16), compression="lzw"
        )
    for number, change in enumerate((-100, 100)):
        tifffile.imwrite(folder / f"flat{number}.tif", np.rint(500 + gain + change).astype(np.uint16))
    tifffile.imwrite(folder / "dark.tif", np.full(gain.shape, 500, np.uint16))
    toml(folder, step, 'projections = "*.tif"\nvalues = "intensity"\nflats = "flat*.tif"\ndarks = "dark.tif"')


ALL = [bruker, nikon, waygate, r2_gaussian, plain_tiffs]
