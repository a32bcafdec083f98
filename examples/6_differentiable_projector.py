"""Use the projector by itself: find a steel bead's place and material in eight views, with SciPy's optimiser."""

import numpy as np
from scipy.optimize import minimize

import cbct_splat as cs

geometry = cs.ConeBeam.circular(np.arange(8) * 45.0, 200, 500, detector_shape=(48, 48), pixel_mm=2.0)
projector = cs.Projector(geometry, cs.Spectrum.tube(90, {"Al": 0.5}))


def bead(unknowns: np.ndarray) -> cs.Gaussians:
    return cs.Gaussians(
        centres_mm=unknowns[None, :3], factors_mm=3 * np.eye(3)[None], masses_mm2=np.array([200.0]), u=unknowns[3:]
    )


measured = projector.project(bead(np.array([6.0, -3.0, 2.0, 0.9])))


def loss_and_gradient(unknowns: np.ndarray) -> tuple[float, np.ndarray]:
    residual = projector.project(bead(unknowns)) - measured
    gradient = projector.gradient(bead(unknowns), by_pixel=residual)
    return 0.5 * float((residual**2).sum(dtype=float)), np.r_[gradient.centres_mm[0], gradient.u]


found = minimize(loss_and_gradient, np.array([2.0, 0.0, 0.0, 0.5]), jac=True, method="L-BFGS-B").x
print("centre in mm:", found[:3].round(2), "u:", found[3].round(2))
