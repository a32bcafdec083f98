"""The connected parts of a mask on the detector, and what lies along their outlines."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage


@dataclass(frozen=True)
class Regions:
    """The connected parts of a mask. Each pixel of it has a row, a column and the number of its region."""

    rows: np.ndarray
    columns: np.ndarray
    numbers: np.ndarray
    count: int

    @classmethod
    def of(cls, mask: np.ndarray) -> Regions:
        labels, count = ndimage.label(mask)
        rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
        return cls(rows, columns, labels[rows, columns] - 1, count)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.numbers, minlength=self.count)

    def means(self, values: np.ndarray, of: np.ndarray | slice = slice(None)) -> np.ndarray:
        """For each region, of `values` at its pixels, or at those listed in `of`. Zero where there are none."""
        numbers = self.numbers[of]
        return np.bincount(numbers, values, self.count) / np.maximum(np.bincount(numbers, minlength=self.count), 1)

    def mask(self, chosen: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        mask = np.zeros(shape, bool)
        mask[self.rows, self.columns] = chosen[self.numbers]
        return mask

    def outline(self, mask: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Which pixels lie at an edge, and the flat indices of each and of the three beyond it, (4, edge)."""
        edges, walks, width = [], [], mask.shape[1]
        for axis in axes:
            places, stride = (self.rows, self.columns)[axis], (width, 1)[axis]
            for sign in (-1, 1):
                within = (places + sign >= 0) & (places + sign < mask.shape[axis])
                here = self.rows * width + self.columns
                edge = np.flatnonzero(~mask.ravel()[here + sign * stride * within])
                walk = [here[edge]]
                for step in (1, 2, 3):
                    place = places[edge] + sign * step
                    ahead = walk[-1] + sign * stride * ((place >= 0) & (place < mask.shape[axis]))
                    walk.append(np.where(mask.ravel()[ahead], walk[-1], ahead))
                edges.append(edge)
                walks.append(np.stack(walk))
        return np.concatenate(edges), np.hstack(walks)
