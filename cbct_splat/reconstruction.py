"""`reconstruct` and `fdk`: from a scan to a result, with every input checked before the work starts."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike

import numpy as np
from tqdm import tqdm

from cbct_splat import __version__
from cbct_splat.analytic.fdk import fdk_volume, named_window
from cbct_splat.analytic.inpainting import inpainted_volume
from cbct_splat.arrays import to_host
from cbct_splat.backends import get_backend
from cbct_splat.backends.protocol import Backend
from cbct_splat.errors import InputError, positive
from cbct_splat.fit.domain import matched_to
from cbct_splat.fit.splat import splat
from cbct_splat.grid import Grid
from cbct_splat.io.reading import read_scan
from cbct_splat.memory import require_memory, working_bytes
from cbct_splat.orbit import Orbit
from cbct_splat.physics.materials import checked_energies, material
from cbct_splat.prepare import prepare
from cbct_splat.result import Result
from cbct_splat.scan import Scan
from cbct_splat.settings import METHODS, Preparation, Settings


def reconstruct(
    scan: Scan | str | PathLike[str],
    grid: Grid | None = None,
    backend: str | Backend = "auto",
    *,
    method: str = "splat",
    preset: str | None = None,
    settings: Settings | None = None,
    materials: Sequence[str] = (),
    energy_kev: float | None = None,
    window: str = "ramp",
    preparation: Preparation | bool = True,
    progress: bool | None = None,
) -> Result:
    """Reconstruct a scan, or what `read_scan` reads from a path.

    grid: by default the scan's own, or else its field of view at the detector's resolution.
    backend: "auto", "cuda", "cpu" or "reference".
    method: "splat", or one of the baselines "fdk", "li" and "nmar", which take a filter `window`.
    preset: "fast", "default" or "best". For finer control give `settings` instead.
    materials: what the object is made of, or only its metals, such as ["Au", "C2H4:0.94"].
    energy_kev: the energy of `Result.volume`; by default the spectrum's mean.
    preparation: whether to mend the air level, bad pixels, rings and alignment first, or values to use for them.
    progress: whether to draw a progress bar; by default only on a terminal.
    """
    if method not in METHODS:
        raise InputError(f"there is no method {method!r}: choose from {', '.join(METHODS)}")
    if preset is not None and settings is not None:
        raise InputError("give a preset or settings, not both: Settings.preset(name, ...) changes a preset")
    settings, gain = settings or Settings.preset(preset or "default"), named_window(window)
    named = [material(each) for each in ([materials] if isinstance(materials, str) else materials or ())]
    if energy_kev is not None:
        checked_energies(positive("energy_kev", energy_kev))
    device = get_backend(backend)
    if not isinstance(scan, Scan | str | PathLike):
        raise InputError(
            f"reconstruct takes a Scan or a path, not {type(scan).__name__}: wrap projections in cbct_splat.Scan"
        )
    scan = (
        scan
        if isinstance(scan, Scan)
        else read_scan(scan, memory_bytes=device.free_bytes() if device.name == "cuda" else None)
    )
    if scan.spectrum is None and (method != "fdk" or energy_kev is not None):
        raise InputError(
            "the scan has no spectrum: give the tube's voltage and filter (--kvp 90 --filter Al:0.5), "
            "or a Spectrum such as Spectrum.tube(90, {'Al': 0.5}) or Spectrum.line(60)"
        )
    if not isinstance(grid, Grid | None):
        raise InputError(f"grid must be a Grid, not {type(grid).__name__}")
    orbit = Orbit.of(scan.geometry)
    orbit.check_plausible()
    if method != "splat" and not orbit.is_planar:
        raise InputError(f"{method} needs a circular orbit, and this source leaves its plane: use the splat method")
    grid = grid or scan.grid or orbit.field_of_view()
    scan.geometry.check_views(grid)
    require_memory(
        working_bytes(scan.projections.size, math.prod(grid.shape), method),
        f"a volume of {grid.shape}",
        device.free_bytes(),
    )

    start = time.perf_counter()
    scan, found = scan.with_projections(device.resident(scan.projections)), dict[str, float]()
    if preparation:
        scan, found = prepare(scan, None if preparation is True else preparation)
    scan = matched_to(scan, grid)
    if method == "splat" and scan.spectrum:
        layout = "Reconstructing {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
        with tqdm(
            total=1.0, bar_format=layout, disable=None if progress is None else not progress, mininterval=0.5
        ) as bar:
            result = splat(scan, scan.spectrum, grid, named, settings, device, lambda done: bar.update(done - bar.n))
        result.info.update(settings=asdict(settings), materials=[each.name for each in named])
    else:
        energy = scan.spectrum.mean_kev if scan.spectrum else None
        if method != "fdk" and energy:
            volume = inpainted_volume(scan, grid, energy, device, gain, normalise=method == "nmar")
        else:
            volume = fdk_volume(scan, grid, device, gain, min(named, key=lambda each: each.density_g_cm3, default=None))
        result = Result(
            to_host(volume).astype(np.float32, copy=False), grid, energy, scan.spectrum, info={"window": window}
        )
    result.info.update(preparation=found, scan=scan.notes)
    result.info.update(method=method, backend=device.name, seconds=time.perf_counter() - start, version=__version__)
    return result if energy_kev is None else result.at_energy(energy_kev)


def fdk(
    scan: Scan | str | PathLike[str], grid: Grid | None = None, backend: str | Backend = "auto", *, window: str = "ramp"
) -> np.ndarray:
    """The FDK volume, (z, y, x) in 1/mm. If the scan has a spectrum, it is corrected for hardening in water."""
    return reconstruct(scan, grid, backend, method="fdk", window=window).volume
