"""Scores on other objects and other scanners: python bench/scanners.py [SCENE ...] [--seeds 0 1 2]

A scene's ideal twin is the same object, geometry and dose with no flaw but photon noise.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.physics.materials import material
from cbct_splat.simulation.phantoms import Triple
from cbct_splat.simulation.simulator import micro_ct

USUAL = cs.Flaws()
HIP_SIDE_MM, HIP_BALL_MM, HIP_SPACING_MM = 400, 35, 170
BAND_MARGIN_MM = 5  # from the balls and from their common tangents: three voxels, beyond the reach of the blur


def column(name: str, x: float, y: float, radius: float, low: float, high: float, fill: float = 1) -> Shape:
    return Shape.rod(name, (x, y, low), (x, y, high), radius, fill)


def tube(name: str, x: float, y: float, outer: float, inner: float, low: float, high: float) -> list[Shape]:
    """The bore is named air, because scores leave out every shape that is named as a metal."""
    return [column(name, x, y, outer, low, high), column("air", x, y, inner, low, high, fill=0)]


def wire(name: str, points: list[Triple], radius: float) -> list[Shape]:
    return [Shape.rod(name, start, end, radius) for start, end in pairwise(points)]


def ring(radius: float, count: int, first_deg: float = 0) -> list[tuple[float, float]]:
    angles = np.radians(first_deg + np.arange(count) * 360 / count)
    return list(zip(radius * np.cos(angles), radius * np.sin(angles), strict=True))


def pores(name: str, reach: Triple, count: int, radii: tuple[float, float]) -> Iterator[Shape]:
    rng = np.random.default_rng(count)
    for _ in range(count):
        yield Shape.ball(name, tuple(rng.uniform(-1, 1, 3) * reach), rng.uniform(*radii), fill=0)


def plated_bone() -> cs.Phantom:
    """A rat's broken femur in its muscle, with a titanium plate and four screws."""
    shapes = [
        Shape("fat", (0, 0, 0), (0.44, 0.38, 0.41), "cylinder"),
        Shape("muscle", (0.01, 0, 0), (0.39, 0.33, 0.41), "cylinder"),
        Shape("bone", (-0.04, 0.02, 0), (0.2, 0.18, 0.11), fill=0.4),
        column("bone", -0.04, 0.02, 0.14, -0.41, 0.41),
        column("fat", -0.04, 0.02, 0.085, -0.41, 0.41),
        Shape("tissue", (-0.04, 0.02, 0), (0.15, 0.15, 0.015), "cylinder", (0.2, 0, 1)),
        Shape("Ti6Al4V", (0.125, 0.02, 0), (0.028, 0.07, 0.34), "cylinder"),
    ]
    shapes += [Shape.rod("Ti6Al4V", (0.16, 0.02, z), (-0.21, z / 5, z), 0.026) for z in (-0.28, -0.15, 0.15, 0.28)]
    return cs.Phantom(tuple(shapes), ("Ti6Al4V",), 18)


def stent() -> cs.Phantom:
    """A calcified artery in wax. The nitinol struts are 0.7 voxels thick at size 64, and end in tantalum markers."""
    shapes = [
        column("paraffin", 0, 0, 0.44, -0.4, 0.4),
        column("tissue", 0.02, 0, 0.33, -0.4, 0.4),
        Shape("hydroxyapatite", (0.29, 0.02, 0.05), (0.04, 0.1, 0.17), fill=0.4),
        Shape("fat", (-0.1, -0.24, -0.1), (0.1, 0.04, 0.2)),
        column("tissue", 0.02, 0, 0.19, -0.4, 0.4, fill=0),
    ]
    for low in (-0.3, -0.09, 0.12):
        crown = [(x + 0.02, y, low + 0.18 * (number % 2)) for number, (x, y) in enumerate(ring(0.21, 12, 100 * low))]
        shapes += wire("nitinol", [*crown, crown[0]], 0.0055)
    shapes += [Shape.ball("Ta", (x + 0.02, y, z), 0.016) for (x, y), z in product(ring(0.21, 3), (-0.31, 0.31))]
    return cs.Phantom(tuple(shapes), ("nitinol", "Ta"), 9)


