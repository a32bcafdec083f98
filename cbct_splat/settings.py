"""Every tunable of a reconstruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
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
MAX_STEPS = 10**7


def _checked(default: Any, check: Callable[[str, Any], Any]) -> Any:
    """A field. `check` takes its name and value, and returns the value in its plain type or raises."""
    return field(default=default, metadata={"check": check})


def _whole(default: int | None, least: int = 1, most: int = 1000) -> Any:
    def check(name: str, value: Any) -> int | None:
        if value is None and default is None:
            return None
        if not isinstance(value, Integral) or not least <= int(value) <= most:
            raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
        return int(value)

    return _checked(default, check)


def _real(default: float, most: float = 1000) -> Any:
    return _checked(default, lambda name, value: within(name, value, 0, most))


def _choice[T](default: T, choices: Sequence[T]) -> T:
    def check(name: str, value: Any) -> T:
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
        return choices[choices.index(value)]

    return _checked(default, check)


def _switch(default: bool) -> bool:
    return _choice(default, (True, False))


@dataclass(frozen=True)
class Settings:
    """docs/settings.md explains each field. The defaults are meant for every scan."""

    # The size of the fit. None follows the scan.
    gaussians: int | None = _whole(None, most=MAX_GAUSSIANS)
    final_gaussians: int | None = _whole(None, most=MAX_GAUSSIANS)
    steps: int | None = _whole(None, most=MAX_STEPS)
    effort: float = _real(1.0)
    views_per_step: int = _whole(4)
    densify_every: int = _whole(40, least=0, most=MAX_STEPS)
    coarse_to_fine: bool = _switch(True)
    fit_binning: int | None = _whole(None)
    seed: int = _whole(0, least=0, most=2**63)

    # The physics.
    calibrate: bool = _switch(True)
    energies: int = _whole(8, most=256)
    uniform_energies: bool = _switch(False)
    material: str = _choice("fitted", MATERIAL_RULES)
    channel_tolerance: float = _real(0.02)

    # The losses.
    ray_weights: bool = _switch(True)
    sharpness: float = _real(6.0)
    ssim_weight: float = _real(0.0)
    tv_weight: float = _real(0.0)

    # Adam's first rates, in units of each Gaussian's own width and mass.
    centre_rate: float = _real(0.15, most=1)
    shape_rate: float = _real(0.05, most=1)
    mass_rate: float = _real(0.06, most=1)
    material_rate: float = _real(0.1, most=1)

    # The voxel refinement.
    detail_passes: float = _real(6.0)
    smoothing: float = _real(1.0)

    def __post_init__(self) -> None:
        for each in fields(self):
            value = each.metadata["check"](f"the setting {each.name}", getattr(self, each.name))
            object.__setattr__(self, each.name, value)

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
        """The paper's model, losses, energies and counts, with a free material and no voxel refinement."""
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
