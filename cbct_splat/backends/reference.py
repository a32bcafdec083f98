"""The equations, in plain float64 NumPy. The fast back ends are tested against this one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import scipy.ndimage
from scipy.special import huber, logsumexp, softmax

from cbct_splat.arrays import to_host
from cbct_splat.backends.protocol import CUT, PIXEL_BLUR, AdamRule, LossRule, cut_and_peak
from cbct_splat.geometry.grid import Grid
from cbct_splat.memory import free_bytes
from cbct_splat.ssim import ssim

LOWER = np.tril_indices(3)


def _factors(rows: np.ndarray) -> np.ndarray:
    """Six rows as lower-triangular matrices, (Gaussian, 3, 3)."""
    factors = np.zeros((rows.shape[1], 3, 3))
    factors[:, LOWER[0], LOWER[1]] = rows.T
    return factors


def _transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)


class _Normals:
    """Normal distributions, cut and scaled back to unit mass, on the integer points of a 2D or 3D lattice."""

    def __init__(self, means: np.ndarray, covariances: np.ndarray, shape: tuple[int, ...], cut: float) -> None:
        self.means, self.shape = means, shape
        self.cut, peak = cut_and_peak(len(shape), cut)
        self.precisions = np.linalg.inv(covariances)
        self.peaks = peak / np.sqrt(np.linalg.det(covariances))
        reach = np.sqrt(self.cut * np.einsum("gii->gi", covariances))
        self.first = np.clip(np.ceil(means - reach), 0, shape[::-1]).astype(int)
        self.sizes = np.clip(np.floor(means + reach) + 1, 0, shape[::-1]).astype(int) - self.first

    def _samples(self) -> Iterator[tuple[np.ndarray, ...]]:
        """For every point in every bounding box: its Gaussian, its flat index, P (x - mean), and the density there
        with and without the constant that makes it meet zero at the cut."""
        counts = self.sizes.prod(axis=1)
        for group in np.array_split(np.arange(len(counts)), counts.sum() // 2**20 + 1):
            owner = np.repeat(group, counts[group])
            number = np.arange(len(owner)) - np.repeat(np.cumsum(counts[group]) - counts[group], counts[group])
            strides = np.cumprod(self.sizes[owner], axis=1) // self.sizes[owner]
            points = self.first[owner] + number[:, None] // strides % self.sizes[owner]
            offsets = points - self.means[owner]
            pull = np.einsum("pij,pj->pi", self.precisions[owner], offsets)
            q = np.einsum("pi,pi->p", pull, offsets)
            peak = self.peaks[owner] * (q < self.cut)
            index = np.ravel_multi_index(tuple(points.T[::-1]), self.shape)
            yield owner, index, pull, peak * (np.exp(-q / 2) - np.exp(-self.cut / 2)), peak * np.exp(-q / 2)

    def draw(self, weights: np.ndarray) -> np.ndarray:
        out = np.zeros((len(weights), np.prod(self.shape)))
        for owner, index, _, density, _ in self._samples():
            out += [np.bincount(index, weight[owner] * density, out.shape[1]) for weight in weights]
        return out.reshape(-1, *self.shape)

    def gradients(self, weights: np.ndarray, cotangent: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of sum(cotangent * draw(weights)), for the weights, the means and the covariances."""
        by_weight, by_mean, by_covariance = (np.zeros(a.shape) for a in (weights.T, self.means, self.precisions))
        for owner, index, pull, density, bell in self._samples():
            values = cotangent.reshape(len(weights), -1)[:, index]
            strength = bell * (weights[:, owner] * values).sum(axis=0)
            np.add.at(by_weight, owner, (density * values).T)
            np.add.at(by_mean, owner, strength[:, None] * pull)
            np.add.at(by_covariance, owner, strength[:, None, None] * pull[:, :, None] * pull[:, None, :] / 2)
        by_covariance -= (by_weight * weights.T).sum(axis=1)[:, None, None] * self.precisions / 2
        return by_weight.T, by_mean, by_covariance