def pulley() -> cs.Phantom:
    """A porous acetal wheel with a rubber tyre, a bronze bush and three hollow steel dowels."""
    shapes = [column("rubber", 0, 0, 0.45, -0.16, 0.16), column("POM", 0, 0, 0.38, -0.26, 0.26)]
    shapes += pores("POM", (0.24, 0.24, 0.2), 14, (0.012, 0.035))
    shapes += tube("bronze", 0, 0, 0.11, 0.075, -0.33, 0.33)
    for x, y in ring(0.26, 3, 20):
        shapes += tube("steel", x, y, 0.045, 0.022, -0.2, 0.26)
    shapes += [column("POM", x, y, 0.05, -0.26, 0.26, fill=0) for x, y in ring(0.27, 3, 75)]
    return cs.Phantom(tuple(shapes), ("bronze", "steel"), 36)


def cylinder_block() -> cs.Phantom:
    """A porous aluminium casting with a steel liner, two studs and a channel."""
    shapes = [Shape("AlSi9Cu3", (0, 0, 0), (0.44, 0.34, 0.36), "cylinder")]
    shapes += pores("AlSi9Cu3", (0.3, 0.21, 0.3), 20, (0.01, 0.03))
    shapes += tube("steel", -0.08, 0, 0.19, 0.16, -0.36, 0.36)
    shapes += [column("steel", 0.24, y, 0.04, -0.1, 0.42) for y in (-0.15, 0.13)]
    shapes.append(Shape.rod("AlSi9Cu3", (0.3, -0.24, -0.22), (0.2, 0.3, -0.18), 0.035, fill=0))
    return cs.Phantom(tuple(shapes), ("steel",), 70)


def stimulator() -> cs.Phantom:
    """A titanium shell, one voxel thick at size 56, around a cell, ceramic parts and a platinum lead."""
    shapes = [
        Shape("Ti", (0, 0, 0), (0.43, 0.3, 0.41)),
        Shape("epoxy", (0, 0, 0), (0.412, 0.282, 0.392)),
        Shape.rod("316L", (-0.14, -0.1, -0.06), (-0.14, 0.1, -0.06), 0.16),
        Shape.rod("graphite", (-0.14, -0.09, -0.06), (-0.14, 0.09, -0.06), 0.15),
        Shape("epoxy", (0.05, 0, 0.24), (0.13, 0.1, 0.05), fill=0),
    ]
    shapes += [Shape.rod("alumina", (0.14, y, z), (0.26, y, z), 0.04) for y, z in ((-0.08, -0.12), (0.07, 0.02))]
    shapes += wire("Pt", [(-0.05, 0, 0.1), (0.1, -0.05, 0.13), (0.25, 0.03, 0.22)], 0.005)
    return cs.Phantom(tuple(shapes), ("Ti", "316L", "Pt"), 28)


def cable() -> cs.Phantom:
    """Three twisted copper cores in two plastics, inside an aluminium screen and a PVC sheath."""
    shapes = [column(name, 0, 0, radius, -0.4, 0.4) for name, radius in (("PVC", 0.44), ("Al", 0.38), ("PP", 0.36))]
    for low, high in zip(ring(0.19, 3), ring(0.19, 3, 30), strict=True):
        ends = (*low, -0.37), (*high, 0.37)
        shapes += [Shape.rod("PTFE", *ends, 0.13), Shape.rod("PE", *ends, 0.1), Shape.rod("Cu", *ends, 0.05)]
    shapes += [column("PP", x, y, 0.035, -0.4, 0.4, fill=0) for x, y in ring(0.28, 3, 75)]
    return cs.Phantom(tuple(shapes), ("Cu",), 16)


