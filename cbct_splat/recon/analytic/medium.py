"""The one material for whose hardening FDK corrects: the one that makes up the bulk of the object."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import binary_opening

from cbct_splat.arrays import to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.physics.materials import Material, material
from cbct_splat.recon.analytic.fdk import WINDOWS, Filtering, fdk_volume
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scan import Scan

LOOK_PIXELS, LOOK_VIEWS = 64, 100  # of the coarse FDK that shows the bulk
LIKE_WATER = 1.4  # a named material that attenuates under this many times as much as water takes water's place
EDGE = 0.5  # of a material's attenuation: where its blurred edge against air lies


def _coarse_volume(scan: Scan, backend: Backend, filtering: Filtering) -> np.ndarray:
    thinned = scan[:: max(len(scan.geometry) // LOOK_VIEWS, 1)]
    coarse = thinned.binned(math.ceil(max(scan.geometry.detector_shape) / LOOK_PIXELS)).loaded()
    grid = Orbit.of(coarse.geometry).field_of_view()
    return to_host(
        fdk_volume(coarse, grid.coarsened(math.ceil(max(grid.shape) / (2 * LOOK_PIXELS))), backend, filtering)
    )


def bulk_medium(scan: Scan, named: Sequence[Material], beam: Calibration | None, backend: Backend) -> Material | None:
    """Of the `named` materials and water, the one that most of the object is nearest to. None stands for water.

    People often name only the metals, so a name does not show that the object is made of it.
    """
    if not named or beam is None or len(beam.stated.weights) == 1:
        return None

    def level(each: Material | None) -> float:
        return float((each or material("water")).per_mm(beam.energy_kev))

    lightest, *others = sorted(named, key=level)
    media = [None, lightest, *others] if level(lightest) > LIKE_WATER * level(None) else [lightest, *others]
    if len(media) == 1:
        return lightest
    # Were the look corrected for water, the hardening in a hollow metal part would fill it with seeming water.
    volume = _coarse_volume(scan, backend, Filtering(beam, backend, WINDOWS["hann"], lightest))
    levels = np.array([level(each) for each in media])
    nearest = np.digitize(volume, np.sqrt(levels[1:] * levels[:-1]))
    # Materials denser than the one corrected for read too low to show where their edges lie.
    regions = [(nearest == k) & (volume > EDGE * min(each, level(lightest))) for k, each in enumerate(levels)]
    # The blurred edge of any part passes through the first medium's value, so only a thick region counts for it.
    regions[0] = binary_opening(regions[0], np.ones(np.where(np.array(volume.shape) > 4, 3, 1), bool))
    voxels = [np.count_nonzero(region) for region in regions]
    return media[int(np.argmax(voxels))] if any(voxels) else lightest
