"""A stack of detector images that stay on disk until one is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import numpy as np

from cbct_splat.errors import InputError


class Role(IntEnum):
    """The values of NXtomo's image_key."""

    VIEW = 0
    FLAT = 1
    DARK = 2
    UNUSED = 3


@contextmanager
def naming(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each codec has errors of its own
        raise InputError(f"cannot read the image {name}, which may be missing or cut short: {error}") from error


@dataclass(frozen=True)
class Stack:
    count: int
    shape: tuple[int, ...]  # of one image
    dtype: np.dtype
    name: Callable[[int], str]
    load: Callable[[int], np.ndarray]
    stated_roles: np.ndarray | None = None
    seams: Sequence[int] = ()  # the images at which a new folder, file or numbering starts
    fill_values: Sequence[float] = ()  # what the format gives for an image that was never written
    linked: Sequence[Path] = ()  # other files that hold its data
    notes: Mapping[str, str] = field(default_factory=dict)

    @property
    def roles(self) -> np.ndarray:
        return np.full(self.count, Role.VIEW) if self.stated_roles is None else self.stated_roles

    def read(self, index: int, is_dark: bool = False) -> np.ndarray:
        """A new float32 array. A dark may be zero all over, as those of counting detectors are."""
        with naming(self.name(index)):
            image = self.load(index).astype(np.float32, copy=False)
        if not is_dark and image[-1, -1] in self.fill_values and (image == image[-1, -1]).all():
            raise InputError(
                f"the image {self.name(index)} is {image[-1, -1]:g} all over, so it was never written: "
                "was the scan stopped, or the copy cut short?"
            )
        return image


def names_in(source: Path, count: int) -> Callable[[int], str]:
    return lambda index: f"{index} of {source}" if count > 1 else str(source)


def joined(parts: Sequence[Stack]) -> Stack:
    """Stacks of one shape, end to end."""
    starts = np.cumsum([0, *(part.count for part in parts)])

    def locate(index: int) -> tuple[Stack, int]:
        place = int(np.searchsorted(starts, index, "right")) - 1
        return parts[place], index - int(starts[place])

    def name(index: int) -> str:
        part, within = locate(index)
        return part.name(within)

    def load(index: int) -> np.ndarray:
        part, within = locate(index)
        return part.load(within)

    return Stack(
        int(starts[-1]),
        parts[0].shape,
        parts[0].dtype,
        name,
        load,
        np.concatenate([part.roles for part in parts]),
        [int(start + seam) for start, part in zip(starts, parts, strict=False) for seam in (0, *part.seams)][1:],
        list({value for part in parts for value in part.fill_values}),
        [path for part in parts for path in part.linked],
        parts[0].notes,
    )