def molar() -> cs.Phantom:
    """A tooth in acrylic, with an amalgam filling and a titanium post."""
    shapes = [column("PMMA", 0, 0, 0.42, -0.41, 0.02), Shape("enamel", (0, 0, 0.19), (0.3, 0.26, 0.21))]
    shapes += [Shape("dentine", (x, 0, -0.08), (0.1, 0.14, 0.3), axis=(-x, 0, 1)) for x in (-0.13, 0.13)]
    shapes += [
        Shape("dentine", (0, 0, 0.15), (0.25, 0.21, 0.18)),
        Shape("tissue", (0, 0, 0.08), (0.12, 0.08, 0.05)),
        Shape.rod("tissue", (-0.09, 0, 0.08), (-0.16, 0, -0.33), 0.02),
        Shape.rod("Ti", (0.09, 0, 0.15), (0.15, 0, -0.25), 0.03),
        Shape("amalgam", (-0.04, 0.03, 0.31), (0.1, 0.07, 0.07)),
    ]
    return cs.Phantom(tuple(shapes), ("amalgam", "Ti"), 20)


def sensor() -> cs.Phantom:
    """A silicon die in epoxy, on copper legs with solder. The gold wires are half a voxel thick at size 96."""
    shapes = [column("epoxy", 0, 0, 0.42, -0.15, 0.36), column("FR4", 0, 0, 0.45, -0.36, -0.27)]
    shapes += pores("epoxy", (0.26, 0.26, 0.12), 9, (0.01, 0.025))
    shapes += [column("alumina", 0, 0, 0.2, -0.03, 0.03), column("Si", 0, 0, 0.14, 0.03, 0.09)]
    for x, y in ring(0.31, 5, 10):
        shapes += [Shape("SAC305", (x, y, -0.26), (0.05, 0.05, 0.035)), column("Cu", x, y, 0.022, -0.4, 0.06)]
        shapes += wire("Au", [(x, y, 0.06), (0.7 * x, 0.7 * y, 0.22), (0.35 * x, 0.35 * y, 0.09)], 0.0026)
    return cs.Phantom(tuple(shapes), ("Cu", "SAC305", "Au"), 8)


def shin() -> cs.Phantom:
    """A life-size lower leg with a hollow steel nail and two titanium screws."""
    shapes = [
        Shape("fat", (0, 0, 0), (0.4, 0.44, 0.41), "cylinder"),
        Shape("muscle", (0, -0.02, 0), (0.34, 0.37, 0.41), "cylinder"),
        Shape.rod("bone", (0.2, -0.08, -0.4), (0.22, -0.04, 0.4), 0.045),
        column("bone", -0.06, 0.18, 0.12, -0.41, 0.41),
        column("fat", -0.06, 0.18, 0.075, -0.41, 0.41),
        *tube("316L", -0.06, 0.18, 0.04, 0.018, -0.41, 0.3),
        Shape.rod("Ti", (-0.21, 0.15, 0.2), (0.09, 0.21, 0.22), 0.018),
        Shape.rod("Ti", (-0.09, 0.32, 0.05), (-0.03, 0.03, 0.05), 0.018),
    ]
    return cs.Phantom(tuple(shapes), ("316L", "Ti"), 140)


def biopsy() -> cs.Phantom:
    """Tissue in a polypropylene jar, with a hollow needle, silver seeds and specks of calcium."""
    shapes = [
        *tube("PP", 0, 0, 0.45, 0.4, -0.4, 0.4),
        column("ethanol", 0, 0, 0.4, -0.4, 0.25),
        Shape("fat", (0, 0.02, -0.08), (0.35, 0.3, 0.3)),
        Shape("tissue", (0.05, 0, -0.06), (0.2, 0.17, 0.18)),
        Shape.rod("304", (-0.2, 0.2, 0.4), (0, 0.04, -0.02), 0.035),
        Shape.rod("air", (-0.2, 0.2, 0.4), (0, 0.04, -0.02), 0.022, fill=0),
    ]
    shapes += [Shape.ball("hydroxyapatite", (x, y, x - 0.1), 0.035, fill=0.45) for x, y in ring(0.12, 4, 50)]
    shapes += [Shape.rod("Ag", (x, y, -0.2), (x + 0.03, y, -0.06), 0.012) for x, y in ring(0.22, 3)]
    return cs.Phantom(tuple(shapes), ("304", "Ag"), 30)


