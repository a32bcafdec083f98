"""The errors that name a cause the user can mend, and the checks on plain numbers that raise them."""

from __future__ import annotations

import errno
import math
from numbers import Real
from typing import Any


class InputError(ValueError):
    """A scan, geometry, spectrum, file or setting that cannot be used."""


class NoImagesError(InputError):
    """A scanner's file that came without any of its images."""


class BackendError(RuntimeError):
    """A back end that does not exist or cannot run on this machine."""


MENDABLE = InputError, BackendError, OSError, MemoryError  # CuPy's error for a full card is a MemoryError


def explained(error: BaseException) -> str:
    """An error and its notes, in words for the user."""
    if isinstance(error, MemoryError):
        text = f"the memory or the card is full: free some, or set a lower --memory-gb. {error}"
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        text = f"the disk is full ({error.strerror}): make room"
    else:
        text = str(error) if isinstance(error, MENDABLE) else repr(error)
    return "\n".join([text, *getattr(error, "__notes__", ())])


def positive(name: str, value: Any) -> float:
    """`value` as a float, if it is a finite number above zero."""
    if not isinstance(value, Real) or not math.isfinite(value) or value <= 0:
        raise InputError(f"{name} must be a positive number, not {value!r}")
    return float(value)


def within(name: str, value: Any, least: float, most: float) -> float:
    """`value` as a float, if it is a number in that range."""
    if not isinstance(value, Real) or not least <= float(value) <= most:
        raise InputError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    return float(value)


def counts(name: str, values: Any, axes: tuple[str, ...]) -> tuple[int, ...]:
    """`values` as one positive whole number for each of `axes`."""
    try:
        if len(values) == len(axes) and all(value == int(value) and 0 < value < 2**31 for value in values):
            return tuple(int(value) for value in values)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} must be positive whole numbers under 2^31 ({', '.join(axes)}), not {values!r}")
