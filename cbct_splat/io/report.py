"""report.html: one file, with no links, that shows a result beside FDK."""

from __future__ import annotations

import base64
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.arrays import to_host
from cbct_splat.io.picture import display_window
from cbct_splat.physics.materials import material
from cbct_splat.result import Result
from cbct_splat.scan import Scan

MOST_VOXELS = 160**3  # of each volume in the page; larger ones are thinned
MISFIT_VIEWS = 12


def _packed(array: np.ndarray, scale: float = 1.0) -> dict[str, Any]:
    """Half-precision floats, which keep a relative 0.05% from air to gold."""
    halves = np.clip(array / scale, -6e4, 6e4).astype("<f2")
    return {"shape": array.shape, "scale": scale, "data": base64.b64encode(zlib.compress(halves.tobytes(), 1)).decode()}


def _rows(entries: dict[str, Any]) -> list[tuple[str, str]]:
    return [(name, f"{value:.5g}" if isinstance(value, float) else str(value)) for name, value in entries.items()]


def write_report(result: Result, scan: Scan, fdk: np.ndarray | None, path: Path) -> None:
    """`scan` is the one that `result` was made from, and `fdk` a volume on the same grid to show beside it."""
    step = 1
    while result.volume[::step, ::step, ::step].size > MOST_VOXELS:
        step += 1
    thinned, info = (slice(None, None, step),) * 3, result.info
    through, white = display_window(result.volume[thinned], result.energy_kev)
    volumes = {"FDK": fdk, str(info.get("method", "result")): result.volume}
    summary = {"shape (z, y, x)": result.grid.shape, "voxel_mm": result.grid.voxel_mm, "energy_kev": result.energy_kev}
    summary |= {name: value for name, value in info.items() if not isinstance(value, dict)}
    page: dict[str, Any] = {
        "title": scan.notes.get("path", "Reconstruction"),
        "step": step,
        "through": through,
        "white": white,
        "water": result.energy_kev and float(material("water").per_mm(result.energy_kev)),
        "volumes": [(name, _packed(volume[thinned], white)) for name, volume in volumes.items() if volume is not None],
        "plots": [],
        "tables": [
            ("Result", _rows(summary)),
            *((name, _rows(value)) for name, value in info.items() if isinstance(value, dict) and value),
        ],
    }
    if result.spectrum:
        page["plots"].append(
            ("Spectrum", "keV", result.spectrum.energies_kev.tolist(), result.spectrum.weights.tolist())
        )
    if result.model:
        views = np.arange(0, len(scan.geometry), -(-len(scan.geometry) // MISFIT_VIEWS))
        misfit = to_host(scan.projections[views]) - result.project(
            scan.geometry[views], backend=info.get("backend", "auto")
        )
        sparse = slice(None, None, max(misfit.shape[1:]) // 512 + 1)
        page["material"], page["misfit"] = _packed(result.material()[thinned]), _packed(misfit[0, sparse, sparse])
        page["plots"] += [
            ("Convergence: loss of a pixel", "step", result.history["step"].tolist(), result.history["loss"].tolist()),
            ("Misfit: median size in -log T", "view", views.tolist(), np.median(np.abs(misfit), axis=(1, 2)).tolist()),
        ]
    text = json.dumps(page).replace("<", "\\u003c")  # no name can then end the script element
    path.write_text(
        Path(__file__).with_name("report.html").read_text(encoding="utf-8").replace("REPORT_DATA", text),
        encoding="utf-8",
    )
