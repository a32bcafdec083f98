"""What a scanner's files say about a scan, in one form. Readers fill it in, and the user may override it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.errors import InputError, within
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.messages import warn
from cbct_splat.physics.material_names import NAMES
from cbct_splat.physics.materials import material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.scanner.detector import MOST_GLARE, Detector

CIRCLE = (
    "source_origin_mm",
    "source_detector_mm",
    "pixel_mm",
    "axis_offset_mm",
    "detector_offset_mm",
    "detector_roll_deg",
    "tilt_deg",
)
TUBE = ("kvp", "anode", "filters_mm")
WIDEST_BLUR_PX = 16  # no scanner samples its blur more finely: a larger number is in micrometres
DETECTOR = {
    "blur_px": ("a standard deviation in pixels", WIDEST_BLUR_PX),
    "glare": ("a share of the light", MOST_GLARE),
}
HANDEDNESS = {
    "handedness": "the images are as seen from the source, with row 0 at the top. If the scanner stores them as seen "
    "from the detector, the volume is a mirror image"
}
VISIBLE_DRIFT_PX = 1  # a drift that a vendor has measured, and that is not applied, blurs from here on
THICKEST_FILTER_MM = 50  # a larger number is a grade, as in "Al 6061"
LONGEST_LAYER = 200  # characters, which bounds the search for its thickness
_UNITS_MM = {"mm": 1, "cm": 10, "um": 1e-3, "\u03bcm": 1e-3}
_THICKNESS = r"(?P<number>\d+(?:[.,]\d*)?|\.\d+) ?(?P<unit>[mcu\xb5]m)?"


@dataclass
class Recipe:
    """`values` holds the arguments of `ConeBeam.circular` and `Spectrum.tube`, or `vectors` and `spectrum`, and
    `white_level` and those of `DETECTOR`. `images` finds the files, so that a scan can be described without them."""

    scanner: str
    images: Callable[[], Sequence[Path]]
    values: dict[str, Any]
    detector_shape: tuple[int, ...] | None = None
    line_integrals: bool = False
    flats: Sequence[Path] = ()
    darks: Sequence[Path] = ()
    grid: Grid | None = None
    assumed: dict[str, str] = field(default_factory=dict)  # by the name of the value that would settle it
    refusals: Sequence[tuple[str, str | None]] = ()  # why it cannot be read, and the value that would settle that
    doubts: Sequence[str] = ()

    def override(self, given: Mapping[str, Any]) -> None:
        """Lay the user's values over the file's. Then a refusal that they do not settle stands, and doubts are told."""
        for reason, name in self.refusals:
            if name not in given:
                raise InputError(reason)
        for doubt in self.doubts:
            warn(doubt)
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


def check_detector(values: Mapping[str, Any], prefix: str = "") -> None:
    for name, (meaning, most) in DETECTOR.items():
        within(f"{prefix}{name}, {meaning},", values.get(name, 0), 0, most)


def detector_from(values: Mapping[str, Any], geometry: ConeBeam, known: Detector | None = None) -> Detector:
    """`values` laid over what is `known`. The blur counts pixel widths of `geometry`, which is not yet binned."""
    stated = {"glare": values["glare"]} if "glare" in values else {}
    if "blur_px" in values:
        stated["blur_mm"] = values["blur_px"] * geometry.pitch_mm[1]
    return replace(known or Detector(), **stated)


def _layer(text: str) -> tuple[str, float]:
    """A material and its thickness in mm, from text that has them in either order."""
    for pattern in (rf"(?P<name>.+?)[ :_=(-]*(?<![\d.,]){_THICKNESS}\)?", rf"{_THICKNESS}[ _-]*(?:of )?(?P<name>.+)"):
        if match := re.fullmatch(pattern, text, re.IGNORECASE):
            thickness = float(match["number"].replace(",", ".")) * _UNITS_MM[(match["unit"] or "mm").casefold()]
            with suppress(InputError):
                if thickness <= THICKEST_FILTER_MM and text.upper() not in NAMES:  # PA6 is not 6 mm of PA
                    return material(match["name"]).name, thickness
    raise InputError(f"{text!r} gives no material and thickness")


def stated_filters(text: str) -> tuple[dict[str, Any], dict[str, str]]:
    """A scanner's free text, such as "Al 1mm" or "0.5 mm Al + 0.1 Cu", as a recipe's values and assumptions."""
    bare = " ".join(re.sub(r"(?i)filters?", " ", text).split())
    layers: dict[str, float] = {}
    try:
        for part in () if bare.lower() in ("", "no", "none", "open", "0") else re.split(r"[+&;]|, | and | / ", bare):
            name, thickness = _layer(part.strip()[:LONGEST_LAYER])
            layers[name] = layers.get(name, 0) + thickness
    except InputError:
        return {}, {
            "filters_mm": f"no filter, because {text!r} gives no material and thickness: state it with --filter"
        }
    return {"filters_mm": layers}, {}
