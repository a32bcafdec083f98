"""What a real scanner does to a scan, and its log does not tell."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass

from cbct_splat.errors import within

LARGEST_FACTOR = 2.0  # beyond twice the usual flaws, a scanner is due for repair
# Far beyond any scanner, but where each flaw's model still holds.
RANGES = {
    "scintillator_mm": (1e-3, math.inf),
    "heel_mm": (0, 20),
    "bowtie_mm": (0, 100),
    "focal_spot_px": (0, 10),
    "light_spread_px": (0, 10),
    "glare": (0, 0.5),
    "scatter": (0, 20),
    "read_noise": (0, 1e4),
    "flat_noise": (0, 2),
    "lag": (0, 0.5),
}


@dataclass(frozen=True)
class Flaws:
    """The defaults are usual for a micro-CT scanner with a flat panel. docs/simulator.md gives each flaw's shape."""

    scintillator_mm: float = 0.4  # of CsI, which lets hard photons through; math.inf stops them all
    heel_mm: float = 0.4  # the anode's own filtering at the last row, as aluminium
    bowtie_mm: float = 0.0  # of aluminium, at the first and the last column
    focal_spot_px: float = 0.4  # a standard deviation on the detector
    light_spread_px: float = 0.55  # the same, in the scintillator, so that it blurs the noise too
    glare: float = 0.03  # the share of the light that lands far away
    scatter: float = 1.6  # times single Compton scatter: above 1 for coherent and repeated scatter, less with a grid
    read_noise: float = 3.0  # a standard deviation, in photons
    flat_noise: float = 0.18  # the flat field's noise over one frame's: that of a mean of 30 frames
    lag: float = 0.01  # the share of a frame's signal that comes out in later frames

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            object.__setattr__(self, name, within(name, size, *RANGES[name]))

    def scaled(self, factor: float) -> Flaws:
        """Every flaw `factor` times as large, from 0, the same scanner made ideal, to 2. The scintillator thins."""
        factor = within("the factor on the flaws", factor, 0, LARGEST_FACTOR)
        sizes = {name: size * factor for name, size in asdict(self).items()}
        return Flaws(**sizes | {"scintillator_mm": self.scintillator_mm / factor if factor else math.inf})
