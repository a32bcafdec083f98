"""Finding the spectrum and the scatter from the scan, given the Gaussians' account of which material is where."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cbct_splat.physics.materials import Material
from cbct_splat.recon.calibration.contents import Contents
from cbct_splat.recon.calibration.evidence import Evidence
from cbct_splat.recon.calibration.posterior import Posterior
from cbct_splat.recon.calibration.search import explanations, glance, search, softening
from cbct_splat.recon.gaussians.fit import GaussianFit
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scan import Scan

FEW_VIEWS, MANY_VIEWS = 12, 64  # for the first look, and for the fit
# How far the hardening of each knot of the tie may be off. Around bone the bulk is tissue; elsewhere, any plastic.
WITH_BONE, WITHOUT_BONE, BLIND = (0.1, 0.15, 0.2, 0.1, 0.1), (1.0, 0.4, 0.3, 0.1, 0.1), (0.0, 0.5, 0.5, 0.5, 0.5)
SETTLED = 0.005  # a new calibration that changes the line integrals by less than this is not worth a new start


def refined(now: Calibration, known: bool, scan: Scan, fit: GaussianFit, named: Sequence[Material]) -> Calibration:
    """A calibration that explains `scan` better than `now`, which the Gaussians were fitted with, or `now` itself.

    A `known` one always stays. If it stays, and the bulk turns out to be a plastic, the fit's materials are told so.
    """
    if len(scan.geometry) < 4:
        return now
    stats, materials, backend = fit.stats, fit.materials, fit.backend
    curve, tie = materials.curve, materials.prior
    contents, level = Contents.of(fit.table, stats, tie, backend), None
    bulk = int(np.abs(np.log(tie.levels_per_mm / stats.bulk_per_mm)).argmin())
    if named:
        spreads = np.array([0.0 if each in named else 0.3 for each in curve.basis])
        level = float(tie.levels_per_mm[bulk]) if curve.basis[bulk] in named else None
    else:
        spreads = np.array(BLIND if now.blind else WITH_BONE if contents.has_bone and bulk == 0 else WITHOUT_BONE)

    def posterior_from(views: int) -> Posterior:
        evidence = Evidence(scan, stats, contents, curve, tie, now.blind or bool(level), views, backend)
        return Posterior(evidence, now, spreads[contents.knots], level)

    among = [frozenset[str]()] if known else explanations(now)
    if among[0] or (found := glance(posterior := posterior_from(FEW_VIEWS), among)).kinds:
        found = search(posterior := posterior_from(MANY_VIEWS), among)
        if better := _changed(now, posterior.calibration(found.unknowns), posterior.evidence):
            return better
    if bulk == 0 and not (named or now.blind or contents.has_bone):
        materials.soften(softening(posterior, found))
    return now


def _changed(now: Calibration, best: Calibration, evidence: Evidence) -> Calibration | None:
    """`best` with its air level, unless it gives nearly the same line integrals as `now`."""
    usual = np.ones(len(evidence.shares))
    (before, _, _), (after, _, primary) = (evidence.linearised(each, usual, 4) for each in (now, best))
    if now.blind:
        after *= float(before.sum()) / float(after.sum())
    if bool(best.scatter) == bool(now.scatter) and float(abs(after - before).sum()) < SETTLED * float(before.sum()):
        return None
    return replace(best, scatter=replace(best.scatter, air=evidence.air_level(primary))) if best.scatter else best
