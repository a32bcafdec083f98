"""How much memory a job may take, and refusing one that cannot fit before it takes any."""

from __future__ import annotations

from pathlib import Path

import psutil

from cbct_splat.errors import InputError, positive

# Python, the libraries and the kernels; and the same in the one run that compiles the CPU's kernels.
PROGRAM_BYTES, COMPILING_BYTES = 0.28e9, 0.42e9
CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
LEAST_GB = 0.32
HELD_SHARE = 0.12  # of the spare memory: a larger scan or volume stays on disk
SAFE_SHARE = 0.85  # of the rest: the allocator holds on to some


def free_bytes() -> int:
    """Within a container's limit too, which the system's own figure ignores."""
    free = int(psutil.virtual_memory().available)
    for path in filter(Path.exists, CONTAINER_LIMITS):
        if (limit := path.read_text().strip()).isdigit():
            free = min(free, max(int(limit) - psutil.Process().memory_info().rss, 0))
    return free


def spare_bytes(memory_gb: float | None) -> float:
    """What arrays may take, if the whole process is to stay within `memory_gb` and within what is free."""
    if memory_gb is None:
        return SAFE_SHARE * free_bytes()
    if positive("memory_gb", memory_gb) < LEAST_GB:
        raise InputError(f"the program itself takes {PROGRAM_BYTES / 1e9:g} GB of memory: allow at least {LEAST_GB}")
    limit = memory_gb * 1e9
    return SAFE_SHARE * min(max(limit - COMPILING_BYTES, (limit - PROGRAM_BYTES) / 2), free_bytes())


def held_bytes(memory_gb: float | None) -> float:
    """The size up to which a scan or a volume is simply read into memory."""
    return HELD_SHARE * spare_bytes(memory_gb)


def require_memory(needed: float, what: str) -> None:
    if needed > (free := free_bytes()):
        raise InputError(f"{what} needs about {needed / 1e9:.3g} GB of memory, and {free / 1e9:.3g} GB is free")
