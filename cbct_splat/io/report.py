"""report.html: one file, with no links, that shows a result beside FDK."""

from __future__ import annotations

import base64
import html
import json
import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.arrays import to_host
from cbct_splat.io.picture import display_window
from cbct_splat.io.scan_name import without_folders
from cbct_splat.memory import spare_bytes
from cbct_splat.physics.materials import material
from cbct_splat.result import Result
from cbct_splat.scanner.scan import Scan

MOST_VOXELS = 160**3  # of each volume in the page; larger ones are thinned
MISFIT_VIEWS = 12


def _packed(array: np.ndarray, scale: float = 1.0) -> dict[str, Any]:
    """Half-precision floats, which keep a relative 0.05% from air to gold."""
    halves = np.clip(array / scale, -6e4, 6e4).astype("<f2")
    return {"shape": array.shape, "scale": scale, "data": base64.b64encode(zlib.compress(halves.tobytes(), 1)).decode()}


def _rows(entries: dict[str, Any]) -> list[tuple[str, str]]:
    return [(name, f"{value:.5g}" if isinstance(value, float) else str(value)) for name, value in entries.items()]


def thinned(result: Result, memory_gb: float | None = None) -> Result:
    """As much of the result as the page holds, and the memory while it is written."""
    step, most = 1, min(MOST_VOXELS, spare_bytes(memory_gb) / 40)
    while math.prod(-(-length // step) for length in result.grid.shape) > most:
        step += 1
    return result.part(*[slice(None, None, step)] * 3)


def write_report(result: Result, shown: Result, scan: Scan, fdk: np.ndarray | None, path: Path) -> None:
    """`result` was made from `scan`. `shown` is the `thinned` result, and `fdk` a volume on the same grid."""
    info = without_folders(result.info)
    through, white = display_window(shown.volume, result.energy_kev)
    if fdk is not None and result.energy_kev is None:  # blind values have a scale of their own
        fdk = fdk * (white / display_window(fdk, None)[1])
    volumes = {"FDK": fdk, str(info.get("method", "result")): shown.volume}
    summary = {"shape (z, y, x)": result.grid.shape, "voxel_mm": result.grid.voxel_mm, "energy_kev": result.energy_kev}
    summary |= {name: value for name, value in info.items() if not isinstance(value, dict) and name != "warnings"}
    page: dict[str, Any] = {
        "title": info.get("scan", {}).get("name", "Reconstruction"),
        "step": round(shown.grid.voxel_mm / result.grid.voxel_mm),
        "through": through,
        "white": white,
        "water": result.energy_kev and float(material("water").per_mm(result.energy_kev)),
        "volumes": [(name, _packed(volume, white)) for name, volume in volumes.items() if volume is not None],
        "plots": [],
        "tables": [
            ("Result", _rows(summary)),
            *((name, _rows(value)) for name, value in info.items() if isinstance(value, dict) and value),
        ],
    }
    spectra = {"Spectrum as stated": result.spectrum}
    if result.spectrum and result.calibration and result.calibration.changes_spectrum:
        spectra["Spectrum as fitted"] = result.calibration.spectrum
    page["plots"] += [
        (name, "keV", each.energies_kev.tolist(), each.weights.tolist()) for name, each in spectra.items() if each
    ]
    if result.model:
        views = np.arange(0, len(scan.geometry), -(-len(scan.geometry) // MISFIT_VIEWS))
        some = scan[views].binned(max(-(-max(scan.geometry.detector_shape) // 512), info.get("fit_binning", 1)))
        misfit = to_host(some.projections) - result.project(some.geometry, backend=info.get("backend", "auto"))
        page["material"], page["misfit"] = _packed(shown.material()), _packed(misfit[0])
        page["plots"] += [
            ("Convergence: loss of a pixel", "step", result.history["step"].tolist(), result.history["loss"].tolist()),
            ("Misfit: median size in -log T", "view", views.tolist(), np.median(np.abs(misfit), axis=(1, 2)).tolist()),
        ]
    text = json.dumps(page).replace("<", "\\u003c")  # no name can then end the script element
    warnings = "".join(f"<p>{html.escape(line)}</p>" for line in info.get("warnings", ()))  # seen without scripts too
    parts, template = {"WARNINGS": warnings, "DATA": text}, Path(__file__).with_name("report.html").read_text("utf-8")
    filled = re.sub(r"REPORT_(WARNINGS|DATA)", lambda match: parts[match[1]], template)
    path.write_text(filled, encoding="utf-8", errors="replace")
