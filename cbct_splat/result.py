"""A reconstruction, and what can be asked of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np

from cbct_splat.backends import get_backend
from cbct_splat.disk.views import fetch
from cbct_splat.errors import InputError, positive
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.geometry.grid import Grid
from cbct_splat.model import Model
from cbct_splat.operators.gaussians import Gaussians
from cbct_splat.physics.curve import relative_attenuation
from cbct_splat.physics.materials import material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.preprocess.alignment import Alignment
from cbct_splat.scanner.calibration import Calibration

SLAB_VOXELS = 2**20


@dataclass(frozen=True, eq=False)
class Result:
    """`volume` is float32, (z, y, x), in 1/mm at `energy_kev`. `info` says how it was made and what was estimated.

    Only the splat method has a `model` and a `history`. An FDK of a scan without a spectrum has no energy either,
    and nor has a blind result, whose values are relative. A volume that is large for the memory is a memory map.
    """

    volume: np.ndarray
    grid: Grid
    energy_kev: float | None = None
    spectrum: Spectrum | None = None
    model: Model | None = None
    history: dict[str, np.ndarray] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    fitted_volume: np.ndarray | None = field(default=None, repr=False)  # at the model's energy, where `volume` is not
    calibration: Calibration | None = None
    coarse: tuple[np.ndarray, Grid] | None = field(default=None, repr=False)  # what a fit on binned data gave

    def _model(self, wanted: str) -> tuple[Model, np.ndarray]:
        if self.model is None:
            raise InputError(
                f"a result of {self.info.get('method', 'this method')} has no {wanted}: only the splat method does"
            )
        return self.model, self.volume if self.fitted_volume is None else self.fitted_volume

    def _energy(self, energy_kev: float | None) -> tuple[float, float]:
        if self.energy_kev is None:
            raise InputError("this result has no energy, because its spectrum is not known: give one, or --kvp")
        return self.energy_kev, self.energy_kev if energy_kev is None else positive("energy_kev", energy_kev)

    @property
    def gaussians(self) -> Gaussians:
        return self._model("Gaussians")[0].gaussians

    def part(self, *runs: slice) -> Result:
        """The result for `volume[runs]`, in memory. The runs must share one step."""
        fitted = None if self.fitted_volume is None else fetch(self.fitted_volume, runs)
        return replace(self, volume=fetch(self.volume, runs), grid=self.grid.part(*runs), fitted_volume=fitted)

    def slabs(self) -> Iterator[Result]:
        """The result by runs of slices, each of which takes little memory."""
        step = max(SLAB_VOXELS // self.volume[0].size, 1)
        return (self.part(slice(start, start + step)) for start in range(0, len(self.volume), step))

    def attenuation(self, energy_kev: float | None = None) -> np.ndarray:
        """The volume at any energy, in 1/mm. The results of FDK, LI and NMAR scale as water does."""
        own, wanted = self._energy(energy_kev)
        if wanted == own:
            return self.volume
        if self.model is None:
            return self.volume * np.float32(relative_attenuation([material("water")], wanted, own)[0])
        model, volume = self._model("materials")
        ratios = model.curve.shares @ relative_attenuation(model.curve.basis, wanted, model.curve.energy_kev)
        return np.maximum(model.weighted(volume, self.grid, ratios, get_backend("cpu")), 0)

    def at_energy(self, energy_kev: float) -> Result:
        """This result with `volume` at another energy."""
        fitted = None if self.model is None else self._model("materials")[1]
        return replace(self, volume=self.attenuation(energy_kev), energy_kev=float(energy_kev), fitted_volume=fitted)

    def hounsfield(self, energy_kev: float | None = None) -> np.ndarray:
        """The volume in Hounsfield units, as float32: iron is far beyond int16."""
        water = float(material("water").per_mm(self._energy(energy_kev)[1]))
        return self.attenuation(energy_kev) * np.float32(1000 / water) - np.float32(1000)

    def material(self) -> np.ndarray:
        """Each voxel's material parameter u, averaged by attenuation: 0 is water and 1 is iron, and air reads 0.

        With named materials u runs evenly over `model.curve.basis`, and is 1 at the densest named one.
        """
        model, volume = self._model("materials")
        weighted = model.weighted(volume, self.grid, model.curve.u, get_backend("cpu"))
        air = np.float32(0.02 * model.tie.levels_per_mm[0])
        return np.where(
            volume > air, np.clip(weighted / np.maximum(volume, air), *model.curve.u[[0, -1]].tolist()), np.float32(0)
        )

    def project(self, geometry: ConeBeam, spectrum: Spectrum | None = None, backend: str = "auto") -> np.ndarray:
        """The -log(I / I0) that the model predicts for any views, by default in the scan's own beam.

        It is what the scanner would record, so it has the air level and the misalignment that preparation found, and
        in the scan's own beam the blur and scatter. After a fit on binned data, it is only as sharp as that fit.
        """
        model, volume = self._model("polychromatic projection")
        geometry.check_views(self.grid)
        found = self.info.get("preparation", {})
        beam = (
            Calibration(spectrum)
            if spectrum
            else self.calibration or Calibration(Spectrum.line(model.curve.energy_kev))
        )
        shift_px, *turns = (found.get(name, 0) for name in Alignment._fields)
        aligned = Alignment(shift_px * self.info.get("pixel_mm", [1, 1])[1] / geometry.pitch_mm[1], *turns).applied_to(
            geometry
        )
        recorded = model.project(*(self.coarse or (volume, self.grid)), aligned, beam, get_backend(backend))
        return recorded + np.float32(found.get("air_level", 0))

    def save(self, folder: str | PathLike[str], overwrite: bool = False) -> None:
        """Write `volume.npy`, `result.json` and the model into `folder`. `cbct_splat.load` reads them back."""
        from cbct_splat.io.result_folder import save

        save(self, folder, overwrite)
