"""Reconstruct a scanner's folder: python 3_scanner_folder.py FOLDER. Without one, it makes a folder of TIFFs."""

import sys
from pathlib import Path

import numpy as np
import tifffile

import cbct_splat as cs

# Bruker, Nikon and Waygate folders need no such file. `cbct-splat init` writes one with every key.
SCAN_TOML = """
[images]
projections = "view*.tif"
values = "intensity"

[geometry]
source_origin_mm = 200
source_detector_mm = 500
pixel_mm = 2.2
arc_deg = 360

[beam]
kvp = 90
filters_mm = { Al = 0.5 }
"""

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "out/jaw")
if len(sys.argv) == 1:
    # The detector is 2.5 pixels off, and the file does not say so.
    true = cs.ConeBeam.circular(np.arange(120) * 3.0, 200, 500, (64, 64), 2.2, detector_offset_mm=(0, -5.5))
    folder.mkdir(parents=True, exist_ok=True)
    for view, image in enumerate(cs.simulate("teeth", geometry=true).scan.projections):
        tifffile.imwrite(folder / f"view{view:03}.tif", (50_000 * np.exp(-image)).astype(np.uint16))
    (folder / "scan.toml").write_text(SCAN_TOML)

scan = cs.read_scan(folder)
for name, understood in scan.notes.items():
    print(f"{name}: {understood}")
result = cs.reconstruct(scan)
print(f"{result.volume.shape} voxels, after an axis shift of {result.info['preparation']['axis_shift_px']:.1f} pixels")
print("What differs from the stated beam:", result.info["calibration"] or "nothing")
