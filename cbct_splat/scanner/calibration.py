"""What a scanner's beam is really like."""

from __future__ import annotations

from dataclasses import asdict, astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import logsumexp

from cbct_splat.arrays import Array, namespace
from cbct_splat.errors import InputError
from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.physics.materials import material
from cbct_splat.physics.spectrum import Spectrum
from cbct_splat.scanner.scan import Scan
from cbct_splat.scanner.scatter import Haze, Scatter

BLIND_KVP, BLIND_FILTER_MM = 90.0, 1.0  # where a blind fit starts
SAME_BEAM = 0.03
CEILING_VIEWS = 8  # that show where the clipped pixels lie once their scatter is gone
DIMMEST = 10.0  # -log T: a wedge that is darker leaves nothing to measure
DETECTOR = "scintillator_mm", "heel_down_mm", "heel_across_mm", "bowtie_mm", "blur_mm"
FITTED = "filter_mm", "tilt", "stretch", *DETECTOR


@dataclass(frozen=True, eq=False)
class Calibration:
    """The `stated` spectrum, what the scan showed to be different, and the scatter.

    `filter_mm`, `tilt` and `stretch` are the arguments of `Spectrum.adjusted`, and `scintillator_mm` is the caesium
    iodide that must stop a photon for it to count. `heel_down_mm`, `heel_across_mm` and `bowtie_mm` are aluminium that
    the detector's last row, its last column and both its sides have more than its centre. `blur_mm` is the standard
    deviation of the focal spot's and the scintillator's blur on the detector.

    A `blind` calibration started from a
    made-up spectrum, so its energies mean nothing and the values that it gives are relative.
    """

    stated: Spectrum
    filter_mm: float = 0.0
    tilt: float = 0.0
    stretch: float = 1.0
    scatter: Scatter = field(default_factory=Scatter)
    blind: bool = False
    scintillator_mm: float = 0.0
    heel_down_mm: float = 0.0
    heel_across_mm: float = 0.0
    bowtie_mm: float = 0.0
    blur_mm: float = 0.0

    def __post_init__(self) -> None:
        if not (abs(self.filter_mm) < 1e4 and abs(self.tilt) <= 10 and 0.1 <= self.stretch <= 10):
            raise InputError("a calibration's filter_mm, tilt or stretch is out of range")
        if not all(abs(each) < 1e3 for each in (self.heel_down_mm, self.heel_across_mm, self.bowtie_mm)):
            raise InputError("a calibration's heel or bow-tie is out of range")
        if not (0 <= self.scintillator_mm < 1e3 and 0 <= self.blur_mm < 1e3):
            raise InputError("a calibration's scintillator_mm or blur_mm is out of range")

    @classmethod
    def unknown(cls) -> Calibration:
        """The start of a blind fit: Kramers's law, as an integrating detector sees it."""
        energies = np.arange(4.5, BLIND_KVP)
        return cls(Spectrum(energies, BLIND_KVP - energies).adjusted(BLIND_FILTER_MM), blind=True)

    @property
    def changes_spectrum(self) -> bool:
        return (self.filter_mm, self.tilt, self.stretch, self.scintillator_mm) != (0, 0, 1, 0)

    @cached_property
    def spectrum(self) -> Spectrum:
        """At the detector's centre."""
        if not self.changes_spectrum:
            return self.stated
        beam = self.stated.adjusted(self.filter_mm, self.tilt, self.stretch)
        stopped = -np.expm1(-self.scintillator_mm * material("CsI").per_mm(beam.energies_kev))
        return Spectrum(beam.energies_kev, beam.weights * stopped) if self.scintillator_mm else beam

    @property
    def has_wedge(self) -> bool:
        return bool(self.heel_down_mm or self.heel_across_mm or self.bowtie_mm)

    def wedge_mm(self, shape: tuple[int, ...]) -> np.ndarray:
        """The aluminium before each pixel of a detector of this shape, beyond that before its centre."""
        down, across = ((2 * np.arange(length) + 1) / length - 1 for length in shape)
        wedge = self.heel_down_mm * down[:, None] + self.heel_across_mm * across + self.bowtie_mm * across**2
        return np.maximum(wedge, -self.spectrum.filtration_mm)  # no more can go than there is

    @property
    def energy_kev(self) -> float:
        """The energy of the volume: the mean of the spectrum as the user gave it."""
        return (self.spectrum if self.blind else self.stated).mean_kev

    def numbers(self) -> list[float]:
        """All that a fit can change, for `with_numbers`."""
        return [*(getattr(self, name) for name in FITTED), *astuple(self.scatter)]

    def with_numbers(self, numbers: list[float]) -> Calibration:
        own: dict[str, Any] = dict(zip(FITTED, numbers, strict=False))
        return replace(self, **own, scatter=Scatter(*numbers[len(FITTED) :]))

    def haze(self, geometry: ConeBeam, like: Array) -> Haze:
        """The scatter at work on a detector, for arrays `like` this one."""
        xp, open_beam = namespace(like), np.ones(geometry.detector_shape)
        if self.has_wedge and self.scatter:
            spectrum, wedge = self.spectrum, self.wedge_mm(geometry.detector_shape)
            steps = np.linspace(wedge.min(), wedge.max(), 64)
            depths = -logsumexp(-np.outer(steps, material("Al").per_mm(spectrum.energies_kev)), 1, spectrum.weights)
            open_beam = np.exp(-np.interp(wedge, steps, depths.clip(-DIMMEST, DIMMEST)))
        return Haze(self.scatter, geometry, xp.asarray(open_beam, like.dtype))

    def without_scatter(self, projections: Array, geometry: ConeBeam) -> Array:
        """-log T of the rays alone, given what the detector recorded."""
        xp = namespace(projections)
        return -xp.log(self.haze(geometry, projections).primary(xp.exp(-projections))) if self.scatter else projections

    def applied_to(self, scan: Scan) -> Scan:
        """The scan without scatter, with the true spectrum. Its ceiling is the least that a clipped pixel reads."""
        if self.scatter:
            geometry, lowering = scan.geometry, self.scatter.air
            if scan.ceiling is not None:
                images = (image[None] for image in scan.sample(CEILING_VIEWS))
                clipped = [self.without_scatter(image, geometry)[image >= scan.ceiling] for image in images]
                lowering = max((scan.ceiling - float(each.min()) for each in clipped if each.size), default=lowering)
            scan = scan.corrected(lambda images, _: self.without_scatter(images, geometry), lowering)
        return replace(scan, spectrum=self.spectrum)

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
        found |= {name: getattr(self, name) for name in DETECTOR if getattr(self, name)}
        if self.scatter:
            found |= {f"scatter_{name}": value for name, value in asdict(self.scatter).items() if name != "air"}
        return found
