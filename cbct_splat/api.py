"""`reconstruct` and `fdk`: from a scan to a result, with every input checked before the work starts."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from cbct_splat.backends import get_backend
from cbct_splat.backends.protocol import Backend
from cbct_splat.errors import InputError, positive
from cbct_splat.geometry.grid import Grid
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.io.calibration_file import read_calibration
from cbct_splat.io.reading import read_scan
from cbct_splat.physics.materials import checked_energies, material
from cbct_splat.recon.analytic.fdk import named_window
from cbct_splat.result import Result
from cbct_splat.runtime.job import Job
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scan import Scan
from cbct_splat.settings import METHODS, Preparation, Settings

Place = str | PathLike[str]


def reconstruct(
    scan: Scan | Place,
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
    calibration: Calibration | Place | None = None,
    blind: bool = False,
    memory_gb: float | None = None,
    checkpoint: Place | None = None,
    progress: bool | None = None,
) -> Result:
    """Reconstruct a scan, or what `read_scan` reads from a path.

    grid: by default the scan's own, or else its field of view at the detector's resolution.
    backend: "auto", "cuda", "cpu" or "reference".
    method: "splat", or one of the baselines "fdk", "li" and "nmar", which take a filter `window`.
    preset: "fast", "default" or "best". For finer control give `settings` instead.
    materials: what the object is made of, or only its metals, such as ["Au", "C2H4:0.94"].
    energy_kev: the energy of `Result.volume`; by default the mean of the spectrum as it was given.
    preparation: whether to mend the air level, bad pixels, rings and alignment first, or values to use for them.
    calibration: an earlier result's, or its file or folder, to use in place of fitting the beam to this scan.
    blind: fit the hardening and the scatter with no knowledge of the beam. Values are then relative.
    memory_gb: the most that the process may take; by default what is free. A larger job is streamed through files.
    checkpoint: a folder for those files and for the job's state, from which the same call goes on after a stop.
    progress: whether to draw a progress bar; by default only on a terminal.
    """
    if method not in METHODS:
        raise InputError(f"there is no method {method!r}: choose from {', '.join(METHODS)}")
    if preset is not None and settings is not None:
        raise InputError("give a preset or settings, not both: Settings.preset(name, ...) changes a preset")
    for name, value, kinds in (
        ("grid", grid, Grid | None),
        ("settings", settings, Settings | None),
        ("preparation", preparation, Preparation | bool),
        ("calibration", calibration, Calibration | str | PathLike | None),
    ):
        if not isinstance(value, kinds):
            raise InputError(f"{name} must be a {name.capitalize()}, not {type(value).__name__}")
    if not isinstance(scan, Scan | str | PathLike):
        raise InputError(
            f"reconstruct takes a Scan or a path, not {type(scan).__name__}: wrap projections in cbct_splat.Scan"
        )
    settings, device = settings or Settings.preset(preset or "default"), get_backend(backend)
    named = [material(each) for each in ([materials] if isinstance(materials, str) else materials or ())]
    named_window(window)
    if energy_kev is not None:
        checked_energies(positive("energy_kev", energy_kev))
    given = read_calibration(calibration) if isinstance(calibration, str | PathLike) else calibration
    if blind and not given and (method != "splat" or not settings.calibrates):
        raise InputError("a blind reconstruction must calibrate, which only the splat method does")
    if (given.blind if given else blind) and (named or energy_kev is not None):
        raise InputError("a blind reconstruction has no energies, so it takes neither materials nor energy_kev")

    scan = scan if isinstance(scan, Scan) else read_scan(scan, memory_gb=memory_gb)
    if given:
        given.check_suits(scan.spectrum)
    beam = given or (Calibration.unknown() if blind else Calibration(scan.spectrum) if scan.spectrum else None)
    if beam is None and (method != "fdk" or energy_kev is not None):
        raise InputError(
            "the scan has no spectrum: give the tube's voltage and filter (--kvp 90 --filter Al:0.5), or a Spectrum "
            "such as Spectrum.tube(90, {'Al': 0.5}) or Spectrum.line(60), or ask for relative values (--blind)"
        )
    orbit = Orbit.of(scan.geometry)
    orbit.check_plausible()
    if method != "splat" and not orbit.is_planar:
        raise InputError(f"{method} needs a circular orbit, and this source leaves its plane: use the splat method")
    grid = grid or scan.grid or orbit.field_of_view()
    scan.geometry.check_views(grid)

    mending = (
        preparation if isinstance(preparation, Preparation) else Preparation() if preparation else Preparation.none()
    )
    job = Job(scan, grid, method, settings, named, energy_kev, window, mending, beam, bool(given), device)
    return job.run(memory_gb, None if checkpoint is None else Path(checkpoint), progress)


def fdk(
    scan: Scan | Place, grid: Grid | None = None, backend: str | Backend = "auto", *, window: str = "ramp"
) -> np.ndarray:
    """The FDK volume, (z, y, x) in 1/mm. If the scan has a spectrum, it is corrected for hardening in water."""
    return reconstruct(scan, grid, backend, method="fdk", window=window).volume
