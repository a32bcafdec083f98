"""What a scanner's files say about a scan, in one form. Readers fill it in, and the user may override it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.errors import InputError, within
from cbct_splat.geometry import ConeBeam
from cbct_splat.grid import Grid
from cbct_splat.physics.materials import material
from cbct_splat.physics.spectrum import Spectrum

CIRCLE = (
    "source_origin_mm",
    "source_detector_mm",
    "pixel_mm",
    "axis_offset_mm",
    "detector_offset_mm",
    "detector_roll_deg",
)
TUBE = ("kvp", "anode", "filters_mm")


@dataclass
class Recipe:
    """`values` holds the arguments of `ConeBeam.circular` and `Spectrum.tube`, or `vectors` and `spectrum`, and
    `white_level`. `images` finds the files, so that a scan can be described without them."""

    scanner: str
    images: Callable[[], Sequence[Path]]
    values: dict[str, Any]
    detector_shape: tuple[int, ...] | None = None
    line_integrals: bool = False
    flats: Sequence[Path] = ()
    darks: Sequence[Path] = ()
    grid: Grid | None = None
    assumed: dict[str, str] = field(default_factory=dict)  # by the name of the value that would settle it

    def override(self, given: Mapping[str, Any]) -> None:
        if "kvp" in given:
            self.values.pop("spectrum", None)
            self.assumed.pop("spectrum", None)
        if "vectors" in self.values and (clash := set(given) & {*CIRCLE, "angles_deg"}):
            raise InputError(f"{clash.pop()} is for a circular scan, and this scan's geometry is given as vectors")
        self.values.update(given)
        self.assumed = {
            name: text
            for name, text in self.assumed.items()
            if name not in given and not ("spectrum" in given and name in TUBE)
        }

    def geometry(self, views: int, shape: tuple[int, ...]) -> ConeBeam:
        """The geometry for that many images. `arc_deg` spreads them evenly where no angles are listed."""
        values = self.values
        if "vectors" in values:
            geometry = ConeBeam(values["vectors"], shape)
        else:
            if missing := [name for name in CIRCLE[:3] if name not in values]:
                raise InputError(f"the geometry lacks {', '.join(missing)}")
            if "angles_deg" in values:
                angles = values["angles_deg"]
            elif "arc_deg" in values or "angle_step_deg" in values:
                step = within(
                    "the step between angles", values.get("angle_step_deg", values.get("arc_deg", 0) / views), -1e4, 1e4
                )
                angles = values.get("first_angle_deg", 0) + np.arange(views) * step
            else:
                raise InputError("the geometry lacks its angles: give arc_deg, angle_step_deg or angles_deg")
            geometry = ConeBeam.circular(
                angles, detector_shape=(shape[0], shape[1]), **{name: values[name] for name in CIRCLE if name in values}
            )
        if len(geometry) != views:
            raise InputError(f"there are {views} images, but the geometry has {len(geometry)} views")
        return geometry


def spectrum_from(values: Mapping[str, Any]) -> Spectrum | None:
    if "kvp" in values and "spectrum" not in values:
        return Spectrum.tube(**{name: values[name] for name in TUBE if name in values})
    return values.get("spectrum")


def stated_filters(text: str) -> tuple[dict[str, Any], dict[str, str]]:
    """A scanner's free text, such as "Al 1mm" or "0.5 mm Al + 0.1 Cu", as a recipe's values and assumptions."""
    if re.fullmatch(r"(no filter|none|no|open|0)?", text.strip(), re.IGNORECASE):
        return {"filters_mm": {}}, {}
    layers: dict[str, float] = {}
    for part in re.split(r"\+|&|;|, ", text):
        found = re.findall(r"(\d+[.,]?\d*|\.\d+) *(mm|um|\xb5m)?", part, re.IGNORECASE)
        names = list(re.findall(r"[a-z]+", re.sub(r"(?i)(?<![a-z])(mm|um|\xb5m)|filter", " ", part), re.IGNORECASE))
        try:
            ((thickness, unit),), (name,) = found, names
            name = material(name.capitalize()).name
        except ValueError:
            return {}, {
                "filters_mm": f"no filter, because {text!r} gives no material and thickness: state it with --filter"
            }
        layers[name] = layers.get(name, 0) + float(thickness.replace(",", ".")) / (
            1 if unit.lower() in ("", "mm") else 1000
        )
    return {"filters_mm": layers}, {}
