"""A back end against another, kernel by kernel, on seeded random input. `cbct-splat info --check` shows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cbct_splat.arrays import to_host
from cbct_splat.backends.protocol import AdamRule, Backend, LossRule
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.operators.filtered import FilteredBackprojector
from cbct_splat.operators.voxels import VoxelProjector

FORWARD, GRADIENT = 1e-4, 1e-3  # the largest relative errors that pass


class Agreement(NamedTuple):
    kernel: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error < self.limit


def random_table(rng: np.random.Generator, count: int, channels: int, spread_mm: float) -> np.ndarray:
    """Anisotropic Gaussians from a fiftieth to a tenth of `spread_mm` wide. Half are only in channel 0."""
    factors = rng.normal(0, 0.03, (6, count))
    factors[[0, 2, 5]] = rng.uniform(0.02, 0.1, (3, count))
    weights = rng.uniform(0.2, 1, (channels, count)) * (0.1 * spread_mm) ** 2
    weights[1:, ::2] = 0
    return np.vstack([rng.uniform(-spread_mm, spread_mm, (3, count)), factors * spread_mm, weights])


def _operations(channels: int) -> dict[str, tuple[float, Callable[[Backend], Any]]]:
    """Odd sizes, a rolled and an upright detector, and Gaussians that hang over every edge."""
    rng, shape, grid = np.random.default_rng(0), (37, 45), Grid((19, 21, 23), 0.9, (0.7, -0.4, 0.3))
    upright, rolled = (
        ConeBeam.circular(
            [3, 44, 131, 200, 295], 80, 190, shape, (1.2, 1.1), axis_offset_mm=0.8, detector_roll_deg=roll
        )
        for roll in (0, 4)
    )
    geometry = ConeBeam(np.vstack([upright.vectors[:3], rolled.vectors[3:]]), shape)
    table, cameras = random_table(rng, 203, channels, 11.0), geometry.cameras()
    images, volumes = rng.normal(size=(5, channels, *shape)), rng.normal(size=(channels, *grid.shape))
    beam = np.column_stack([np.log(rng.dirichlet(np.ones(7))), rng.uniform(0.3, 3, (7, channels))])
    predicted, measured, weights = rng.uniform(0.1, 2, (3, 5, *shape))
    gradient, state = (
        rng.normal(size=table.shape),
        np.vstack([rng.normal(size=(10, 203)), rng.uniform(0.5, 2, (10, 203))]),
    )

    optics = rng.uniform(0, 4, (5, *np.multiply(shape, 2))), *(rng.dirichlet(np.ones(n)) for n in (8, 12)), (2, 2)

    def adam(b: Backend) -> tuple[Any, Any]:
        moved, moments = b.asarray(table.copy()), b.asarray(state.copy())
        b.adam_step(moved, b.asarray(gradient), moments, AdamRule(0.1, 0.05, 0.07, 0.8, 0.99, 1e-9, 0.3, 1.0))
        return moved - b.asarray(table), moments

    def given(name: str, *arguments: Any) -> Callable[[Backend], Any]:
        return lambda b: getattr(b, name)(*(b.asarray(a.copy()) if isinstance(a, np.ndarray) else a for a in arguments))

    return {
        "project": (FORWARD, given("project", table, cameras, shape)),
        "project_adjoint": (GRADIENT, given("project_adjoint", table, cameras, images)),
        "voxelise": (FORWARD, given("voxelise", table, grid, 0.1)),
        "voxelise_adjoint": (GRADIENT, given("voxelise_adjoint", table, grid, volumes, 0.1)),
        "attenuate": (FORWARD, given("attenuate", 10 * images**2, beam)),
        "detect": (FORWARD, given("detect", *optics)),
        "detect_adjoint": (GRADIENT, given("detect_adjoint", *optics, images[:, 0])),
        "misfit": (FORWARD, given("misfit", predicted, measured, weights, LossRule(0.5, 2.0, 1.7))),
        "dissimilarity": (FORWARD, given("dissimilarity", predicted, (predicted + measured) / 2, 2.0)),
        "variation": (FORWARD, given("variation", volumes[0])),
        "adam_step": (GRADIENT, adam),
        "denoise": (FORWARD, given("denoise", volumes[0] + 1, np.zeros((3, *np.add(grid.shape, 1))), 0.3, 2.0, 3)),
        "backproject": (FORWARD, lambda b: FilteredBackprojector(geometry, grid, b)(b.asarray(measured).__getitem__)),
        "project_volume": (
            FORWARD,
            lambda b: VoxelProjector(geometry, grid, b).of(b.asarray(volumes[0] + 1))(slice(None)),
        ),
    }


def compare_backends(tested: Backend, trusted: Backend, channels: int = 2) -> list[Agreement]:
    """For each kernel, the worst of its outputs' errors: the norm of the difference over the norm of the output."""
    rows = []
    for name, (limit, run) in _operations(channels).items():
        found, wanted = (output if isinstance(output, tuple) else (output,) for output in (run(tested), run(trusted)))
        errors = [
            np.linalg.norm(to_host(a) - to_host(b)) / np.linalg.norm(to_host(b))
            for a, b in zip(found, wanted, strict=True)
        ]
        rows.append(Agreement(name, float(np.max(errors)), limit))
    return rows
