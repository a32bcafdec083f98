"""Detector images on disk: their order, their formats, and whether they can be the views of a scan."""

import re
from pathlib import Path

from cbct_splat.errors import InputError, NoImagesError
from cbct_splat.io.images.order import natural_order

__all__ = ["natural_order", "numbered_files"]


def numbered_files(folder: Path, prefix: str, first: int, count: int) -> list[Path]:
    """The TIFFs named prefix + number, `count` of them from `first` on."""
    pattern = re.compile(re.escape(prefix) + r"(\d+)\.tiff?", re.IGNORECASE)
    found = {int(match[1]): entry for entry in folder.iterdir() if (match := pattern.fullmatch(entry.name))}
    if not found:
        raise NoImagesError(f"{folder} holds none of the {count} images, which are named {prefix}<number>.tif")
    sample = next(iter(found.values()))
    for number in range(first, first + count):
        if number not in found:
            raise InputError(
                f"the image {folder / prefix}{number:0{len(sample.stem) - len(prefix)}}{sample.suffix} is missing"
            )
    return [found[number] for number in range(first, first + count)]
