"""The .npz scan file. docs/formats.md lists its arrays."""

from __future__ import annotations

from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cbct_splat.arrays import to_host
from cbct_splat.disk.archives import read_arrays
from cbct_splat.disk.views import StoredViews, stamp
from cbct_splat.errors import InputError
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.io.images.sample import spread_over, thinned
from cbct_splat.io.images.values import check_line_integrals
from cbct_splat.io.staging import staged
from cbct_splat.metrics import Simulation
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.scanner.detector import Detector
from cbct_splat.scanner.scan import Scan, checked

_PAIRS = (("energies_kev", "spectrum"), ("volume_shape", "voxel_mm"))
_DETECTOR = tuple(asdict(Detector()))
TRUTH = ("truth", "metal_fraction", "energy_kev")


def read_scan_file(path: Path, most_bytes: float) -> Scan:
    """Projections of more than `most_bytes` stay on disk."""
    optional = (*_PAIRS[0], *_PAIRS[1], "centre_mm", "has_response", *_DETECTOR)
    arrays = read_arrays(path, ("projections", "vectors"), optional, most_bytes)
    for first, second in _PAIRS:
        if (first in arrays) != (second in arrays):
            raise InputError(f"{path} needs both {first!r} and {second!r}, or neither")
    projections: Any = arrays["projections"]
    if projections.ndim != 3:
        raise InputError(f"the projections in {path} must be (view, row, column), not of shape {projections.shape}")
    has_response = bool(np.any(arrays.get("has_response", False)))
    spectrum = Spectrum(arrays["energies_kev"], arrays["spectrum"], has_response) if "spectrum" in arrays else None
    grid = None
    if "voxel_mm" in arrays:
        centre = arrays.get("centre_mm", np.zeros(3))
        grid = Grid(arrays["volume_shape"].tolist(), arrays["voxel_mm"].squeeze().tolist(), centre.tolist())
    detector = Detector(**{name: arrays[name].squeeze().tolist() for name in _DETECTOR if name in arrays})
    if isinstance(projections, np.memmap) and projections.dtype.kind == "f":
        projections = checked(StoredViews.of(projections, stamp([path])))
    scan = Scan(projections, ConeBeam(arrays["vectors"], projections.shape[1:]), spectrum, grid, detector=detector)
    some = [thinned(projections[view]) for view in spread_over(np.arange(len(projections)))]
    check_line_integrals(str(path), np.array(some, np.float32))
    return scan


def read_truth(path: Path, scan: Scan) -> Simulation | None:
    """For scoring only: the truth that a simulated scan's file holds."""
    arrays = read_arrays(path, (), TRUTH) if path.suffix.lower() == ".npz" else {}
    return (
        Simulation(scan, arrays["truth"], arrays["metal_fraction"], float(arrays["energy_kev"]))
        if len(arrays) == len(TRUTH)
        else None
    )


def write_scan(path: str | PathLike[str], scan: Scan | Simulation, overwrite: bool = False) -> None:
    """Write a scan, or a simulation's scan together with its truth."""
    path, arrays = Path(path), dict[str, Any]()
    if not isinstance(scan, Scan):
        arrays, scan = {name: getattr(scan, name) for name in TRUTH}, scan.scan
    arrays.update(projections=to_host(scan.loaded().projections), vectors=scan.geometry.vectors)
    if scan.spectrum:
        arrays.update(energies_kev=scan.spectrum.energies_kev, spectrum=scan.spectrum.weights)
        arrays.update({"has_response": np.ones(1)} if scan.spectrum.has_response else {})
    if scan.grid:
        arrays.update(volume_shape=scan.grid.shape, voxel_mm=scan.grid.voxel_mm, centre_mm=scan.grid.centre_mm)
    arrays.update({name: value for name, value in asdict(scan.detector).items() if value is not None})
    if path.is_dir():
        raise InputError(f"{path} is a folder: give the name of an .npz file")
    with staged(path.parent, overwrite) as scratch, (scratch / path.name).open("wb") as file:
        np.savez(file, **arrays)
