"""Every tunable of a reconstruction."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

from cbct_splat.errors import InputError, within

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {"effort": 0.2, "detail_passes": 1.5},
    "default": {},
    "best": {"effort": 3.0},
}
METHODS = ("splat", "fdk", "li", "nmar")
MATERIAL_RULES = ("fitted", "tied", "free")
MAX_GAUSSIANS = 5_000_000
_MOST = {"gaussians": MAX_GAUSSIANS, "final_gaussians": MAX_GAUSSIANS, "steps": 10**7, "densify_every": 10**7}
_MOST |= {"seed": 2**63, "energies": 256}  # the rates go up to 1, and all else to 1000


@dataclass(frozen=True)
class Settings:
    """docs/settings.md explains each field. The defaults are meant for every scan."""

    # The size of the fit. None follows the scan.
    gaussians: int | None = None
    final_gaussians: int | None = None
    steps: int | None = None
    effort: float = 1.0
    views_per_step: int = 4
    densify_every: int = 40
    coarse_to_fine: bool = True
    fit_binning: int | None = None
    seed: int = 0

    # The physics.
    calibrate: bool = True
    energies: int = 8
    uniform_energies: bool = False
    material: str = "fitted"
    channel_tolerance: float = 0.02

    # The losses.
    ray_weights: bool = True
    sharpness: float = 6.0
    ssim_weight: float = 0.0
    tv_weight: float = 0.0

    # Adam's first rates, in units of each Gaussian's own width and mass.
    centre_rate: float = 0.15
    shape_rate: float = 0.05
    mass_rate: float = 0.06
    material_rate: float = 0.1

    # The detail pass.
    detail_passes: float = 6.0
    smoothing: float = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value, kind = field.name, getattr(self, field.name), str(field.type)
            least, most = int(name not in ("seed", "densify_every")), _MOST.get(name, 1 if "rate" in name else 1000)
            if kind.startswith("int") and not (value is None and "None" in kind):
                if not isinstance(value, Integral) or not least <= int(value) <= most:
                    raise InputError(
                        f"the setting {name} must be a whole number from {least} to {most:,}, not {value!r}"
                    )
                object.__setattr__(self, name, int(value))
            elif kind == "float":
                object.__setattr__(self, name, within(f"the setting {name}", value, 0, most))
        if self.material not in MATERIAL_RULES:
            raise InputError(f"the setting material must be one of {', '.join(MATERIAL_RULES)}, not {self.material!r}")

    @property
    def calibrates(self) -> bool:
        return self.calibrate and self.energies > 1

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Settings:
        """One of "fast", "default" and "best", with any field changed."""
        if name not in PRESETS:
            raise InputError(f"there is no preset {name!r}: choose from {', '.join(PRESETS)}")
        return cls(**(PRESETS[name] | changes))

    @classmethod
    def paper(cls, **changes: Any) -> Settings:
        """The paper's model, losses, energies and counts, with a free material and no detail pass."""
        paper = cls(
            gaussians=50_000, final_gaussians=500_000, steps=20_000, views_per_step=1, densify_every=200,
            energies=15, uniform_energies=True, material="free", channel_tolerance=0.0, material_rate=0.005,
            calibrate=False,
            coarse_to_fine=False, ray_weights=False, sharpness=0.0, ssim_weight=0.25, tv_weight=3.0, detail_passes=0.0,
        )  # fmt: skip
        return replace(paper, **changes)


@dataclass(frozen=True)
class Preparation:
    """What to mend before reconstructing. None is estimated from the data; a value is taken as it is."""

    air_level: float | None = None
    axis_shift_px: float | None = None
    roll_deg: float | None = None
    reverse: bool | None = None
    bad_pixels: bool = True
    rings: bool = True

    @classmethod
    def none(cls) -> Preparation:
        """Estimate and mend nothing."""
        return cls(0.0, 0.0, 0.0, False, False, False)

    def __post_init__(self) -> None:
        for name, most in (("air_level", 20), ("axis_shift_px", 1e5), ("roll_deg", 180)):
            if getattr(self, name) is not None:
                within(name, getattr(self, name), -most, most)
