"""Signs that the stated voltage is wrong.

Views agree equally well for a low voltage behind much filter and a high one behind little, so the fit cannot mend the
voltage. It shows in a filter that nobody would use, or in values that the materials cannot have.
"""

from __future__ import annotations

from collections.abc import Sequence

from cbct_splat.physics.materials import SOFTEST, Material, material
from cbct_splat.recon.calibration.contents import Contents
from cbct_splat.scanner.calibration import Calibration

BULK_ERROR, DENSEST_ERROR = 0.15, 0.5  # how far from a named material a solid may read, and above the densest one
LIGHTEST, DENSEST, MINERAL = 0.68, 1.2, 1.6  # times water: what tissue can read, and from where it is clearly none


def voltage_doubt(calibration: Calibration, contents: Contents, named: Sequence[Material]) -> str | None:
    """What to warn of, if anything."""
    if calibration.blind or not calibration.stated.is_continuous or not (sign := _sign(calibration, contents, named)):
        return None
    return f"the data may contradict the stated voltage of {calibration.stated.energies_kev[-1]:.0f} kV: {sign}"


def _sign(calibration: Calibration, contents: Contents, named: Sequence[Material]) -> str | None:
    stated, mean, solid = calibration.stated, calibration.spectrum.mean_kev, contents.solid_per_mm
    kvp, energy = stated.energies_kev[-1], calibration.energy_kev
    if not min(0.3 * kvp, 0.9 * stated.mean_kev) < mean < max(0.72 * kvp, 1.1 * stated.mean_kev):
        return f"the beam's mean is {mean:.0f} keV, which no usual filter gives"
    if named:
        levels = {each.name: float(each.per_mm(energy)) for each in named}
        densest = max(levels, key=levels.__getitem__)
        if (times := contents.densest_per_mm / levels[densest]) > 1 + DENSEST_ERROR:
            return f"a part attenuates {times:.1f} times as much as {densest}. Is something denser inside?"
        nearest = min(levels, key=lambda name: abs(solid / levels[name] - 1))
        if (times := solid / levels[nearest]) > 0.5:
            return f"{nearest} reads {times - 1:+.0%}. Is its density right?" if abs(times - 1) > BULK_ERROR else None
    times = solid / float(material("water").per_mm(energy))
    wax = float(material(SOFTEST).per_mm(energy) / material("water").per_mm(energy))  # which holds many a specimen
    if contents.has_bone and (0 < times < min(LIGHTEST, (1 - BULK_ERROR) * wax) or DENSEST < times < MINERAL):
        return f"the bulk attenuates {times:.2f} times as much as water. If it is tissue, check the voltage"
    return None
