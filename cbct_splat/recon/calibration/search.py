"""Which explanation of the evidence to believe: the stated beam, another spectrum, scatter, or both.

Less hardening than expected may mean a harder beam or softer materials, so the materials are uncertain in every
explanation, and the beam changes only where they cannot plausibly account for the scan.
"""

from __future__ import annotations

import math

import numpy as np

from cbct_splat.recon.calibration.posterior import PLACE, PRICES, UNKNOWNS, Fitted, Posterior
from cbct_splat.scanner.calibration import Calibration

MUCH_SCATTER = 0.05  # its full strength, where the detector is close behind a large object
UNEXPLAINED, MOST_LEFT = 4.0, 0.6  # a disagreement of so many errors must fall to this share to count


def explanations(now: Calibration) -> list[frozenset[str]]:
    """The simplest comes first. What an earlier round has accepted stays. A scanner that blurs has some glare,
    and a wedge shows mostly by its scatter.
    """
    beams: list[set[str]] = [{"spectrum", "voltage"}] if now.blind else [set(), {"spectrum"}]
    beams = beams if now.stated.is_continuous else [set()]
    beams = beams[-1:] if now.filter_mm or now.tilt else beams
    scatters = [{"scatter"}] if now.scatter or now.blur_mm else [set(), {"scatter"}]
    among = [frozenset(beam | scatter) for scatter in scatters for beam in beams]
    if now.has_wedge:
        return [each | {"wedge"} for each in among]
    return [*among, frozenset(beams[0] | {"scatter", "wedge"})] if now.stated.is_continuous and not now.blind else among


def _likeliest(fits: list[Fitted]) -> Fitted:
    """Scatter must show outside the metal's shadow too: inside, an unknown metal would pass for it."""
    plain = [each for each in fits if "scatter" not in each.kinds]
    shown = [each for each in fits if all(each.clear_cost < other.clear_cost for other in plain)]
    return min(plain + shown, key=lambda each: each.cost)


def glance(posterior: Posterior, among: list[frozenset[str]]) -> Fitted:
    """The likeliest explanation after one linear step."""
    fit = posterior.linear(
        posterior.start, posterior.residuals(posterior.start, True), posterior.free(frozenset().union(*among))
    )
    return _likeliest([fit(kinds) for kinds in among])


def _likeliest_fit(posterior: Posterior, among: list[frozenset[str]]) -> Fitted:
    fits: list[Fitted] = []
    for kinds in among:
        simpler = [each for each in fits if each.kinds and each.kinds < kinds]
        start = min(simpler, key=lambda each: each.cost).unknowns if simpler else posterior.start
        if fits and "wedge" in kinds - fits[-1].kinds:  # most scanners have none to speak of, and a glance shows that
            linear = posterior.linear(start, posterior.residuals(start, True), posterior.free(kinds))
            if linear(kinds).cost > linear(kinds - {"wedge"}).cost + PRICES["wedge"] / 2:
                continue
        fits.append(posterior.fit(kinds, start))
    if len(posterior.evidence.solids) and not posterior.now.scatter:
        # In one material, a soft beam can mimic a hard one with much scatter. Look in that valley too.
        other = posterior.start.copy()
        other[PLACE["filtration"]] = min(math.log1p(2 / posterior.filtration), posterior.bounds[1][PLACE["filtration"]])
        other[PLACE["even"]] = min(0.5 * posterior.evidence.darkest, 0.1)
        fits.append(posterior.fit(frozenset().union(*among) - {"wedge"}, other))
    scatter = posterior.now.scatter
    if scatter and not scatter.strength and posterior.full_strength >= MUCH_SCATTER:
        # A little scatter makes things no better where there is much, so come from that side too.
        other = posterior.start.copy()
        other[[PLACE["strength"], PLACE["width"]]] = posterior.full_strength, math.log(2)
        fits.append(posterior.fit(among[-1], other))
    return _likeliest(fits)


def search(posterior: Posterior, among: list[frozenset[str]]) -> Fitted:
    """The likeliest explanation.

    Views may also disagree for reasons outside the model, such as a drifting tube. A beam that merely amplifies that
    less is no better, so a large disagreement is set aside unless most of it can be explained.
    """
    found, stated = _likeliest_fit(posterior, among), 0 * posterior.start
    after, before = (np.abs(np.concatenate(posterior.residuals(each, True)[:2])) for each in (found.unknowns, stated))
    if found.kinds and len(after) and np.median(after) > UNEXPLAINED and after.sum() > MOST_LEFT * before.sum():
        posterior.worths = (0, 0, *posterior.worths[2:])
        return _likeliest_fit(posterior, among)
    return found


def softening(posterior: Posterior, found: Fitted) -> float:
    """How far the first material is from its knot towards polyethylene, if the scan shows that beyond doubt."""
    first = len(UNKNOWNS)
    if first not in posterior.materials or found.unknowns[first] > -0.25:
        return 0.0
    free = posterior.fit(found.kinds, found.unknowns)
    posterior.materials.remove(first)
    fixed = posterior.fit(found.kinds, free.unknowns)
    return min(-float(free.unknowns[first]), 1.0) * (fixed.cost - free.cost > PRICES["spectrum"])
