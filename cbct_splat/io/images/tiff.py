"""The images of a TIFF file. tifffile fills in or leaves out what a file lacks, so that is looked for here."""

from __future__ import annotations

import json
import logging
import math
import re
import struct
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.io.images.order import role_named
from cbct_splat.io.images.stack import Role, Stack, names_in

SUFFIXES = (".tif", ".tiff")
ORIENTATION, TOP_LEFT, FIRST_TRANSPOSED = 274, 1, 5  # the tag, and two of its eight values


class _Complaints(logging.Handler):
    """Counts the errors that tifffile logs in place of raising them, and keeps its log off standard error."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += record.levelno >= logging.ERROR


_COMPLAINTS = _Complaints()
logging.getLogger("tifffile").addHandler(_COMPLAINTS)


def _cut_short(source: object, sign: str) -> InputError:
    return InputError(f"{source} is cut short or damaged: {sign}. Copy it again")


def _holds_its_data(page: Any, size: int) -> bool:
    if page.is_contiguous:  # some cameras state wrong lengths, which are not needed here
        return bool(0 < page.dataoffsets[0] <= size - page.nbytes)
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=False))
    return len(segments) >= math.prod(page.chunked) and all(0 < at < at + length <= size for at, length in segments)


def _chain_is_whole(tiff: Any) -> bool:
    """Whether the last page that could be read says that it is the last."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    return bool(tiff.filehandle.read(tiff.tiff.offsetsize) == struct.pack(tiff.tiff.offsetformat, 0))


def _without_previews(pages: list[Any]) -> list[Any]:
    """A preview is marked as one, or is at most half as wide and stands at an end or beside every image."""
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
    widest = max(page.imagewidth for page in pages)
    small = [2 * page.imagewidth <= widest + 1 for page in pages]
    if 2 * sum(small) == len(pages) or not any(small[1:-1]):
        return [page for page, is_small in zip(pages, small, strict=True) if not is_small] or pages
    return pages


def _stated_axes(tiff: Any, page: Any) -> list[int]:
    """The lengths, but for an image's own, that ImageJ's or tifffile's description gives the stack at this page."""
    if page.imagej_description:
        stated = tiff.imagej_metadata or {}
        lengths = [stated.get(axis, 1) for axis in ("channels", "slices", "frames")]
        return lengths if math.prod(lengths) > 1 else [stated.get("images", 1)]
    if (page.shaped_description or "").startswith("{"):
        lengths = [length for length in json.loads(page.shaped_description)["shape"] if length > 1]
        return lengths[: len(lengths) - sum(length > 1 for length in page.shape)]
    return []


def _count(source: Path, lengths: list[int]) -> int:
    if len(longer := [length for length in lengths if length > 1]) > 1:
        raise InputError(
            f"{source} holds {' x '.join(map(str, longer))} images, such as channels of each view: "
            "save the projections alone"
        )
    return math.prod(longer)


def _ome_series(source: Path, tiff: Any, pages: list[Any]) -> list[tuple[str, list[Any]]]:
    """The name and the pages of each image of an OME-TIFF, as far as they are in this file."""
    by_offset, found = {page.offset: page for page in pages}, []
    for series in tiff.series:
        count = _count(source, [n for axis, n in zip(series.axes, series.shape, strict=True) if axis not in "YXS"])
        if len(listed := [page for page in series if page is not None]) < count:
            raise _cut_short(source, f"it lists {count} images and holds {len(listed)}")
        own = [by_offset[page.offset] for page in listed if page.parent is tiff and page.offset in by_offset]
        found += [(series.name or "", own)] * bool(own)
    return found


def _described_series(source: Path, tiff: Any, pages: list[Any]) -> list[tuple[str, list[Any]]]:
    """The name and the pages of each stack that was written to the file."""
    found, start = [], 0
    while start < len(pages):
        count = _count(source, _stated_axes(tiff, pages[start]) if pages[start].description else [])
        if start + count > len(pages):
            raise _cut_short(source, f"it lists {start + count} images and holds {len(pages)}")
        if pages[0].imagej_description and 1 < count < len(pages):
            raise InputError(f"{source} lists {count} images and holds {len(pages)}: save the projections alone")
        name = re.search(r'"name": "([^"]*)"', pages[start].description)
        found.append((name[1] if name else "", pages[start : start + count]))
        start += count
    return found


def _decoded(name: str, page: Any, lock: Any) -> np.ndarray:
    before = _COMPLAINTS.count
    image = page.asarray(lock=lock)
    # The complaint may be about another thread's page. Padding shows for certain if another fill changes the image.
    if _COMPLAINTS.count != before and not np.array_equal(image, page.asarray(lock=lock, fillvalue=1), equal_nan=True):
        raise _cut_short(name, "its compressed data end early")
    return image


