import os
import sys
from functools import cache

import host_cuda
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import settings

import cbct_splat as cs
from cbct_splat.cli import main

os.environ["PYTHONSAFEPATH"] = "1"  # so that subprocesses run the package under test, not the working folder's
if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads that spin would take cores from the other workers
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture
def cuda_on_host(monkeypatch):
    """The CUDA back end, with its kernels compiled for this processor."""
    for name, module in host_cuda.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    return cs.get_backend("cuda")


@pytest.fixture
def card():
    try:
        return cs.get_backend("cuda")
    except cs.BackendError as error:
        pytest.skip(str(error))


def _backend(request):
    on_demand = request.param in ("cuda_on_host", "card")
    return request.getfixturevalue(request.param) if on_demand else cs.get_backend(request.param)


fast_backend = pytest.fixture(params=["cpu", "cuda_on_host", "card"], name="fast_backend")(_backend)
cuda = pytest.fixture(params=["cuda_on_host", "card"], name="cuda")(_backend)
any_backend = pytest.fixture(params=["reference", "cpu", "cuda_on_host", "card"], name="any_backend")(_backend)


@pytest.fixture
def reference():
    return cs.get_backend("reference")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def simulated():
    return cache(cs.simulate)


@pytest.fixture(scope="session")
def lung(simulated):
    return simulated("lung", 40)


@pytest.fixture(scope="session")
def lung_result(lung):
    return cs.reconstruct(lung.scan)


@pytest.fixture
def command():
    """Runs the command line and returns what it printed. With `fails`, it must end in a plain error."""

    def run(*arguments, fails=False):
        outcome = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert bool(outcome.exit_code) == fails, outcome.output
        return outcome.output

    return run
