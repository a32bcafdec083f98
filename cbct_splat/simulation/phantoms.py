"""Objects made of ellipsoids and cylinders, and three built-in ones after the paper's scenes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cbct_splat.errors import InputError, positive

Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Shape:
    """Lengths are fractions of the phantom's side, as (x, y, z) from its centre.

    `radii` are half the lengths along the shape's own axes, of which the third is `axis`. `fill` scales the
    material's density, so a pore has `fill=0`.
    """

    material: str
    centre: Triple
    radii: Triple
    kind: Literal["ellipsoid", "cylinder"] = "ellipsoid"
    axis: Triple = (0, 0, 1)
    fill: float = 1.0

    def __post_init__(self) -> None:
        if self.kind not in ("ellipsoid", "cylinder") or not np.any(self.axis):
            raise InputError(f"a shape is an ellipsoid or a cylinder, with an axis that is not zero; got {self}")
        for radius in self.radii:
            positive("a shape's radius", radius)

    @classmethod
    def ball(cls, material: str, centre: Triple, radius: float, fill: float = 1.0) -> Shape:
        return cls(material, centre, (radius, radius, radius), fill=fill)

    @classmethod
    def rod(cls, material: str, start: Triple, end: Triple, radius: float, fill: float = 1.0) -> Shape:
        half = np.subtract(end, start) / 2
        return cls(
            material, tuple(start + half), (radius, radius, float(np.linalg.norm(half))), "cylinder", tuple(half), fill
        )

    def frame(self) -> np.ndarray:
        """The matrix that takes an offset from the centre to the unit ball or cylinder."""
        third = np.array(self.axis) / np.linalg.norm(self.axis)
        first = np.cross([0, 1, 0] if abs(third[1]) < 0.9 else [0, 0, 1], third)
        first /= np.linalg.norm(first)
        return np.stack([first, np.cross(third, first), third]) / np.array(self.radii)[:, None]


@dataclass(frozen=True)
class Phantom:
    """Shapes in a cube. Each replaces what the earlier ones put in its place. Scores leave out the `metals`."""

    shapes: tuple[Shape, ...]
    metals: tuple[str, ...] = ()
    side_mm: float = 50.0


def _airways(
    root: np.ndarray, heading: np.ndarray, length: float, depth: int, rng: np.random.Generator
) -> Iterator[Shape]:
    tip = root + length * heading / np.linalg.norm(heading)
    yield Shape.rod("water", tuple(root), tuple(tip), 0.006 + 0.004 * depth, fill=1.05)
    for turn in (-1, 1) if depth else ():
        yield from _airways(
            tip, heading + rng.normal(0, 0.35, 3) + [0, 0.4 * turn, 0.9 * turn], 0.8 * length, depth - 1, rng
        )


def lung() -> Phantom:
    """A chest with two pedicle screws and two pellets of iron."""
    rng = np.random.default_rng(1)
    shapes = [
        Shape("fat", (0, 0, 0), (0.45, 0.35, 0.40), "cylinder"),
        Shape("tissue", (0, 0, 0), (0.42, 0.32, 0.40), "cylinder"),
    ]
    for side in (-1, 1):
        shapes.append(Shape("water", (0.2 * side, 0.02, 0), (0.155, 0.225, 0.37), fill=0.22))
        shapes += _airways(np.array([0.07 * side, 0, 0]), np.array([side, 0.0, 0.0]), 0.09, 2, rng)
        for height in (-0.27, -0.09, 0.09, 0.27):
            for angle in np.radians([-48, 0, 48]) + height:
                place = 0.385 * side * np.cos(angle), 0.285 * np.sin(angle), height
                shapes.append(Shape("bone", place, (0.016, 0.035, 0.1), axis=(0, 0.3, 1), fill=0.75))
    shapes.append(Shape("tissue", (-0.04, 0.1, -0.03), (0.12, 0.11, 0.15), fill=1.06))
    for height in np.linspace(-0.3, 0.3, 5):
        shapes.append(Shape("bone", (0, -0.17, height), (0.075, 0.065, 0.058), "cylinder", fill=0.7))
        shapes.append(Shape("bone", (0, -0.17, height), (0.057, 0.047, 0.046), "cylinder", fill=0.45))
    shapes += [Shape.rod("Fe", (0.085 * side, -0.3, 0), (0.03 * side, -0.15, 0.01), 0.015) for side in (-1, 1)]
    shapes += [Shape.ball("Fe", (0.3, 0.17, 0), 0.032), Shape.ball("Fe", (-0.07, 0.12, 0), 0.022)]
    return Phantom(tuple(shapes), ("Fe",))


def teeth() -> Phantom:
    """A lower jaw in which four of the teeth are titanium implants."""
    shapes = [
        Shape("tissue", (0, 0, 0), (0.4, 0.45, 0.42)),
        Shape("water", (0, -0.13, 0), (0.06, 0.04, 0.33), "cylinder", fill=0),
    ]
    shapes += [
        Shape("bone", (0, -0.28, 0), (0.085, 0.07, 0.2), "cylinder", fill=0.65),
        Shape("tissue", (0, -0.29, 0), (0.035, 0.03, 0.2), "cylinder"),
    ]
    arch = [(0.26 * np.sin(angle), 0.36 * np.cos(angle) - 0.03) for angle in np.radians(np.linspace(-95, 95, 12))]
    shapes += [Shape("bone", (x, y, -0.07), (0.062, 0.062, 0.12), fill=0.6) for x, y in arch]
    for number, (x, y) in enumerate(arch):
        if number in (1, 4, 7, 9):
            shapes.append(Shape.rod("Ti", (x, y, -0.1), (x, y, 0.1), 0.027))
        else:
            shapes += [
                Shape("bone", (x, y, 0.03), (0.04, 0.04, 0.13)),
                Shape("tissue", (x, y, 0.01), (0.013, 0.013, 0.08)),
            ]
    return Phantom(tuple(shapes), ("Ti",))


def broccoli() -> Phantom:
    """A stalk and its florets, with two aluminium pins through them."""
    rng = np.random.default_rng(2)
    shapes = [
        Shape.rod("water", (0, 0, -0.42), (0, 0, 0.05), 0.17, fill=0.95),
        Shape.rod("water", (0, 0, -0.42), (0, 0, -0.02), 0.05, fill=0.7),
    ]
    for number in range(14):
        reach, angle = 0.3 * np.sqrt((number + 0.5) / 14), 2.4 * number
        tip = np.array([reach * np.cos(angle), reach * np.sin(angle), 0.3 - 2.8 * reach**2])
        shapes.append(Shape.rod("water", (0.3 * tip[0], 0.3 * tip[1], -0.15), tuple(tip), 0.028))
        shapes += [
            Shape.ball("water", tuple(tip + rng.normal(0, 0.03, 3)), rng.uniform(0.04, 0.065), rng.uniform(0.5, 0.8))
            for _ in range(4)
        ]
    shapes += [
        Shape.rod("Al", (0.1 * side, 0.02 * side, -0.35), (0.07 * side, -0.03 * side, 0.25), 0.042) for side in (-1, 1)
    ]
    return Phantom(tuple(shapes), ("Al",))


PHANTOMS: dict[str, Callable[[], Phantom]] = {"lung": lung, "teeth": teeth, "broccoli": broccoli}
