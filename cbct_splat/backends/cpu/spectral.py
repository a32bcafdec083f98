"""The sum over the spectrum and its slopes, 16 pixels at a time."""

from __future__ import annotations

import numpy as np
from numba import prange

from cbct_splat.backends.cpu import lanes
from cbct_splat.backends.cpu.lanes import WIDTH, load, peek, poke, store
from cbct_splat.jit import kernel, threaded

LOG2E = np.float32(np.log2(np.e))


@kernel
def _attenuate_view(paths: np.ndarray, beam: np.ndarray, out: np.ndarray, slopes: np.ndarray) -> None:
    nodes, channels = len(beam), len(paths)
    terms = np.empty((nodes, WIDTH), np.float32)
    for pixel in range(0, paths.shape[1], WIDTH):
        top, transmitted = lanes.spread(-np.inf), lanes.spread(0)
        for node in range(nodes):
            term = lanes.spread(beam[node, 0])
            for channel in range(channels):
                term -= beam[node, 1 + channel] * load(paths, (channel, pixel))
            poke(terms, (node, 0), term)
            top = lanes.maximum(top, term)
        for node in range(nodes):
            term = lanes.exp2(lanes.maximum((peek(terms, (node, 0)) - top) * LOG2E, -100))
            poke(terms, (node, 0), term)
            transmitted += term
        store(out, (pixel,), 0 - top - lanes.log2(transmitted) * (1 / LOG2E))
        for channel in range(channels):
            slope = lanes.spread(0)
            for node in range(nodes):
                slope += beam[node, 1 + channel] * peek(terms, (node, 0))
            store(slopes, (channel, pixel), slope / transmitted)


@threaded
def attenuate(paths: np.ndarray, beam: np.ndarray, out: np.ndarray, slopes: np.ndarray) -> None:
    """`paths` and `slopes` are (view, channel, pixel), `out` is (view, pixel)."""
    for view in prange(len(paths)):
        _attenuate_view(paths[view], beam, out[view], slopes[view])
