"""A full-size scan, from TIFF files to volume.npy: python bench/large.py BACKEND [SIDE] [MEMORY_GB or free ...]

It is the built-in lung, in SIDE x 1440 / 1024 views of SIDE^2 pixels, into SIDE^3 voxels. It is simulated at a quarter
of that width and enlarged, so it serves for time and memory, not for quality.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import tifffile

import cbct_splat as cs

PHOTONS = 50_000
CARD = "nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits --loop-ms=100"


def write_scan(folder, side):
    angles = np.linspace(0, 360, side * 1440 // 1024, endpoint=False)
    small = cs.ConeBeam.circular(angles, 201, 501.3, (side // 4,) * 2, 4 * 145.5 / side)
    light = PHOTONS * np.exp(-cs.simulate("lung", 8, geometry=small, photons=None).scan.projections)
    places = (np.arange(side) - 1.5) / 4, np.arange(side // 4)
    enlarge = np.array([np.interp(*places, pixel) for pixel in np.eye(side // 4)], np.float32)

    def write(view):
        counts = enlarge.T @ light[view] @ enlarge
        counts += np.sqrt(counts) * np.random.default_rng(view).standard_normal(counts.shape, np.float32)
        tifffile.imwrite(folder / f"view{view:04}.tif", counts.round().clip(0).astype(np.uint16))

    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(len(angles))))
    (folder / "scan.toml").write_text(
        f'[images]\nprojections = "*.tif"\nvalues = "intensity"\nwhite_level = {PHOTONS}\n'
        f"[geometry]\nsource_origin_mm = 201\nsource_detector_mm = 501.3\npixel_mm = {145.5 / side}\narc_deg = 360\n"
        f"[beam]\nkvp = 90\nfilters_mm = {{ Al = 0.5 }}\n[grid]\nshape = {[side] * 3}\nvoxel_mm = {50 / side}\n"
    )


def measure(scan, backend, memory_gb):
    """The command's seconds, and its peaks of resident memory and of the card's in GB."""
    options = ["--backend", backend, "--format", "npy", "--no-report", "-q"]
    options += [] if memory_gb == "free" else ["--memory-gb", memory_gb]
    with tempfile.TemporaryDirectory() as output, tempfile.TemporaryFile() as readings:
        card = subprocess.Popen(CARD.split(), stdout=readings) if backend == "cuda" else None
        start, peak = time.perf_counter(), 0
        job = psutil.Popen([sys.executable, "-m", "cbct_splat", "reconstruct", scan, "-o", output, *options])
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, job.memory_info().rss)
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        if card:
            card.terminate()
            card.wait()
        if job.returncode:
            sys.exit(job.returncode)
        readings.seek(0)
        return seconds, peak / 1e9, max(map(int, readings.read().split()), default=0) * 2**20 / 1e9


if __name__ == "__main__":
    backend, side = sys.argv[1], int((sys.argv[2:] or [1024])[0])
    with tempfile.TemporaryDirectory() as work:
        write_scan(Path(work, "scan"), side)
        for memory_gb in sys.argv[3:] or ["free"]:
            seconds, resident, on_card = measure(Path(work, "scan"), backend, memory_gb)
            print(f"memory {memory_gb}: {seconds:.1f} s, {resident:.2f} GB resident, {on_card:.1f} GB on the card")
