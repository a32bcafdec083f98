"""Finding the scanner's numbers from the scan, given the Gaussians' account of which material is where."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cbct_splat.physics.materials import Material, material
from cbct_splat.recon.calibration.contents import Contents
from cbct_splat.recon.calibration.evidence import Evidence
from cbct_splat.recon.calibration.posterior import Posterior
from cbct_splat.recon.calibration.search import explanations, glance, search, softening
from cbct_splat.recon.gaussians.fit import GaussianFit
from cbct_splat.scanner.calibration import Calibration

FEW_VIEWS, MANY_VIEWS = 12, 64  # for the first look, and for the fit
# How far the hardening of each knot of the prior may be off. Around bone the bulk is tissue; elsewhere, any plastic.
WITH_BONE, WITHOUT_BONE, BLIND = (0.1, 0.15, 0.2, 0.1, 0.1), (1.0, 0.4, 0.3, 0.1, 0.1), (0.0, 0.5, 0.5, 0.5, 0.5)
UNNAMED = 0.3  # the same for the tissue that joins named metals
NEGLIGIBLE = 0.005  # a change of the line integrals under this is no reason to leave the stated beam
SETTLED = 0.02  # and one under this needs no further round, unless the bulk is a known solid


def refined(fit: GaussianFit, known: bool, named: Sequence[Material]) -> tuple[Calibration, float]:
    """The calibration that explains the scan best, and how much it changes the line integrals, or 0 if it has settled.

    A `known` one always stays. Once it has settled, the fit's materials learn if the bulk is a plastic.
    """
    now, stats, materials = fit.calibration, fit.stats, fit.materials
    if len(stats.scan.geometry) < 4:
        return now, 0.0
    curve, prior = materials.curve, materials.prior
    contents, level = Contents.of(fit), None
    bulk = int(np.abs(np.log(prior.levels_per_mm / stats.bulk_per_mm)).argmin())
    if named:
        spreads = np.array([0.0 if each in named else UNNAMED for each in curve.basis])
        spongy = contents.has_bone and material("bone") in named  # whose struts raise what the marrow reads
        level = float(prior.levels_per_mm[bulk]) if curve.basis[bulk] in named and not spongy else None
    else:
        spreads = np.array(BLIND if now.blind else WITH_BONE if contents.has_bone and bulk == 0 else WITHOUT_BONE)

    def posterior_from(views: int) -> Posterior:
        evidence = Evidence(fit, contents, now.blind or bool(level), views)
        return Posterior(evidence, now, spreads[contents.knots], level, stats)

    among, best = [frozenset[str]()] if known else explanations(now), now
    if among[0] or (found := glance(posterior := posterior_from(FEW_VIEWS), among)).kinds:
        found = search(posterior := posterior_from(MANY_VIEWS), among)
        best, change = _compared(now, posterior.calibration(found.unknowns), posterior.evidence)
        if change > (NEGLIGIBLE if level else SETTLED):
            return best, change
    if bulk == 0 and not (curve.basis[0] in named or now.blind or contents.has_bone):
        materials.soften(softening(posterior, found))
    return best, 0.0


def _compared(now: Calibration, best: Calibration, evidence: Evidence) -> tuple[Calibration, float]:
    """`best` with its air level, and how much it changes the line integrals. If that is negligible, `now` stays."""
    usual = np.ones(len(evidence.shares) + 1)
    (before, _, _), (after, _, primary) = (evidence.linearised(each, usual, 4) for each in (now, best))
    if now.blind:
        after *= float(before.sum()) / float(after.sum())
    change = float(abs(after - before).sum()) / float(before.sum())
    if change < NEGLIGIBLE and not best.scatter:
        return now, 0.0
    air = evidence.air_level(primary) if best.scatter else 0.0
    return replace(best, scatter=replace(best.scatter, air=air)), change
