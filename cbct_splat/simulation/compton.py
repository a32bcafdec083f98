"""Single Compton scatter by Klein and Nishina's law, summed over points of the object that the beam reaches.

Each photon is attenuated along its exact path in and out. It turns by a small angle, so it keeps nearly all its energy:
the loss counts in the signal, and not in the attenuation on the way out.
"""

from __future__ import annotations

import numpy as np
from scipy import constants
from scipy.interpolate import CubicSpline

from cbct_splat.geometry.cone_beam import ConeBeam
from cbct_splat.physics.materials import material
from cbct_splat.simulation.beam import Beam, filter_mm
from cbct_splat.simulation.flaws import Flaws
from cbct_splat.simulation.solids import Solids

POINTS = 1024  # in each view; they give the scatter to about 2%
NODES = 9  # along each side of the detector: scatter has no finer detail
TURN_DEG = 15.0  # between the views in which it is summed; the others are interpolated
ELECTRON_RADIUS_MM = 1e3 * constants.value("classical electron radius")
ELECTRON_KEV = 1e3 * constants.value("electron mass energy equivalent in MeV")
EVEN_STEPS = 1.2207440846057596 ** -np.arange(1.0, 4)  # by the root of x^4 = x + 1: multiples fill a cube evenly


class Scatter:
    """The scatter in each view, over the signal of the open beam. The beam's last material is the filter's."""

    def __init__(self, solids: Solids, beam: Beam, geometry: ConeBeam, flaws: Flaws) -> None:
        self._solids, self._beam, self._flaws = solids, beam, flaws
        self._electrons = np.array([_electrons_per_mm3(name) for name in solids.materials])
        facing = _unit(geometry.centres - geometry.sources)
        turned = np.degrees(np.r_[0, np.linalg.norm(np.diff(facing, axis=0), axis=1).cumsum()])
        chosen = np.union1d(np.unique(turned // TURN_DEG, return_index=True)[1], len(geometry) - 1)
        summed = np.array([self._of_view(geometry[view]).ravel() for view in chosen])
        between = np.transpose([np.interp(turned, turned[chosen], node) for node in summed.T])
        self._nodes = flaws.scatter * between.reshape(-1, NODES, NODES)

    def at(self, views: slice, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        """(view, down, across), at places on the detector that run from 0 to 1 along each side."""
        spline = CubicSpline(np.linspace(0, 1, NODES), np.eye(NODES))
        return np.maximum(spline(down) @ self._nodes[views] @ spline(across).T, 0)

    def _of_view(self, view: ConeBeam) -> np.ndarray:
        source, (rows, columns) = view.sources[0], view.detector_shape
        points, electrons, filtered_mm = self._lit_points(view)
        if not len(points):
            return np.zeros((NODES, NODES))
        down, across = (np.linspace(-0.5, length - 0.5, NODES) for length in (rows, columns))
        direct = view.rays(down[:, None], across)[0]
        inward = points - source
        outward = direct - inward[:, None, None]

        steps = np.broadcast_to(np.r_[direct[0, 1] - direct[0, 0], direct[1, 0] - direct[0, 0]], (len(points), 6))
        paths = self._solids.paths_from(np.hstack([points, outward[:, 0, 0], steps]), (NODES, NODES))
        paths += self._solids.paths_from(np.hstack([points, -inward, steps]), (1, 1))
        filters = np.broadcast_to(filtered_mm[:, None, None, None], (len(points), 1, NODES, NODES))
        left = self._beam.transmission(np.concatenate([paths, filters], axis=1))

        cosine = np.einsum("px,pijx->pij", _unit(inward), _unit(outward))
        kept = 1 / (1 + self._beam.mean_kev / ELECTRON_KEV * (1 - cosine))
        per_steradian = ELECTRON_RADIUS_MM**2 / 2 * kept**2 * (kept + 1 / kept - (1 - cosine**2))
        normal = np.cross(view.column_steps[0], view.row_steps[0])
        landing = _solid_angle(outward, normal) / _solid_angle(direct, normal)
        return np.tensordot(electrons / (inward**2).sum(axis=1), left * kept * per_steradian * landing, 1)

    def _lit_points(self, view: ConeBeam) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Points of the object in the beam, which is collimated to the detector, their electrons and their filter."""
        ends = np.r_[np.subtract(view.detector_shape, 0.5), 1]  # the last row, the last column, the detector's depth
        corners = np.clip(np.concatenate(view.locate(self._solids.corners_mm)).T, [-0.5, -0.5, 0], ends)
        first, span = corners.min(axis=0), np.ptp(corners, axis=0)
        row, column, depth = (first + span * ((0.5 + np.arange(POINTS)[:, None] * EVEN_STEPS) % 1)).T
        points = view.sources + depth[:, None] * view.rays(row, column)[0]
        mm3 = depth**2 * abs(np.linalg.det(view.ray_table()[0, 3:].reshape(3, 3))) * span.prod() / POINTS
        electrons = self._solids.at(points, self._electrons) * mm3
        filtered_mm = filter_mm(self._flaws, *((np.array([row, column]).T + 0.5) / view.detector_shape).T)
        return points[electrons > 0], electrons[electrons > 0], filtered_mm[electrons > 0]


def _electrons_per_mm3(name: str) -> float:
    import xraylib

    mixture = material(name)
    moles_per_g = np.dot([z / xraylib.AtomicWeight(z) for z in mixture.elements], mixture.mass_fractions)
    return moles_per_g * constants.Avogadro * mixture.density_g_cm3 / 1e3


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _solid_angle(rays: np.ndarray, area: np.ndarray) -> np.ndarray:
    """Of a small area, given as its normal, at the end of each ray."""
    return np.abs(rays @ area) / np.linalg.norm(rays, axis=-1) ** 3