class _Footprints:
    """One view of the Gaussians, with the camera linearised at each centre."""

    def __init__(self, table: np.ndarray, camera: np.ndarray, shape: tuple[int, ...], blur: float, cut: float) -> None:
        matrix = camera[3:12].reshape(3, 3)
        self.factors, self.depth_axis, self.rays = _factors(table[3:9]), matrix[2], table[:3].T - camera[:3]
        homogeneous = table[:3].T @ matrix.T + camera[13:]
        self.depth, pixels = homogeneous[:, 2], homogeneous[:, :2] / homogeneous[:, 2:]
        self.jacobians = (matrix[:2] - pixels[:, :, None] * matrix[2]) / self.depth[:, None, None]
        self.spans = self.jacobians @ self.factors
        # Pixels per unit of area across the ray, which turns mass per pixel into a line integral.
        self.gains = np.linalg.norm(np.cross(self.jacobians[:, 0], self.jacobians[:, 1]), axis=1) * (self.depth > 0)
        self.weights = table[9:] * self.gains
        self.normals = _Normals(pixels, self.spans @ _transposed(self.spans) + blur * np.eye(2), shape, cut)

    def gradient(self, cotangent: np.ndarray) -> np.ndarray:
        by_weight, by_pixel, by_covariance = self.normals.gradients(self.weights, cotangent)
        by_span = 2 * by_covariance @ self.spans
        by_jacobian, by_log_gain = by_span @ _transposed(self.factors), (by_weight * self.weights).sum(axis=0)
        # Moving a centre moves its image, and changes the Jacobian and the gain, |det M| |ray| / depth^3.
        closer = self.depth_axis / self.depth[:, None]
        by_centre = np.einsum("gk,gkx->gx", by_pixel - np.einsum("gkx,gx->gk", by_jacobian, closer), self.jacobians)
        by_centre -= np.einsum("gkx,gkx->g", by_jacobian, self.jacobians)[:, None] * closer
        by_centre += by_log_gain[:, None] * (self.rays / (self.rays**2).sum(axis=1, keepdims=True) - 3 * closer)
        by_factor = _transposed(self.jacobians) @ by_span
        return np.vstack([by_centre.T, by_factor[:, LOWER[0], LOWER[1]].T, by_weight * self.gains])


def _interpolate(array: np.ndarray, *coordinates: np.ndarray) -> np.ndarray:
    return scipy.ndimage.map_coordinates(array, np.broadcast_arrays(*coordinates), order=1, mode="grid-constant")


def _difference_adjoint(values: np.ndarray, axis: int) -> np.ndarray:
    return -np.diff(values, axis=axis, prepend=0, append=0).astype(values.dtype)


