"""A full-size scan, streamed: python bench/large.py BACKEND [SIDE] [MEMORY_GB]

It is the built-in lung, in SIDE x 1440 / 1024 views of SIDE^2 pixels, into SIDE^3 voxels. It is simulated at a quarter
of that width and enlarged, so it serves for time and memory, not for quality.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import cbct_splat as cs

backend, side, memory_gb = sys.argv[1], int((sys.argv[2:] or [1024])[0]), (sys.argv[3:] or ["8"])[0]
angles = np.linspace(0, 360, side * 1440 // 1024, endpoint=False)
small, full = (cs.ConeBeam.circular(angles, 201, 501.3, (n, n), 145.5 / n) for n in (side // 4, side))
scan = cs.simulate("lung", 8, geometry=small).scan

with tempfile.TemporaryDirectory() as work:
    views = np.lib.format.open_memmap(Path(work, "views.npy"), "w+", np.float32, (len(angles), side, side))
    for view, image in zip(views, scan.projections, strict=True):
        view[:] = image.repeat(4, 0).repeat(4, 1)
    grid = {"volume_shape": (side,) * 3, "voxel_mm": 50 / side}
    beam = {"energies_kev": scan.spectrum.energies_kev, "spectrum": scan.spectrum.weights}
    np.savez(Path(work, "scan.npz"), projections=views, vectors=full.vectors, **grid, **beam)
    options = "--backend", backend, "--memory-gb", memory_gb, "--format", "npy", "--no-report"
    start, peak = time.perf_counter(), 0
    job = psutil.Popen([sys.executable, "-m", "cbct_splat", "reconstruct", "scan.npz", "-o", "out", *options], cwd=work)
    card = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    on_card = 0
    while job.poll() is None:
        peak = max(peak, job.memory_info().rss)
        on_card = max(on_card, int(subprocess.check_output(card).split()[0])) if backend == "cuda" else 0
        time.sleep(0.02)
print(f"{views.nbytes / 1e9:.2f} GB of views: {time.perf_counter() - start:.0f} s, {peak / 1e9:.2f} GB resident")
print(f"{on_card} MiB on the card" if on_card else "")
sys.exit(job.returncode)
