"""The CUDA back end: it allocates on the card and launches the kernels of `cuda/`. Nothing here waits for the card."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from cbct_splat import ssim
from cbct_splat.arrays import Array, namespace, padded
from cbct_splat.backends.cuda.sources import OPTIONS, source
from cbct_splat.backends.protocol import CUT, DEEPEST, PIXEL_BLUR, AdamRule, LossRule, cut_and_peak, detected_shape
from cbct_splat.errors import BackendError
from cbct_splat.geometry.grid import Grid

BLOCK, WARP = 128, 32  # as in common.cuh
BORDER, RUN = 2, 8  # as in voxels.cu
PLAN_COPIES = 6  # how many batches' worth of memory the FFT's plans may hold


@cache
def _module(cupy: Any, file: str, channels: int) -> Any:
    return cupy.RawModule(code=source(file, channels), options=OPTIONS)


@cache
def _kernel(cupy: Any, device: int, file: str, name: str, channels: int) -> Any:
    return _module(cupy, file, channels).get_function(name)


def _places(a: int, b: int, c: int) -> int:
    """How many threads `this_place` of voxels.cu needs to fill a box."""
    return a * b * (c if c < WARP else -(-c // WARP) * WARP)


class CudaBackend:
    name = "cuda"
    dtype = np.float32
    batch_pixels = 2**24

    def __init__(self, cut: float = CUT) -> None:
        try:
            import cupy
            from cupyx.scipy import ndimage
        except ImportError as error:
            raise BackendError(
                "the CUDA back end needs CuPy: install cbct-splat with the extra for your driver, [cuda12] or [cuda13]"
            ) from error
        try:
            self.device = cupy.cuda.runtime.getDevice()
            cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise BackendError(
                f"CuPy is installed, but finds no NVIDIA card with a working driver ({error})"
            ) from error
        self.xp, self.ndimage, self.cut = cupy, ndimage, cut
        taps = np.exp(-0.5 * (np.arange(-ssim.RADIUS, ssim.RADIUS + 1) / ssim.SIGMA) ** 2)
        try:  # a card can be found and yet be taken, or too old for the installed CUDA
            self._ssim_taps = self.asarray(taps / taps.sum())
            self.variation(self._ssim_taps.reshape(1, 1, -1))
        except MemoryError:
            raise
        except Exception as error:  # the driver, NVRTC and CuPy each have their own
            raise BackendError(
                f"CuPy cannot run a kernel on this card ({str(error).strip()}). "
                "Cards older than Turing need the extra [cuda12]"
            ) from error

    def _launch(
        self, kernel: str, threads: int, views: int, channels: int, arrays: Any, whole: Any, real: Any = ()
    ) -> None:
        """Every kernel takes its float arrays, then its integers, then its floats."""
        if threads and views:
            file, name = kernel.split(".")
            arguments = (*arrays, *map(np.int32, whole), *map(np.float32, real))
            _kernel(self.xp, self.device, file, name, channels)((-(-threads // BLOCK), views), (BLOCK,), arguments)

    def asarray(self, values: Any) -> Array:
        return self.xp.ascontiguousarray(self.xp.asarray(values), np.float32)

    def resident(self, projections: Array) -> Array:
        """In runs of views, because CuPy sends an array through a pinned copy, which it then keeps."""
        if namespace(projections) is not np:
            return self.asarray(projections)
        out, step = self._empty(*projections.shape), max(self.batch_pixels // math.prod(projections.shape[1:]), 1)
        for start in range(0, len(out), step):
            out[start : start + step] = self.asarray(projections[start : start + step])
        return out

    def free_bytes(self) -> int:
        """Within the pool's limit too, which CUPY_GPU_MEMORY_LIMIT sets."""
        pool = self.xp.get_default_memory_pool()
        free = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return int(min(free, (pool.get_limit() or math.inf) - pool.used_bytes()))

    @contextmanager
    def limited(self, most_bytes: float) -> Iterator[None]:
        pool = self.xp.get_default_memory_pool()
        before = pool.get_limit()
        pool.free_all_blocks()
        pool.set_limit(int(min(pool.total_bytes() + most_bytes, before or math.inf)))
        try:
            yield
        finally:
            pool.set_limit(before)

    def _zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, np.float32)

    def _empty(self, *shape: int) -> Array:
        return self.xp.empty(shape, np.float32)

    def _splat(
        self, name: str, table: Array, cameras: Array, arrays: tuple[Array, ...], shape: tuple[int, ...], blur: float
    ) -> None:
        count, form = table.shape[1], (blur, *cut_and_peak(2, self.cut))
        arrays = (self.asarray(table), self.asarray(cameras), *arrays)
        self._launch(f"project.{name}", count, len(cameras), len(table) - 9, arrays, (count, *shape), form)

    def project(self, table: Array, cameras: Array, shape: tuple[int, ...], blur: float = PIXEL_BLUR) -> Array:
        images = self._zeros(len(cameras), len(table) - 9, *shape)
        self._splat("project", table, cameras, (images,), shape, blur)
        return images

    def project_adjoint(self, table: Array, cameras: Array, cotangent: Array, blur: float = PIXEL_BLUR) -> Array:
        gradient = self._zeros(*table.shape)
        self._splat("project_adjoint", table, cameras, (self.asarray(cotangent), gradient), cotangent.shape[2:], blur)
        return gradient

    def _on_grid(self, name: str, table: Array, grid: Grid, arrays: tuple[Array, ...], blur: float) -> None:
        count, form = table.shape[1], (*grid.origin_mm, grid.voxel_mm, blur, *cut_and_peak(3, self.cut))
        self._launch(
            f"voxelise.{name}",
            count * WARP,
            1,
            len(table) - 9,
            (self.asarray(table), *arrays),
            (count, *grid.shape),
            form,
        )

    def voxelise(self, table: Array, grid: Grid, blur: float) -> Array:
        volumes = self._zeros(len(table) - 9, *grid.shape)
        self._on_grid("voxelise", table, grid, (volumes,), blur)
        return volumes

    def voxelise_adjoint(self, table: Array, grid: Grid, cotangent: Array, blur: float) -> Array:
        gradient = self._empty(*table.shape)
        self._on_grid("voxelise_adjoint", table, grid, (self.asarray(cotangent), gradient), blur)
        return gradient

    def attenuate(self, paths: Array, beam: Array) -> tuple[Array, Array]:
        views, channels, rows, columns = paths.shape
        out, slopes = self._empty(views, rows, columns), self._empty(*paths.shape)
        arrays = self.asarray(paths), self.asarray(beam), out, slopes
        self._launch("spectral.attenuate", rows * columns, views, channels, arrays, (len(beam), rows * columns))
        return out, slopes

    def _blur(self, name: str, given: Any, taps: Array, factor: int, out: Array, binned: Any, *real: float) -> None:
        """One pass of detect.cu. `binned` is the shape on the coarse side of it."""
        arrays, sizes = (*map(self.asarray, (*given, taps)), out), (*binned[1:], factor, (len(taps) - factor) // 2)
        self._launch(f"detect.detect_{name}", math.prod(out.shape[1:]), len(out), 1, arrays, sizes, real)

    def detect(self, depths: Array, taps_rows: Array, taps_columns: Array, factors: tuple[int, ...]) -> Array:
        views, rows, columns = detected_shape(depths, taps_rows, taps_columns, factors)
        light, out = self._empty(views, rows, depths.shape[2]), self._empty(views, rows, columns)
        self._blur("rows", (depths,), taps_rows, factors[0], light, light.shape, DEEPEST)
        self._blur("columns", (light,), taps_columns, factors[1], out, out.shape)
        return out

    def detect_adjoint(
        self, depths: Array, taps_rows: Array, taps_columns: Array, factors: tuple[int, ...], cotangent: Array
    ) -> Array:
        shape = detected_shape(depths, taps_rows, taps_columns, factors)
        by_light, gradient = self._empty(*shape[:2], depths.shape[2]), self._empty(*depths.shape)
        self._blur("columns_adjoint", (cotangent.reshape(shape),), taps_columns, factors[1], by_light, shape)
        self._blur("rows_adjoint", (depths, by_light), taps_rows, factors[0], gradient, by_light.shape, DEEPEST)
        return gradient

    def misfit(self, predicted: Array, measured: Array, weights: Array, rule: LossRule) -> tuple[Array, Array]:
        views, rows, columns = predicted.shape
        loss, gradient = self._zeros(views), self._empty(*predicted.shape)
        arrays = (*map(self.asarray, (predicted, measured, weights)), loss, gradient)
        self._launch("losses.misfit", rows * columns, views, 1, arrays, (rows, columns), rule)
        return loss, gradient

    def dissimilarity(self, predicted: Array, measured: Array, peak: float) -> tuple[Array, Array]:
        views, rows, columns = predicted.shape
        loss, partials, gradient = self._zeros(views), self._empty(*predicted.shape, 3), self._empty(*predicted.shape)
        given, sizes = (self.asarray(predicted), self.asarray(measured), self._ssim_taps), (rows, columns, ssim.RADIUS)
        constants = (ssim.K1 * peak) ** 2, (ssim.K2 * peak) ** 2
        self._launch("losses.ssim_windows", rows * columns, views, 1, (*given, loss, partials), sizes, constants)
        self._launch("losses.ssim_gradient", rows * columns, views, 1, (*given, partials, gradient), sizes)
        return loss, gradient

    def variation(self, volume: Array) -> tuple[Array, Array]:
        loss, gradient = self._zeros(1), self._empty(*volume.shape)
        self._launch("losses.variation", volume.size, 1, 1, (self.asarray(volume), loss, gradient), volume.shape)
        return loss[0], gradient

    def adam_step(self, table: Array, gradient: Array, state: Array, rule: AdamRule) -> None:
        count = table.shape[1]
        self._launch("adam.adam_step", count, 1, len(table) - 9, (table, self.asarray(gradient), state), (count,), rule)

    def convolve_rows(self, images: Array, response: Array) -> Array:
        plans = self.xp.fft.config.get_plan_cache()  # it keeps a work area for each of the last 16 shapes
        if plans.get_curr_memsize() > PLAN_COPIES * 4 * max(images.size, self.batch_pixels):
            plans.clear()
        spectrum = self.xp.fft.rfft(images, 2 * (len(response) - 1))
        spectrum *= response
        return self.xp.fft.irfft(spectrum)

    def backproject(self, images: Array, cameras: Array, volume: Array) -> None:
        arrays = padded(images.transpose(0, 2, 1), *[(BORDER, BORDER)] * 2), self.asarray(cameras), volume
        nx, ny, nz = volume.shape
        self._launch("voxels.backproject", _places(-(-ny // RUN), nx, nz), 1, 1, arrays, (*images.shape, nx, ny, nz))

    def hold_volume(self, volume: Array) -> Array:
        return padded(volume.T, *[(BORDER, BORDER)] * 3)

    def project_volume(self, held: Array, rays: Array, shape: tuple[int, ...]) -> Array:
        out = self._empty(len(rays), *shape)
        arrays, sizes = (held, self.asarray(rays), out), (*out.shape, *(side - 2 * BORDER for side in held.shape))
        self._launch("voxels.project_volume", _places(len(rays), *shape[::-1]), 1, 1, arrays, sizes)
        return out

    def denoise(self, noisy: Array, flux: Array, strength: float, edge: float, steps: int) -> Array:
        noisy, volume = self.asarray(noisy), self._empty(*noisy.shape)
        for step in range(steps + 1):
            self._launch("denoise.denoise_primal", volume.size, 1, 1, (noisy, flux, volume), volume.shape)
            if step < steps:
                self._launch("denoise.denoise_dual", volume.size, 1, 1, (volume, flux), volume.shape, (strength, edge))
        return volume