def _blur_matrix(taps: np.ndarray, factor: int, rays: int) -> np.ndarray:
    """(pixel, ray) along one axis."""
    matrix, (pixel, tap) = np.zeros((rays // factor, rays)), np.indices((rays // factor, len(taps)))
    np.add.at(matrix, (pixel, np.clip(factor * pixel + tap - (len(taps) - factor) // 2, 0, rays - 1)), taps[tap])
    return matrix


class ReferenceBackend:
    name = "reference"
    xp: Any = np
    ndimage: Any = scipy.ndimage
    dtype: Any = np.float64
    batch_pixels = 2**18
    resident = staticmethod(to_host)
    free_bytes = staticmethod(free_bytes)
    limited: Any = nullcontext  # NumPy keeps no blocks

    def __init__(self, cut: float = CUT) -> None:
        self.cut = cut

    def asarray(self, values: Any) -> np.ndarray:
        return np.require(to_host(values), np.float64, ["C", "W", "E"])

    def project(
        self, table: np.ndarray, cameras: np.ndarray, shape: tuple[int, ...], blur: float = PIXEL_BLUR
    ) -> np.ndarray:
        views = (_Footprints(table, camera, shape, blur, self.cut) for camera in cameras)
        return np.array([view.normals.draw(view.weights) for view in views])

    def project_adjoint(
        self, table: np.ndarray, cameras: np.ndarray, cotangent: np.ndarray, blur: float = PIXEL_BLUR
    ) -> np.ndarray:
        views = (_Footprints(table, camera, cotangent.shape[2:], blur, self.cut) for camera in cameras)
        return np.sum([view.gradient(images) for view, images in zip(views, cotangent, strict=True)], axis=0)

    def _on_grid(self, table: np.ndarray, grid: Grid, blur: float) -> tuple[_Normals, np.ndarray]:
        means, factors = (table[:3].T - grid.origin_mm) / grid.voxel_mm, _factors(table[3:9]) / grid.voxel_mm
        return _Normals(means, factors @ _transposed(factors) + blur * np.eye(3), grid.shape, self.cut), factors

    def voxelise(self, table: np.ndarray, grid: Grid, blur: float) -> np.ndarray:
        return self._on_grid(table, grid, blur)[0].draw(table[9:]) / grid.voxel_mm**3

    def voxelise_adjoint(self, table: np.ndarray, grid: Grid, cotangent: np.ndarray, blur: float) -> np.ndarray:
        normals, factors = self._on_grid(table, grid, blur)
        by_weight, by_mean, by_covariance = normals.gradients(table[9:], cotangent / grid.voxel_mm**3)
        by_factor = (2 * by_covariance @ factors)[:, LOWER[0], LOWER[1]]
        return np.vstack([by_mean.T / grid.voxel_mm, by_factor.T / grid.voxel_mm, by_weight])

    def attenuate(self, paths: np.ndarray, beam: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_signal = beam[:, 0, None, None] - np.einsum("ec,vcyx->veyx", beam[:, 1:], paths)
        return -logsumexp(log_signal, axis=1), np.einsum("ec,veyx->vcyx", beam[:, 1:], softmax(log_signal, axis=1))

    def detect(
        self, depths: np.ndarray, taps_rows: np.ndarray, taps_columns: np.ndarray, factors: tuple[int, ...]
    ) -> np.ndarray:
        down, across = map(_blur_matrix, (taps_rows, taps_columns), factors, depths.shape[1:])
        return down @ np.exp(-depths) @ across.T

    def detect_adjoint(
        self,
        depths: np.ndarray,
        taps_rows: np.ndarray,
        taps_columns: np.ndarray,
        factors: tuple[int, ...],
        cotangent: np.ndarray,
    ) -> np.ndarray:
        down, across = map(_blur_matrix, (taps_rows, taps_columns), factors, depths.shape[1:])
        return -np.exp(-depths) * (down.T @ cotangent @ across)

    def misfit(
        self, predicted: np.ndarray, measured: np.ndarray, weights: np.ndarray, rule: LossRule
    ) -> tuple[np.ndarray, np.ndarray]:
        weights = np.where((measured >= rule.ceiling) & (predicted > measured), 0, weights)
        residual = weights * (predicted - measured)
        loss, gradient = huber(rule.knee, residual).sum(axis=(1, 2)), np.clip(residual, -rule.knee, rule.knee)
        for axis in (1, 2):
            step = np.diff(residual, axis=axis)
            loss += rule.sharpness * huber(rule.knee, step).sum(axis=(1, 2))
            gradient += rule.sharpness * _difference_adjoint(np.clip(step, -rule.knee, rule.knee), axis)
        return loss / rule.knee, weights * gradient / rule.knee

    @staticmethod
    def dissimilarity(predicted: np.ndarray, measured: np.ndarray, peak: float) -> tuple[np.ndarray, np.ndarray]:
        similarity, gradient = ssim(predicted, measured, peak, axes=(1, 2))
        return (1 - similarity).sum(axis=(1, 2)), -gradient()

    @staticmethod
    def variation(volume: np.ndarray) -> tuple[Any, Any]:
        steps = [np.diff(volume, axis=axis) for axis in range(3)]
        return sum(np.abs(step).sum() for step in steps), sum(
            _difference_adjoint(np.sign(steps[k]), k) for k in range(3)
        )

    def adam_step(self, table: np.ndarray, gradient: np.ndarray, state: np.ndarray, rule: AdamRule) -> None:
        # The local coordinates are d, E and m in: centre + L d, L (I + E), and weights exp(m).
        factors = _factors(table[3:9])
        by_shift = np.einsum("gij,ig->jg", factors, gradient[:3])
        by_strain = (_transposed(factors) @ _factors(gradient[3:9]))[:, LOWER[0], LOWER[1]].T
        local = np.vstack([by_shift, by_strain, (table[9:] * gradient[9:]).sum(axis=0)]) / table[9]
        state[:10] = rule.beta1 * state[:10] + (1 - rule.beta1) * local
        state[10:] = rule.beta2 * state[10:] + (1 - rule.beta2) * local**2
        rates = np.repeat([rule.centre_rate, rule.shape_rate, rule.mass_rate], [3, 6, 1])[:, None]
        move = -rates * state[:10] / (np.sqrt(state[10:]) + rule.epsilon)

        table[:3] += np.einsum("gij,jg->ig", factors, move[:3])
        strain, diagonal = _factors(move[3:9]), np.arange(3)
        strain[:, diagonal, diagonal] = np.exp(strain[:, diagonal, diagonal])
        factors = factors @ strain
        factors[:, diagonal, diagonal] = np.maximum(factors[:, diagonal, diagonal], rule.smallest)
        factors *= np.minimum(rule.largest / np.linalg.norm(factors, axis=2, keepdims=True), 1)
        table[3:9] = factors[:, LOWER[0], LOWER[1]].T
        table[9:] *= np.exp(move[9])

    def convolve_rows(self, images: np.ndarray, response: np.ndarray) -> np.ndarray:
        return np.fft.irfft(np.fft.rfft(images, 2 * (len(response) - 1)) * response)

    def backproject(self, images: np.ndarray, cameras: np.ndarray, volume: np.ndarray) -> None:
        points = np.indices(volume.shape)
        for image, camera in zip(images, cameras, strict=True):
            column, row, depth = np.tensordot(camera[3:12].reshape(3, 3), points, 1) + camera[13:, None, None, None]
            volume += (depth > 0) * _interpolate(image, row / depth, column / depth) / depth**2

    def hold_volume(self, volume: np.ndarray) -> np.ndarray:
        return self.asarray(volume)

    def project_volume(self, held: np.ndarray, rays: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        out = np.zeros((len(rays), *shape))
        row, column = np.indices(shape)[..., None]
        for image, (first, corner, along, down) in zip(out, rays.reshape(-1, 4, 3), strict=True):
            pixels, directions = (start + column * along + row * down for start in (first, corner))
            along_x = np.abs(directions[..., 0]) > np.abs(directions[..., 1])
            for axis, chosen in enumerate((along_x, ~along_x)):
                steps = directions[chosen] / directions[chosen][:, axis, None]
                points = (
                    pixels[chosen]
                    + (np.arange(held.shape[2 - axis])[:, None] - pixels[chosen][:, axis])[..., None] * steps
                )
                image[chosen] = _interpolate(held, *points.T[::-1]).sum(axis=1) * np.linalg.norm(steps, axis=1)
        return out

    def denoise(self, noisy: np.ndarray, flux: np.ndarray, strength: float, edge: float, steps: int) -> np.ndarray:
        # Projected ascent on the dual of |volume - noisy|^2 / 2 + strength TV(volume), as in Chambolle 2005.
        dual = flux[:, 1:, 1:, 1:]

        def primal() -> np.ndarray:
            return np.maximum(noisy + sum(np.diff(dual[axis], axis=axis, prepend=0) for axis in range(3)), 0)

        for _ in range(steps):
            volume = primal()
            slope = np.array([np.diff(volume, axis=axis, append=volume.take([-1], axis)) for axis in range(3)])
            bound = strength * edge / (edge + np.linalg.norm(slope, axis=0))
            dual += slope / 8
            dual *= bound / np.maximum(np.linalg.norm(dual, axis=0), bound)
        return primal()
