"""Arrays of the sizes that the default fit has on the paper's geometry, and the least work that each kernel can do."""

from dataclasses import dataclass

import numpy as np

import cbct_splat as cs
from cbct_splat.backends.protocol import CUT, PIXEL_BLUR, AdamRule, LossRule

VIEWS, CHANNELS, LINES, TAPS = 4, 2, 8, 12


@dataclass(frozen=True)
class Kernel:
    call: object
    operations: float  # floating-point, with an exponential counted as 10
    bytes: float  # each array read or written once


def kernels(backend, size, count):
    """For a volume of `size` voxels a side, and `count` Gaussians as wide as fitted ones."""
    rng, b, shape = np.random.default_rng(0), backend, (2 * size, 2 * size)
    grid = cs.Grid((size,) * 3, 50 / size)
    geometry = cs.ConeBeam.circular(np.arange(8) * 46.0, 201, 501, shape, 72.7 / size)
    width = 0.55 * (0.4 * 50**3 / count) ** (1 / 3)
    table = np.zeros((9 + CHANNELS, count))
    table[:3], table[[3, 5, 8]] = rng.uniform(-18, 18, (3, count)), width * rng.uniform(0.3, 1.6, (3, count))
    table[2].sort()
    table[9], table[10] = 1e-3, 5e-4 * (rng.random(count) < 0.3)
    pixels, voxels, rays = VIEWS * 4 * size**2, size**3, 8 * 4 * size**2
    footprints = np.sqrt((table[[3, 8]] / geometry.pixel_at([0, 0, 0])[0]) ** 2 + PIXEL_BLUR).prod(axis=0)
    covered = VIEWS * np.pi * CUT * footprints.sum()
    filled = (
        4 / 3 * np.pi * (CUT + 1) ** 1.5 * np.sqrt((table[[3, 5, 8]] / grid.voxel_mm) ** 2 + 0.1).prod(axis=0).sum()
    )

    table, cameras = b.asarray(table), b.asarray(geometry.cameras()[:VIEWS])
    paths, images = b.asarray(rng.random((VIEWS, CHANNELS, *shape))), b.asarray(rng.random((8, *shape)))
    volume, flux = b.asarray(rng.random(grid.shape)), b.asarray(np.zeros((3, *np.add(grid.shape, 1))))
    beam, state = b.asarray(rng.random((LINES, 1 + CHANNELS))), b.asarray(np.ones((20, count)))
    scaled, held, sums = geometry.in_voxels(grid), b.hold_volume(volume), b.asarray(np.zeros(grid.shape))
    in_voxels, near_rays, response = (
        b.asarray(scaled.cameras()),
        b.asarray(scaled.rays_near(size / 2)),
        b.asarray(np.ones(2 * size + 1)),
    )
    a, c, still, rule = (
        images[:VIEWS],
        images[VIEWS:],
        AdamRule(0, 0, 0, 0.8, 0.99, 1e-15, 1e-3, 50),
        LossRule(3, 6, 10),
    )

    optics = b.asarray(rng.random((VIEWS, 4 * size, 4 * size))), *[b.asarray(np.full(TAPS, 1 / TAPS))] * 2, (2, 2)

    def step():
        predicted, slopes = b.attenuate(b.project(table, cameras, shape), beam)
        slopes *= b.misfit(predicted, a, c, rule)[1][:, None]
        b.adam_step(table, b.project_adjoint(table, cameras, slopes), state, still)

    found = {
        "project": Kernel(
            lambda: b.project(table, cameras, shape), 18 * covered + 90 * VIEWS * count, 44 * count + 8 * pixels
        ),
        "project_adjoint": Kernel(
            lambda: b.project_adjoint(table, cameras, paths),
            33 * covered + 220 * VIEWS * count,
            88 * count + 8 * pixels,
        ),
        "voxelise": Kernel(lambda: b.voxelise(table[:10], grid, 0.1), 17 * filled, 40 * count + 4 * voxels),
        "voxelise_adjoint": Kernel(
            lambda: b.voxelise_adjoint(table[:10], grid, volume[None], 0.1), 29 * filled, 80 * count + 4 * voxels
        ),
        "attenuate": Kernel(lambda: b.attenuate(paths, beam), (21 * LINES + 15) * pixels, 20 * pixels),
        "detect": Kernel(lambda: b.detect(*optics), (40 + 6 * TAPS) * pixels, 20 * pixels),
        "detect_adjoint": Kernel(lambda: b.detect_adjoint(*optics, a), (44 + 6 * TAPS) * pixels, 36 * pixels),
        "misfit": Kernel(lambda: b.misfit(a, c, c, rule), 35 * pixels, 16 * pixels),
        "dissimilarity": Kernel(lambda: b.dissimilarity(a, c, 1.0), 340 * pixels, 12 * pixels),
        "variation": Kernel(lambda: b.variation(volume), 15 * voxels, 8 * voxels),
        "adam_step": Kernel(lambda: b.adam_step(table, table, state, still), 250 * count, 292 * count),
        "convolve_rows": Kernel(lambda: b.convolve_rows(images, response), 10 * np.log2(4 * size) * rays, 12 * rays),
        "backproject": Kernel(lambda: b.backproject(images, in_voxels, sums), 13 * 8 * voxels, 8 * voxels + 4 * rays),
        "project_volume": Kernel(
            lambda: b.project_volume(held, near_rays, shape), 12 * 0.75 * size * rays, 4 * voxels + 4 * rays
        ),
        "denoise": Kernel(lambda: b.denoise(volume, flux, 0.1, 1.0, 4), 4 * 36 * voxels, (5 * 20 + 4 * 28) * voxels),
    }
    parts = [found[name] for name in ("project", "attenuate", "misfit", "project_adjoint", "adam_step")]
    return found | {"step": Kernel(step, sum(part.operations for part in parts), sum(part.bytes for part in parts))}


NAMES = list(kernels(cs.get_backend("reference"), 8, 4))
