"""A stand-in for CuPy that runs the real .cu sources and the real launch code on the host.

It is as strict as a card where that matters: its arrays do not mix with NumPy's or turn into them unasked, `empty`
holds NaN, and a launch must match the kernel's signature with contiguous float32 arrays. It says nothing about speed.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.fft
import scipy.ndimage

FUNCTIONS = """abs argsort argwhere ascontiguousarray broadcast_to clip concatenate cumsum divide empty_like exp
flatnonzero full gradient interp isfinite log maximum median minimum multiply ones_like searchsorted sqrt stack
unravel_index where zeros zeros_like"""
NDIMAGE = "affine_transform correlate1d map_coordinates maximum_filter uniform_filter uniform_filter1d"
METHODS = "all any astype copy max mean min ravel reshape sum take transpose"


def _wrap(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_wrap, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _unwrap(value, host_allowed=False):
    if isinstance(value, tuple | list):
        return type(value)(_unwrap(each, host_allowed) for each in value)
    if isinstance(value, np.ndarray) and value.ndim and not host_allowed:
        raise TypeError("a NumPy array was mixed with device arrays")
    return value.host if isinstance(value, DeviceArray) else value


def _on_device(function):
    return lambda *args, **kwargs: _wrap(function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()}))


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, host):
        self.host = host

    def __array__(self, *args, **kwargs):
        raise TypeError("a device array was turned into a NumPy array implicitly")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _on_device(getattr(ufunc, method))(*args, **kwargs)

    def __getattr__(self, name):
        if name in METHODS.split():
            return _on_device(getattr(self.host, name))
        if name in ("shape", "dtype", "size", "ndim", "T"):
            return _wrap(getattr(self.host, name))
        raise AttributeError(name)

    def __getitem__(self, index):
        return _wrap(self.host[_unwrap(index, host_allowed=True)])

    def __setitem__(self, index, value):
        self.host[_unwrap(index, host_allowed=True)] = _unwrap(value)

    def __len__(self):
        return len(self.host)

    def __float__(self):
        return float(self.host)

    def __int__(self):
        return int(self.host)

    def __bool__(self):
        return bool(self.host)


class RawModule:
    def __init__(self, code, options):
        exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"^KERNEL (\w+)", code, re.MULTILINE))
        flags = [
            "-O1",
            "-shared",
            "-fPIC",
            "-U_FORTIFY_SOURCE",
            "-fcf-protection=none",
            *os.environ.get("CXXFLAGS", "").split(),
        ]
        with tempfile.TemporaryDirectory() as folder:
            command = ["g++", *options, *flags, "-include", Path(__file__).with_name("shim.h"), "-x", "c++", "-"]
            subprocess.run([*command, "-o", f"{folder}/kernels.so"], input=code + exports, text=True, check=True)
            self.library = ctypes.CDLL(f"{folder}/kernels.so")

    def get_function(self, name):
        signature = getattr(self.library, f"signature_{name}")
        signature.restype = ctypes.c_char_p

        def launch(grid, block, arguments):
            assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16
            values = [_argument(kind, value) for kind, value in zip(signature().decode(), arguments, strict=True)]
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            getattr(self.library, f"launch_{name}")(*map(int, grid), *block, pointers)

        return launch


def _argument(kind, value):
    if kind == "p":
        assert isinstance(value, DeviceArray) and value.dtype == np.float32 and value.host.flags.c_contiguous
        return ctypes.c_void_p(value.host.ctypes.data)
    assert type(value) is {"i": np.int32, "f": np.float32}[kind]
    return {"i": ctypes.c_int, "f": ctypes.c_float}[kind](value)


def _asarray(values, dtype=None):
    return _wrap(np.asarray(values.host, dtype) if isinstance(values, DeviceArray) else np.array(values, dtype))


def _module(name, source=None, functions="", **members):
    module = ModuleType(name)
    vars(module).update({function: _on_device(getattr(source, function)) for function in functions.split()}, **members)
    return module


_plans = SimpleNamespace(get_curr_memsize=lambda: 0)
_pool = SimpleNamespace(
    limit=0,
    get_limit=lambda: _pool.limit,
    set_limit=lambda size: setattr(_pool, "limit", size),
    free_all_blocks=lambda: None,
    free_bytes=lambda: 0,
    used_bytes=lambda: 2**20,
    total_bytes=lambda: 2**20,
)
cupy = _module(
    "cupy",
    np,
    FUNCTIONS,
    RawModule=RawModule,
    asarray=_asarray,
    asnumpy=lambda array: array.host.copy(),
    empty=lambda shape, dtype: DeviceArray(np.full(shape, np.nan, dtype)),
    get_array_module=lambda array: cupy if isinstance(array, DeviceArray) else np,
    fft=_module("cupy.fft", scipy.fft, "rfft irfft", config=SimpleNamespace(get_plan_cache=lambda: _plans)),
    cuda=SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: 0, getDeviceCount=lambda: 1, memGetInfo=lambda: (2**31, 2**32))
    ),
    get_default_memory_pool=lambda: _pool,
)
_scipy = _module("cupyx.scipy", ndimage=_module("cupyx.scipy.ndimage", scipy.ndimage, NDIMAGE))
MODULES = {"cupy": cupy, "cupyx": _module("cupyx", scipy=_scipy), "cupyx.scipy": _scipy}