def bracket() -> cs.Phantom:
    """A ribbed magnesium cup with two brass inserts and a tungsten weight."""
    shapes = [column("Mg", 0, 0, 0.43, -0.35, 0.35), column("Mg", 0, 0, 0.36, -0.22, 0.35, fill=0)]
    shapes.append(Shape("Mg", (0, 0.03, -0.02), (0.4, 0.07, 0.25), "cylinder"))
    for x in (-0.24, 0.2):
        shapes += [column("Mg", x, 0.03, 0.13, -0.3, 0.3), *tube("brass", x, 0.03, 0.07, 0.04, 0, 0.3)]
    shapes.append(Shape.ball("W", (0.05, -0.22, -0.28), 0.035))
    return cs.Phantom(tuple(shapes), ("brass", "W"), 32)


def laminate() -> cs.Phantom:
    """Carbon fibre bonded to aluminium, with a thin crack, pores, two titanium rivets and a copper wire."""
    shapes = [Shape("CFRP", (0, 0, 0.1), (0.45, 0.33, 0.2), "cylinder")]
    shapes += pores("CFRP", (0.3, 0.2, 0.09), 8, (0.005, 0.015))
    shapes += [
        Shape("Al 7075", (0, 0, -0.18), (0.45, 0.33, 0.08), "cylinder"),
        Shape("CFRP", (0.1, 0, 0.14), (0.2, 0.15, 0.006), axis=(0.15, 0.1, 1), fill=0),
        Shape.rod("Cu", (-0.3, -0.17, 0.2), (0.28, -0.2, 0.24), 0.002),
    ]
    for x in (-0.2, 0.18):
        shapes += [column("Ti6Al4V", x, x / 4, 0.045, -0.32, 0.3), column("Ti6Al4V", x, x / 4, 0.08, 0.3, 0.34)]
    return cs.Phantom(tuple(shapes), ("Ti6Al4V", "Cu"), 26)


def pelvis() -> cs.Phantom:
    """A life-size section through two hip joints, whose heads are titanium balls."""
    shapes = [
        Shape("fat", (0, 0, 0), (0.44, 0.29, 0.2), "cylinder"),
        Shape("muscle", (0, 0, 0), (0.4, 0.25, 0.2), "cylinder"),
        Shape("water", (0, 0.05, 0), (0.08, 0.07, 0.1)),
        Shape("water", (0, -0.09, 0), (0.025, 0.02, 0.2), "cylinder", fill=0),
        Shape("bone", (0, -0.18, 0), (0.07, 0.03, 0.2), "cylinder", fill=0.65),
    ]
    for x in np.array([-0.5, 0.5]) * HIP_SPACING_MM / HIP_SIDE_MM:
        shapes += [
            Shape("bone", (x, 0, 0), (0.07, 0.11, 0.15), fill=0.7),
            Shape("bone", (1.55 * x, -0.05, 0), (0.035, 0.05, 0.15), fill=0.8),
            Shape.ball("Ti", (x, 0, 0), HIP_BALL_MM / 2 / HIP_SIDE_MM),
        ]
    return cs.Phantom(tuple(shapes), ("Ti",), HIP_SIDE_MM)


@dataclass(frozen=True)
class Scene:
    phantom: Callable[[], cs.Phantom]
    size: int
    kvp: float
    filters_mm: dict[str, float]
    photons: float = 5e4
    arc_deg: float = 360
    magnification: float = 3
    flaws: cs.Flaws = USUAL
    factor: float = 1  # on the flaws
    fan_beam: bool = False

    def simulate(self, seed: int = 0) -> cs.Simulation:
        phantom = self.phantom()
        geometry = micro_ct(self.size, phantom.side_mm, arc_deg=self.arc_deg, magnification=self.magnification)
        if self.fan_beam:
            geometry = cs.ConeBeam(geometry.vectors, (1, geometry.detector_shape[1]))
        return cs.simulate(
            phantom,
            grid=cs.Grid((1 if self.fan_beam else self.size, self.size, self.size), phantom.side_mm / self.size),
            geometry=geometry,
            spectrum=cs.Spectrum.tube(self.kvp, self.filters_mm),
            photons=self.photons,
            seed=seed,
            flaws=self.flaws.scaled(self.factor),
        )

    def ideal_twin(self) -> "Scene":
        return replace(self, factor=0)


