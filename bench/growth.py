"""Time and peak memory as views, pixels and Gaussians grow tenfold, and the time to each PSNR:
python bench/growth.py [cpu|cuda]
"""

import sys
import tracemalloc

import numpy as np

import cbct_splat as cs

backend = cs.get_backend(sys.argv[1] if sys.argv[1:] else "auto")
usual = cs.simulate("lung", 48)
count = len(cs.reconstruct(usual.scan, backend=backend).gaussians)


def measure(label, simulation, settings=None):
    """The peak is of arrays on the host, or of CuPy's pool, besides the scan."""
    seconds = cs.reconstruct(simulation.scan, backend=backend, settings=settings).info["seconds"]
    if backend.name == "cuda":
        backend.xp.get_default_memory_pool().free_all_blocks()
    tracemalloc.start()
    result = cs.reconstruct(simulation.scan, backend=backend, settings=settings)
    peak = (
        backend.xp.get_default_memory_pool().total_bytes()
        if backend.name == "cuda"
        else tracemalloc.get_traced_memory()[1]
    )
    tracemalloc.stop()
    print(
        f"| {label} | {seconds:.2f} | {peak / 1e6:.0f} | {cs.score(result.volume, simulation)['psnr']:.1f} |",
        flush=True,
    )


print("| Lung, size 48 | Seconds | Peak MB | PSNR |\n|---|---|---|---|")
measure("as it is", usual)
measure("10 x the views", cs.simulate("lung", 48, views=10 * len(usual.scan.geometry)))
fine = cs.ConeBeam.circular(np.arange(135) * 360 / 135, 201, 501.5, (304, 304), 145.5 / 304)
measure("10 x the pixels", cs.simulate("lung", 48, geometry=fine))
measure("10 x the Gaussians", usual, cs.Settings(gaussians=10 * count, steps=600))
for effort, passes in ((0.1, 0.5), (0.2, 1.5), (0.5, 3), (3, 8)):
    measure(f"effort {effort}, {passes} voxel refinementes", usual, cs.Settings(effort=effort, detail_passes=passes))
