"""What a back end must compute. The reference back end spells out each operation.

A *table* holds Gaussians as (9 + channels, Gaussians): the centre (x, y, z), the lower-triangular factor L of the
covariance L L^T row by row, and for each channel the Gaussian's integral over space. Its gradient has the same layout.
*Cameras* are rows of `ConeBeam.cameras()`. `blur` is a variance added to every Gaussian, in pixels or voxels squared.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from scipy.special import gammainc

from cbct_splat.arrays import Array
from cbct_splat.geometry.grid import Grid

CUT = 12.0  # footprints end at this squared Mahalanobis distance
PIXEL_BLUR = 1 / 12  # the variance of a pixel's own area
DEEPEST = 83.0  # `detect` in float32 stops at this -log T, whose light of 1e-36 is still a normal number


def cut_and_peak(dimensions: int, cut: float) -> tuple[float, float]:
    """The c and k for which k max(exp(-q / 2) - exp(-c / 2), 0) integrates to 1, given the cut in 2D.

    Lowering the Gaussian to meet zero at the cut keeps it continuous, and k gives back the mass that this removes.
    The cut also narrows it a little. In 3D it lies further out, where it narrows it by about as much as in 2D.
    """
    cut += dimensions - 2
    return cut, float(1 / ((2 * math.pi) ** (dimensions / 2) * gammainc(dimensions / 2 + 1, cut / 2)))


def detected_shape(depths: Array, taps_rows: Array, taps_columns: Array, factors: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the light that `detect` gives. The kernels check no index, so sizes that do not fit are refused."""
    for rays, taps, factor in zip(depths.shape[1:], (taps_rows, taps_columns), factors, strict=True):
        if factor not in (1, 2) or rays % factor or len(taps) < factor or (len(taps) - factor) % 2:
            raise ValueError(f"{rays} rays cannot be binned by {factor} with {len(taps)} taps")
    return len(depths), depths.shape[1] // factors[0], depths.shape[2] // factors[1]


class AdamRule(NamedTuple):
    """The numbers of one Adam step. The rates include the bias correction; the bounds are widths in mm."""

    centre_rate: float
    shape_rate: float
    mass_rate: float
    beta1: float
    beta2: float
    epsilon: float
    smallest: float
    largest: float


class LossRule(NamedTuple):
    """The loss on weighted residuals r is huber(r) + sharpness huber(r's differences between neighbouring pixels)."""

    knee: float  # Huber's function has slope r / knee up to here, and slope 1 beyond
    sharpness: float
    ceiling: float  # a ray measured at or above this only says that the object is at least as opaque


class Backend(Protocol):
    name: str
    xp: Any  # numpy or cupy
    ndimage: Any  # scipy.ndimage or its CuPy twin
    dtype: Any
    batch_pixels: int  # how many pixels of projections to work on at once

    def asarray(self, values: Any) -> Array:
        """`values` as a contiguous array of this back end's type, on its device."""

    def resident(self, projections: Array) -> Array:
        """A whole scan where this back end can read it quickly. It is copied only if it has to be."""

    def free_bytes(self) -> int:
        """Of the memory that this back end works in."""

    def limited(self, most_bytes: float) -> AbstractContextManager[object]:
        """Within it, the back end holds no more than this besides what it had, blocks kept for reuse included."""

    def project(self, table: Array, cameras: Array, shape: tuple[int, ...], blur: float = PIXEL_BLUR) -> Array:
        """Each channel's line integrals, (view, channel, row, column)."""

    def project_adjoint(self, table: Array, cameras: Array, cotangent: Array, blur: float = PIXEL_BLUR) -> Array:
        """The gradient of sum(cotangent * project(table))."""

    def voxelise(self, table: Array, grid: Grid, blur: float) -> Array:
        """Each channel's density at the voxel centres, (channel, z, y, x)."""

    def voxelise_adjoint(self, table: Array, grid: Grid, cotangent: Array, blur: float) -> Array:
        """The gradient of sum(cotangent * voxelise(table))."""

    def attenuate(self, paths: Array, beam: Array) -> tuple[Array, Array]:
        """-log transmission, (view, row, column), and its slope along each channel of `paths`.

        `beam` is (line, 1 + channel): the line's log weight, then its attenuation for each channel.
        """

    def detect(self, depths: Array, taps_rows: Array, taps_columns: Array, factors: tuple[int, ...]) -> Array:
        """The light in each pixel, (view, row, column): exp(-depths) of finer rays, blurred and binned.

        `factors` are the rays to a pixel along (rows, columns), each 1 or 2. An axis has factor + 2 R taps, and its
        pixel i reads ray factor i + a - R with tap a. The rays at the edges are repeated beyond them.
        """

    def detect_adjoint(
        self, depths: Array, taps_rows: Array, taps_columns: Array, factors: tuple[int, ...], cotangent: Array
    ) -> Array:
        """The gradient of sum(cotangent * detect(depths))."""

    def misfit(self, predicted: Array, measured: Array, weights: Array, rule: LossRule) -> tuple[Array, Array]:
        """The loss of `rule` summed over each view, and its gradient for `predicted`."""

    def dissimilarity(self, predicted: Array, measured: Array, peak: float) -> tuple[Array, Array]:
        """1 - SSIM summed over each view, for values up to `peak`, and its gradient for `predicted`."""

    def variation(self, volume: Array) -> tuple[Array, Array]:
        """The sum of the absolute differences between neighbouring voxels, and its gradient."""

    def adam_step(self, table: Array, gradient: Array, state: Array, rule: AdamRule) -> None:
        """Update `table`, and the two moments of its ten local coordinates in `state`, (20, Gaussians)."""

    def convolve_rows(self, images: Array, response: Array) -> Array:
        """Circular convolution of each row, padded with zeros to 2 (len(response) - 1), by its real spectrum."""

    def backproject(self, images: Array, cameras: Array, volume: Array) -> None:
        """Add to each voxel the bilinear value of each image under it, over depth squared. Cameras are in voxels.

        This `volume` alone is indexed (x, y, z), so that a column of the detector falls on a line of memory.
        """

    def hold_volume(self, volume: Array) -> Any:
        """A volume, (z, y, x), laid out for any number of calls of `project_volume`."""

    def project_volume(self, held: Any, rays: Array, shape: tuple[int, ...]) -> Array:
        """Joseph's line integrals, in voxels, for `ConeBeam.rays_near` that run along x or y more than along z."""

    def denoise(self, noisy: Array, flux: Array, strength: float, edge: float, steps: int) -> Array:
        """Total-variation denoising that stays at or above zero, and relents at gradients beyond `edge`.

        `flux` is the dual variable, (3, z + 1, y + 1, x + 1). It starts at zero and carries over between calls.
        """
