"""Whole reconstructions, from host memory to host memory: pytest bench/test_reconstructions.py"""

import pytest

import cbct_splat as cs

RUNS = {name: {"preset": name} for name in ("fast", "default")} | {name: {"method": name} for name in ("fdk", "nmar")}
SIZES = {"reference": (12,), "cpu": (12, 64, 128), "cuda": (12, 64, 128, 256)}


@pytest.mark.parametrize("size", SIZES["cuda"])
@pytest.mark.parametrize("run", RUNS)
def test_reconstruction(timed, benchmark, backend, simulated, run, size):
    if size not in SIZES[backend.name]:
        pytest.skip("too slow on this back end")
    simulation, benchmark.group = simulated("lung", size), f"lung {size} {run}"
    result = timed(cs.reconstruct, simulation.scan, backend=backend, rounds=1, **RUNS[run])
    benchmark.extra_info.update(cs.score(result.volume, simulation))
