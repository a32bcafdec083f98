"""Metal artifact reduction for cone-beam CT: 3D Gaussians fitted to the scan through its real spectrum."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Names load on first use, so that the command line starts without NumPy.
_HOMES = {
    "BackendError": "errors",
    "Calibration": "scanner.calibration",
    "ConeBeam": "geometry.cone_beam",
    "Detector": "scanner.detector",
    "Flaws": "simulation.flaws",
    "Gaussians": "operators.gaussians",
    "Grid": "geometry.grid",
    "InputError": "errors",
    "Phantom": "simulation.phantoms",
    "Preparation": "settings",
    "Projector": "operators.splatting",
    "Result": "result",
    "Scan": "scanner.scan",
    "Settings": "settings",
    "Shape": "simulation.phantoms",
    "Simulation": "metrics",
    "Spectrum": "physics.spectrum",
    "fdk": "api",
    "get_backend": "backends",
    "load": "io.result_folder",
    "read_calibration": "io.calibration_file",
    "read_scan": "io.reading",
    "reconstruct": "api",
    "score": "metrics",
    "simulate": "simulation.simulator",
    "write_scan": "io.scan_file",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from cbct_splat.api import fdk as fdk
    from cbct_splat.api import reconstruct as reconstruct
    from cbct_splat.backends import get_backend as get_backend
    from cbct_splat.errors import BackendError as BackendError
    from cbct_splat.errors import InputError as InputError
    from cbct_splat.geometry.cone_beam import ConeBeam as ConeBeam
    from cbct_splat.geometry.grid import Grid as Grid
    from cbct_splat.io.calibration_file import read_calibration as read_calibration
    from cbct_splat.io.reading import read_scan as read_scan
    from cbct_splat.io.result_folder import load as load
    from cbct_splat.io.scan_file import write_scan as write_scan
    from cbct_splat.metrics import Simulation as Simulation
    from cbct_splat.metrics import score as score
    from cbct_splat.operators.gaussians import Gaussians as Gaussians
    from cbct_splat.operators.splatting import Projector as Projector
    from cbct_splat.physics.spectrum import Spectrum as Spectrum
    from cbct_splat.result import Result as Result
    from cbct_splat.scanner.calibration import Calibration as Calibration
    from cbct_splat.scanner.detector import Detector as Detector
    from cbct_splat.scanner.scan import Scan as Scan
    from cbct_splat.settings import Preparation as Preparation
    from cbct_splat.settings import Settings as Settings
    from cbct_splat.simulation.flaws import Flaws as Flaws
    from cbct_splat.simulation.phantoms import Phantom as Phantom
    from cbct_splat.simulation.phantoms import Shape as Shape
    from cbct_splat.simulation.simulator import simulate as simulate


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