SCENES = {
    "plated_bone": Scene(plated_bone, 64, 70, {"Al": 1}, 3e4),
    "stent": Scene(stent, 64, 60, {"Al": 0.5}, 2e4, magnification=8),
    "pulley": Scene(pulley, 64, 140, {"Cu": 0.3}),
    "cylinder_block": Scene(cylinder_block, 56, 200, {"Cu": 1}, 1e5, magnification=2),
    "stimulator": Scene(stimulator, 56, 110, {"Al": 2}, factor=0.5),
    "cable": Scene(cable, 48, 100, {"Cu": 0.1}, arc_deg=210),
    "molar": Scene(molar, 48, 100, {"Al": 1, "Cu": 0.1}, factor=1.5),
    "shin": Scene(shin, 64, 110, {"Al": 3, "Cu": 0.1}, 2e5, magnification=1.5, flaws=cs.Flaws(bowtie_mm=12)),
    "biopsy": Scene(biopsy, 48, 80, {"Al": 1}, factor=2),
    "bracket": Scene(bracket, 48, 130, {"Cu": 0.2}, arc_deg=240, factor=0),
    "sensor": Scene(sensor, 96, 120, {"Al": 1}, 3e4, magnification=10, factor=0.75),
    "laminate": Scene(laminate, 192, 90, {"Al": 1.5}, 2e4, arc_deg=220),
}
HIPS = Scene(pelvis, 256, 120, {"Al": 6}, 1e9, magnification=1.8, fan_beam=True)


def band(grid: cs.Grid) -> np.ndarray:
    """The voxels between the two balls of `pelvis`."""
    x, y, _ = grid.axes_mm()
    length, width = HIP_SPACING_MM - HIP_BALL_MM, HIP_BALL_MM
    return (abs(x) < length / 2 - BAND_MARGIN_MM) & (abs(y) < width / 2 - BAND_MARGIN_MM)


def band_hu(volume: np.ndarray, simulation: cs.Simulation) -> str:
    error = (volume - simulation.truth)[band(simulation.scan.grid)].mean()
    return f"{1000 * error / material('water').per_mm(simulation.energy_kev):+.1f}"


def psnr_and_near_hu(volume: np.ndarray, simulation: cs.Simulation) -> str:
    return "{psnr:.1f} / {near_hu:.0f}".format(**cs.score(volume, simulation))


def table(title: str, scenes: dict[str, Scene], seeds: list[int], figure: Callable[..., str]) -> None:
    print(f"\n| {title} | Size | kV | Arc | Flaws | Seed | NMAR | Default | Default, ideal twin |\n{'|---' * 9}|")
    for (name, scene), seed in product(scenes.items(), seeds):
        flawed, ideal = scene.simulate(seed), scene.ideal_twin().simulate(seed)
        fit = {"settings": cs.Settings(seed=seed)}
        runs = (flawed, {"method": "nmar"}), (flawed, fit), (ideal, fit)
        figures = [figure(cs.reconstruct(each.scan, **options).volume, each) for each, options in runs]
        cells = name, scene.size, scene.kvp, scene.arc_deg, f"x {scene.factor}", seed, *figures
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", choices=[*SCENES, "hips"], help="by default all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the noise and of the fit")
    given = parser.parse_args()
    names = given.scenes or [*SCENES, "hips"]
    if chosen := {name: SCENES[name] for name in names if name in SCENES}:
        table("`psnr` / `near_hu`", chosen, given.seeds, psnr_and_near_hu)
    if "hips" in names:
        table("Mean error between the balls, HU", {"hips": HIPS}, given.seeds, band_hu)


if __name__ == "__main__":
    main()