def _orientation(page: Any, otherwise: int = TOP_LEFT) -> int:
    stated = page.tags.valueof(ORIENTATION)
    return int(stated) if stated in range(1, 9) else otherwise


def _of_pages(source: Path, tiff: Any, series: list[tuple[str, list[Any]]]) -> Stack:
    pages = [page for _, own in series for page in own]
    first, name, lock = pages[0], names_in(source, len(pages)), threading.RLock()
    for index, page in enumerate(pages):
        if (page.shape, page.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"the image {name(index)} is {page.shape} of {page.dtype}, and the first {first.shape} of {first.dtype}"
            )
        if _orientation(page, _orientation(first)) != _orientation(first):
            raise InputError(f"the image {name(index)} has another Orientation tag than the first")
        if not _holds_its_data(page, tiff.filehandle.size):
            raise _cut_short(name(index), "the file lacks some of its pixels")
    tiff.filehandle.set_lock(True)
    stack = Stack(len(pages), first.shape, first.dtype, name, lambda index: _decoded(name(index), pages[index], lock))
    if len(series) == 1:
        return stack
    counts = [len(own) for _, own in series]
    roles = np.repeat([role_named(title) for title, _ in series], counts)
    seams = [start for start, count in zip(accumulate(counts), counts[1:], strict=False) if count > 1]
    return replace(stack, stated_roles=roles if Role.VIEW in roles else None, seams=seams)


def _of_one_block(source: Path, tiff: Any, page: Any, count: int) -> Stack:
    """ImageJ lists only the first page of a large stack, and the others' pixels follow its own."""

    def load(index: int) -> np.ndarray:
        at = page.dataoffsets[0] + index * page.nbytes
        return np.fromfile(source, page.dtype.newbyteorder(tiff.byteorder), page.size, offset=at).reshape(page.shape)

    return Stack(count, page.shape, page.dtype, names_in(source, count), load)


def _upright(image: np.ndarray, tag: int) -> np.ndarray:
    down, along = ((1, 1), (1, -1), (-1, -1), (-1, 1))[(tag - 1) % 4]
    return (image.T if tag >= FIRST_TRANSPOSED else image)[::down, ::along].copy()


def _then(stack: Stack, change: Callable[[np.ndarray], np.ndarray], **notes: str) -> Stack:
    return replace(stack, load=lambda index: change(stack.load(index)), notes={**stack.notes, **notes})


def _as_shown(stack: Stack, tiff: Any, first: Any) -> Stack:
    """With the Orientation tag applied, and ImageJ's linear calibration, in which it keeps signed values."""
    stated = tiff.imagej_metadata or {}
    if stated.get("cf") == 0 and {"c0", "c1"} <= set(stated):
        offset, slope = np.float32(stated["c0"]), np.float32(stated["c1"])
        stack = _then(stack, lambda image: offset + slope * image, calibration=f"ImageJ's, {offset:g} + {slope:g} x")
    if (tag := _orientation(first)) != TOP_LEFT:
        note = f"the images are turned or mirrored as their Orientation tag ({tag}) says"
        stack = _then(stack, lambda image: _upright(image, tag), orientation=note)
    return replace(stack, shape=stack.shape[::-1]) if tag >= FIRST_TRANSPOSED else stack


def open_tiff(source: Path, files: ExitStack, is_one_of_many: bool) -> Stack:
    """A lone page in one of many files is taken as it is: its description may be that of the stack it came from."""
    import tifffile

    tiff: Any = files.enter_context(tifffile.TiffFile(source))
    if not (listed := list(tiff.pages)):
        raise _cut_short(source, "it lists no image")
    pages = _without_previews(listed)
    first = pages[0]
    if len(pages) == 1 and first.axes == "SYX" and first.shaped_description:  # how tifffile stores 3 or 4 images
        planes = _of_pages(source, tiff, [("", pages)]).load(0)
        stack = Stack(
            len(planes), planes.shape[1:], planes.dtype, names_in(source, len(planes)), lambda k: planes[k].copy()
        )
        return _as_shown(stack, tiff, first)
    if first.ndim != 2:
        raise InputError(f"{source} is a colour image or a volume: projections have one value a pixel")
    count = math.prod(_stated_axes(tiff, first))
    if (
        len(pages) == 1 < count
        and first.is_final
        and first.dataoffsets[0] + count * first.nbytes <= tiff.filehandle.size
    ):
        stack = _of_one_block(source, tiff, first, _count(source, _stated_axes(tiff, first)))
    elif len(pages) == 1 and is_one_of_many:
        stack = _of_pages(source, tiff, [("", pages)])
    elif not _chain_is_whole(tiff):
        raise _cut_short(source, f"its list of pages breaks off after {len(listed)}")
    else:
        stack = _of_pages(source, tiff, (_ome_series if tiff.is_ome else _described_series)(source, tiff, pages))
    return _as_shown(stack, tiff, first)
