"""Programs that call us from threads or processes of their own. Numba's answer to those is to abort."""

import os
import subprocess
import sys

import pytest

START = """
import cbct_splat as cs
scan = cs.simulate("teeth", 24).scan
def total(_):
    return float(cs.fdk(scan, backend="cpu").sum())
"""


def run(program, **environment):
    command = [sys.executable, "-c", START + program]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def test_threads_take_turns():
    program = """
from concurrent.futures import ThreadPoolExecutor
assert set(ThreadPoolExecutor(4).map(total, range(24))) == {total(0)}
"""
    outcome = run(program, NUMBA_THREADING_LAYER="workqueue")
    assert outcome.returncode == 0, outcome.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP cannot fork")
def test_a_forked_worker_says_how_to_start_it_and_does_not_hang_its_pool():
    program = """
import multiprocessing
multiprocessing.get_context("fork").Pool(1).map_async(total, [0]).get(60)
"""
    assert 'get_context("spawn")' in run(program, NUMBA_THREADING_LAYER="omp").stderr


def test_a_read_only_installation_says_where_the_kernels_can_go():
    outcome = run("", NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator", NUMBA_CACHE_DIR="")
    assert "set NUMBA_CACHE_DIR" in outcome.stderr
