"""What a scanner's beam is really like."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from cbct_splat.errors import InputError
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.scanner.scan import Scan
from cbct_splat.scanner.scatter import Scatter

BLIND_KVP, BLIND_FILTER_MM = 90.0, 1.0  # where a blind fit starts
SAME_BEAM = 0.03


@dataclass(frozen=True, eq=False)
class Calibration:
    """The `stated` spectrum, what the scan showed to be different, and the scatter.

    `filter_mm`, `tilt` and `stretch` are the arguments of `Spectrum.adjusted`. A `blind` calibration started from a
    made-up spectrum, so its energies mean nothing and the values that it gives are relative.
    """

    stated: Spectrum
    filter_mm: float = 0.0
    tilt: float = 0.0
    stretch: float = 1.0
    scatter: Scatter = field(default_factory=Scatter)
    blind: bool = False

    def __post_init__(self) -> None:
        if not (abs(self.filter_mm) < 1e4 and abs(self.tilt) <= 10 and 0.1 <= self.stretch <= 10):
            raise InputError("a calibration's filter_mm, tilt or stretch is out of range")

    @classmethod
    def unknown(cls) -> Calibration:
        """The start of a blind fit: Kramers's law, as an integrating detector sees it."""
        energies = np.arange(4.5, BLIND_KVP)
        return cls(Spectrum(energies, BLIND_KVP - energies).adjusted(BLIND_FILTER_MM), blind=True)

    @property
    def changes_spectrum(self) -> bool:
        return (self.filter_mm, self.tilt, self.stretch) != (0, 0, 1)

    @property
    def spectrum(self) -> Spectrum:
        return self.stated.adjusted(self.filter_mm, self.tilt, self.stretch) if self.changes_spectrum else self.stated

    @property
    def energy_kev(self) -> float:
        """The energy of the volume: the mean of the spectrum as the user gave it."""
        return (self.spectrum if self.blind else self.stated).mean_kev

    def applied_to(self, scan: Scan) -> Scan:
        """The scan without its scatter, and with the true spectrum."""
        return replace(self.scatter.removed_from(scan), spectrum=self.spectrum)

    def check_suits(self, spectrum: Spectrum | None) -> None:
        """Refuse a scan that says that it was taken at another voltage, or behind another filter."""
        if spectrum and not self.blind:
            own, other = ((each.energies_kev[-1], each.mean_kev) for each in (self.stated, spectrum))
            if not np.allclose(own, other, rtol=SAME_BEAM):
                raise InputError(
                    f"the calibration is for a beam up to {own[0]:.0f} keV with a stated mean of {own[1]:.1f}, "
                    f"and this scan states {other[0]:.0f} and {other[1]:.1f}: give both the same tube and filter"
                )

    def summary(self) -> dict[str, Any]:
        """What differs from the stated beam, for people to read."""
        found: dict[str, Any] = {"values": "relative: the beam is not known"} if self.blind else {}
        if self.changes_spectrum and not self.blind:
            found |= {"added_aluminium_mm": self.filter_mm, "detector_tilt": self.tilt}
            found |= {"voltage_factor": self.stretch} if self.stretch != 1 else {}
            found["mean_kev"] = self.spectrum.mean_kev
        if self.scatter:
            found |= {f"scatter_{name}": value for name, value in asdict(self.scatter).items() if name != "air"}
        return found
