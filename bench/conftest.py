import resource

import pytest

import cbct_splat as cs


@pytest.fixture(params=["reference", "cpu", "cuda"])
def backend(request):
    try:
        return cs.get_backend(request.param)
    except cs.BackendError as error:
        pytest.skip(str(error))


@pytest.fixture
def timed(benchmark, backend):
    """Times a call to its end on the device, after one call that compiles it."""

    def run(function, *args, rounds=5, **kwargs):
        def call():
            result = function(*args, **kwargs)
            if backend.name == "cuda":
                backend.xp.cuda.Device().synchronize()
            return result

        result = benchmark.pedantic(call, rounds=rounds, warmup_rounds=1)
        benchmark.extra_info["process_peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        return result

    return run
