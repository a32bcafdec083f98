"""The CUDA sources as single texts, ready for NVRTC."""

from __future__ import annotations

import re
from pathlib import Path

from cbct_splat.errors import BackendError

OPTIONS = ("--std=c++17",)


def folder() -> Path:
    """`cbct_splat/cuda` in a wheel, `cuda` in a checkout. In site-packages the latter is NVIDIA's."""
    package = Path(__file__).parents[2]
    for candidate in (package / "cuda", package.parent / "cuda"):
        if (candidate / "common.cuh").is_file():
            return candidate
    raise BackendError("the CUDA sources are missing from this installation: reinstall cbct-splat")


def source(name: str, channels: int) -> str:
    """One file with its headers pasted in, because CuPy's cache goes by the text and would miss a changed header."""

    def text(file: str) -> str:
        lines = (folder() / file).read_text(encoding="utf-8").splitlines()
        for number, line in enumerate(lines):
            if header := re.fullmatch(r'#include "(.+)"', line):
                lines[number] = f'{text(header[1])}#line {number + 2} "{file}"'
        return "\n".join([f'#line 1 "{file}"', *lines, ""])

    return f"#define CHANNELS {channels}\n{text(name + '.cu')}"
