"""Every kernel, and one whole step of four views: pytest bench/test_kernels.py"""

import pytest
from workload import NAMES, kernels

SIZES = {"small": (32, 1500), "large": (256, 100_000)}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", NAMES)
def test_kernel(timed, benchmark, backend, name, size):
    if backend.name == "reference" and size == "large":
        pytest.skip("the reference is for checking")
    benchmark.group = f"{size} {name}"
    timed(kernels(backend, *SIZES[size])[name].call)
