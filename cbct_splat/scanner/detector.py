"""What a user knows of the detector."""

from __future__ import annotations

from dataclasses import dataclass

from cbct_splat.errors import within

MOST_GLARE = 0.4  # more than any usable detector has: a larger number is in per cent
WIDEST_BLUR_MM = 100  # a quarter of a large panel


@dataclass(frozen=True)
class Detector:
    """None is found from the scan, and a value is taken as it is.

    `blur_mm` is the standard deviation of the focal spot's and the scintillator's blur together, on the detector and
    without the pixel's own area. `glare` is the share of the light that spreads far.
    """

    blur_mm: float | None = None
    glare: float | None = None

    def __post_init__(self) -> None:
        for name, most in (("blur_mm", WIDEST_BLUR_MM), ("glare", MOST_GLARE)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, within(f"the detector's {name}", getattr(self, name), 0, most))
