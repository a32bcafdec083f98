"""Draws docs/geometry.png from a real `ConeBeam`, so that the picture cannot disagree with the code."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import cbct_splat as cs

geometry = cs.ConeBeam.circular([0], 100, 190, (6, 8), 11)
source, centre = geometry.sources[0], geometry.centres[0]
figure = Figure((9, 4.2), dpi=110, layout="constrained")
axes = figure.subplots()
SEEN = np.array([[-0.92, 0.5, 0], [-0.14, -0.3, 0.95]])  # a view from +y, a little above


def line(*points: np.ndarray, **style: object) -> None:
    axes.plot(*SEEN @ np.transpose(points), **{"color": "0.6", "linewidth": 0.8} | style)


def label(point: np.ndarray, text: str, colour: str = "black", **style: object) -> None:
    axes.text(*SEEN @ point, text, color=colour, **{"ha": "center", "va": "center"} | style)


def arrow(start: np.ndarray, end: np.ndarray, colour: str, heads: str = "->") -> None:
    style = {"arrowstyle": heads, "color": colour, "shrinkA": 0}
    axes.annotate("", SEEN @ end, SEEN @ start, arrowprops=style, annotation_clip=False)


def pixel(row: float, column: float) -> np.ndarray:
    return source + geometry.rays(np.array(row), np.array(column))[0]


for row in np.arange(7) - 0.5:
    line(pixel(row, -0.5), pixel(row, 7.5))
for column in np.arange(9) - 0.5:
    line(pixel(-0.5, column), pixel(5.5, column))
for row, column in ((-0.5, -0.5), (-0.5, 7.5), (5.5, -0.5), (5.5, 7.5)):
    line(source, pixel(row, column), color="0.85")
line(source, centre, linestyle="--")
first = pixel(0, 0)
for end, text, side in ((pixel(0, 10), "columns", "left"), (pixel(7, 0), "rows", "center")):
    arrow(first, end, "tab:red")
    label(end - np.array([0, 0, 1]), text, "tab:red", ha=side, va="top")
line(first, first, marker="o", color="tab:red")
label(first + np.array([0, 0, 12]), "pixel [0, 0]", "tab:red")
for name, direction in zip("xyz", np.eye(3), strict=True):
    arrow(np.zeros(3), 32 * direction, "tab:blue")
    label(38 * direction + [0, 0, 2], name, "tab:blue", size=13)
turn = cs.ConeBeam.circular(np.linspace(0, 32, 30), 100, 190, (1, 1), 1).sources
line(*turn, color="tab:green")
arrow(turn[-3], turn[-1], "tab:green")
label(turn[-1] + [-3, 0, -1], "positive angles", "tab:green", ha="left")
line(source, source, marker="o", color="black")
label(source + np.array([5, 0, 10]), "source at angle 0")
for end, depth, text in ((np.zeros(3), 48, "source_origin_mm"), (centre, 68, "source_detector_mm")):
    down = np.array([0, 0, -depth])
    arrow(source + down, end + down, "black", "<->")
    line(end, end + down, linestyle=":")
    label((source + end) / 2 + down + [0, 0, 5], text, rotation=8.6, rotation_mode="anchor")
line(source, source + down, linestyle=":")
axes.set(aspect="equal", ylim=(-86, 68))
axes.set_axis_off()
figure.savefig(Path(__file__).parents[1] / "docs/geometry.png")
