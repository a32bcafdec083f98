"""What a job says while it runs. A warning doubts the result; a notice only tells what is going on."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

LOGGER = logging.getLogger("cbct_splat")
_lists: ContextVar[tuple[list[str], ...]] = ContextVar("warnings", default=())
_muted: ContextVar[bool] = ContextVar("muted", default=False)


def _beside_the_bar() -> AbstractContextManager[None]:
    """What is printed within it gets a line of its own, and the progress bar is drawn again below."""
    from tqdm import tqdm

    return tqdm.external_write_mode(file=sys.stderr)


def notice(text: str) -> None:
    """Logged at INFO. A program that has not set up logging gets it on standard error, as it does warnings."""
    with _beside_the_bar():
        if LOGGER.hasHandlers():
            LOGGER.info("%s", text)
        else:
            print(text, file=sys.stderr)


def warn(text: str) -> None:
    """`text` names the cause and the cure. Call it on the job's own thread, so that it reaches the result."""
    line, lists = "Warning: " + " ".join(text.split()), _lists.get()
    if not _muted.get() and not any(line in lines for lines in lists):
        with _beside_the_bar():
            LOGGER.warning("%s", line)
    for lines in lists:
        lines += [line] * (line not in lines)


@contextmanager
def collected(earlier: Iterable[str] = (), muted: bool = False) -> Iterator[list[str]]:
    """The `earlier` warnings and those given within, each once. If `muted`, they go to this list and nowhere else."""
    lines = list(earlier)
    lists = _lists.set((lines,) if muted else (*_lists.get(), lines))
    silence = _muted.set(muted or _muted.get())
    try:
        yield lines
    finally:
        _lists.reset(lists)
        _muted.reset(silence)


@contextmanager
def printed() -> Iterator[None]:
    """Within it, notices and warnings go to standard error."""
    handler, level = logging.StreamHandler(), LOGGER.level
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)
        LOGGER.setLevel(level)


def silence_notices() -> None:
    """Until the end of `printed`."""
    LOGGER.setLevel(logging.WARNING)
