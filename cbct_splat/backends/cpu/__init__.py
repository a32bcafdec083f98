"""The Numba back end: float32, vectorised and threaded."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numba
import numpy as np
import scipy.fft
import scipy.ndimage

from cbct_splat.arrays import padded, to_host
from cbct_splat.backends.cpu import adam, denoise, detection, misfit, projection, spectral, voxelisation, voxels
from cbct_splat.backends.cpu.lanes import WIDTH
from cbct_splat.backends.protocol import CUT, PIXEL_BLUR, AdamRule, LossRule, cut_and_peak, detected_shape
from cbct_splat.backends.reference import ReferenceBackend
from cbct_splat.geometry.grid import Grid
from cbct_splat.memory import free_bytes

THIN = 6  # fewer slices or rows than this would leave most lanes idle
X_AND_Z_SWAPPED = [2, 1, 0, 5, 4, 3, 8, 7, 6, 11, 10, 9, 12, 13, 14, 15]  # the columns of a camera


def _spare_columns(array: np.ndarray) -> np.ndarray:
    return padded(array, (0, WIDTH))


def _bordered(array: np.ndarray, axes: int) -> np.ndarray:
    """The border that `voxels` reads, along each of the last `axes` axes."""
    return padded(array, *[(1, 2)] * (axes - 1), (1, 2 + WIDTH))


class CpuBackend:
    name = "cpu"
    xp: Any = np
    ndimage: Any = scipy.ndimage
    dtype: Any = np.float32
    resident = staticmethod(to_host)
    free_bytes = staticmethod(free_bytes)
    limited: Any = nullcontext  # NumPy keeps no blocks
    # Only the paper's settings use these two, and they take a small share of those steps.
    dissimilarity = staticmethod(ReferenceBackend.dissimilarity)
    variation = staticmethod(ReferenceBackend.variation)

    def __init__(self, cut: float = CUT) -> None:
        self.cut = cut
        self.threads = numba.get_num_threads()
        self.batch_pixels = 2**18 * self.threads

    def _form(self, dimensions: int, blur: float) -> tuple[np.float32, ...]:
        return tuple(map(np.float32, (blur, *cut_and_peak(dimensions, self.cut))))

    def asarray(self, values: Any) -> np.ndarray:
        return np.require(to_host(values), np.float32, ["C", "W", "E"])

    def project(
        self, table: np.ndarray, cameras: np.ndarray, shape: tuple[int, ...], blur: float = PIXEL_BLUR
    ) -> np.ndarray:
        parts = -(-self.threads // len(cameras))
        out = np.empty((parts, len(cameras), len(table) - 9, *shape), np.float32)
        projection.project(self.asarray(table), self.asarray(cameras), self._form(2, blur), out)
        return out[0] if parts == 1 else out.sum(axis=0)

    def project_adjoint(
        self, table: np.ndarray, cameras: np.ndarray, cotangent: np.ndarray, blur: float = PIXEL_BLUR
    ) -> np.ndarray:
        out = np.empty(table.shape, np.float32)
        form, wide = self._form(2, blur), _spare_columns(cotangent)
        projection.project_adjoint(self.asarray(table), self.asarray(cameras), form, wide, self.threads, out)
        return out

    def voxelise(self, table: np.ndarray, grid: Grid, blur: float) -> np.ndarray:
        depth, rows, columns = grid.shape
        wide = np.zeros((len(table) - 9, depth, rows, columns + WIDTH), np.float32)
        frame = np.r_[grid.origin_mm, grid.voxel_mm]
        voxelisation.voxelise(self.asarray(table), frame, self._form(3, blur), min(self.threads, depth), wide)
        return wide[..., :columns] * np.float32(grid.voxel_mm**-3)

    def voxelise_adjoint(self, table: np.ndarray, grid: Grid, cotangent: np.ndarray, blur: float) -> np.ndarray:
        out, frame = np.zeros(table.shape, np.float32), np.r_[grid.origin_mm, grid.voxel_mm]
        voxelisation.voxelise_adjoint(
            self.asarray(table), frame, self._form(3, blur), _spare_columns(cotangent), self.threads, out
        )
        return out * np.float32(grid.voxel_mm**-3)

    def attenuate(self, paths: np.ndarray, beam: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat = self.asarray(paths).reshape(*paths.shape[:2], -1)
        out, slopes = np.empty((len(flat), flat.shape[2]), np.float32), np.empty_like(flat)
        spectral.attenuate(flat, self.asarray(beam), out, slopes)
        return out.reshape(len(paths), *paths.shape[2:]), slopes.reshape(paths.shape)

    def detect(
        self, depths: np.ndarray, taps_rows: np.ndarray, taps_columns: np.ndarray, factors: tuple[int, ...]
    ) -> np.ndarray:
        out = np.empty(detected_shape(depths, taps_rows, taps_columns, factors), np.float32)
        detection.detect(*map(self.asarray, (depths, taps_rows, taps_columns)), out)
        return out

    def detect_adjoint(
        self,
        depths: np.ndarray,
        taps_rows: np.ndarray,
        taps_columns: np.ndarray,
        factors: tuple[int, ...],
        cotangent: np.ndarray,
    ) -> np.ndarray:
        cotangent = cotangent.reshape(detected_shape(depths, taps_rows, taps_columns, factors))
        out = np.empty(depths.shape, np.float32)
        detection.detect_adjoint(*map(self.asarray, (depths, taps_rows, taps_columns, cotangent)), out)
        return out

    def misfit(
        self, predicted: np.ndarray, measured: np.ndarray, weights: np.ndarray, rule: LossRule
    ) -> tuple[np.ndarray, np.ndarray]:
        loss, gradient = np.empty(len(predicted), np.float32), np.empty(predicted.shape, np.float32)
        misfit.misfit(*map(self.asarray, (predicted, measured, weights, rule)), loss, gradient)
        return loss, gradient

    def adam_step(self, table: np.ndarray, gradient: np.ndarray, state: np.ndarray, rule: AdamRule) -> None:
        adam.step(table, self.asarray(gradient), state, np.array(rule, np.float32), self.threads)

    def convolve_rows(self, images: np.ndarray, response: np.ndarray) -> np.ndarray:
        spectrum = scipy.fft.rfft(images, 2 * (len(response) - 1), workers=self.threads)
        spectrum *= response
        return scipy.fft.irfft(spectrum, workers=self.threads, overwrite_x=True)

    def backproject(self, images: np.ndarray, cameras: np.ndarray, volume: np.ndarray) -> None:
        wide = _bordered(images.transpose(0, 2, 1), 2)
        if volume.shape[2] < min(THIN, len(volume)):  # as in a fan beam: run the lanes along x instead
            turned = np.zeros(volume.T.shape, np.float32)
            voxels.backproject(wide, self.asarray(cameras[:, X_AND_Z_SWAPPED]), turned)
            volume += turned.T
        else:
            voxels.backproject(wide, self.asarray(cameras), volume)

    def hold_volume(self, volume: np.ndarray) -> np.ndarray:
        return _bordered(volume.T, 3)

    def project_volume(self, held: np.ndarray, rays: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if shape[0] < min(THIN, shape[1]):  # run the lanes along the rows instead
            turned = self.project_volume(held, rays[:, [0, 1, 2, 3, 4, 5, 9, 10, 11, 6, 7, 8]], shape[::-1])
            return np.ascontiguousarray(turned.transpose(0, 2, 1))
        out = np.empty((len(rays), *shape[::-1]), np.float32)
        voxels.project_volume(held, self.asarray(rays), out)
        return np.ascontiguousarray(out.transpose(0, 2, 1))

    def denoise(self, noisy: np.ndarray, flux: np.ndarray, strength: float, edge: float, steps: int) -> np.ndarray:
        out = np.empty(noisy.shape, np.float32)
        denoise.denoise(self.asarray(noisy), flux, np.float32(strength), np.float32(edge), steps, out)
        return out
