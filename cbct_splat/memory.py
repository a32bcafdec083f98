"""Refusing a job that cannot fit, before it takes any memory."""

from __future__ import annotations

import psutil

from cbct_splat.errors import InputError


def free_bytes() -> int:
    return int(psutil.virtual_memory().available)


def installed_bytes() -> int:
    return int(psutil.virtual_memory().total)


def working_bytes(pixels: float, voxels: float, method: str = "splat") -> float:
    """About the most memory that a method takes, besides the scan itself."""
    return 4 * {"splat": 2.3 * pixels + 20 * voxels, "fdk": 2 * voxels}.get(method, 8 * voxels)


def require_memory(needed: float, what: str, free: float | None = None) -> None:
    """`free` is the host's free memory unless given."""
    free = free_bytes() if free is None else free
    if needed > free:
        raise InputError(
            f"{what} needs about {needed / 1e9:.3g} GB of memory, and {free / 1e9:.3g} GB is free: "
            "bin the scan (--bin), skip views (--every) or take larger voxels"
        )
