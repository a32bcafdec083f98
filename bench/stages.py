"""Whole reconstructions of the built-in lung, and where their time goes: python bench/stages.py BACKEND SIZE ...

Each time is from host memory to host memory: the median of three runs after one that compiles. The stages are those of
one more run at the last size, which waits for the card after each.
"""

import sys
import time
from collections import Counter
from contextlib import ExitStack
from inspect import isgeneratorfunction
from pkgutil import resolve_name
from statistics import median
from unittest.mock import patch

import cbct_splat as cs

RUNS = {"fdk": {"method": "fdk"}, "nmar": {"method": "nmar"}, "fast": {"preset": "fast"}, "default": {}}
STAGES = {
    "preparation": "runtime.job.prepare",
    "statistics": "recon.splat.Splat._started",
    "fit": "recon.gaussians.fit.GaussianFit.run",
    "calibration": "recon.splat.refined",
    "voxel set-up": "recon.voxels.refinement.VoxelRefinement.__init__",
    "voxel refinement": "recon.voxels.refinement.VoxelRefinement.run",
}
backend = cs.get_backend(sys.argv[1])


def now():
    if backend.name == "cuda":
        backend.xp.cuda.Device().synchronize()
    return time.perf_counter()


def stage_seconds(scan, options):
    seconds = Counter()

    def timed(name, function):
        def call(*args, **kwargs):
            start, value = now(), function(*args, **kwargs)
            value = list(value) if isgeneratorfunction(function) else value
            seconds[name] += now() - start
            return value

        return call

    with ExitStack() as patches:
        for name, place in STAGES.items():
            patches.enter_context(patch(f"cbct_splat.{place}", timed(name, resolve_name(f"cbct_splat.{place}"))))
        total = cs.reconstruct(scan, backend=backend, **options).info["seconds"]
    return seconds | Counter(other=total - seconds.total())


print("| Size |", " | ".join(RUNS), "|\n|---|" + "---|" * len(RUNS))
for size in map(int, sys.argv[2:]):
    simulation, cells = cs.simulate("lung", size), []
    for options in RUNS.values():
        results = [cs.reconstruct(simulation.scan, backend=backend, **options) for _ in range(4)]
        seconds, psnr = median(each.info["seconds"] for each in results[1:]), cs.score(results[-1].volume, simulation)
        cells.append(f"{seconds:.3g} s, {psnr['psnr']:.1f} dB")
    print(f"| {size}³ |", " | ".join(cells), "|")
for name in ("fast", "default"):
    stages = stage_seconds(simulation.scan, RUNS[name])
    print(f"{name}:", ", ".join(f"{stage} {seconds:.2g} s" for stage, seconds in stages.items()))
