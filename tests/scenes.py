"""Small objects and geometries that several test files use."""

import numpy as np

import cbct_splat as cs
from cbct_splat import Shape


def circle(views=100, arc_deg=360, shape=(80, 80), pixel_mm=1.8, **offsets):
    angles = np.arange(views) * arc_deg / views if np.isscalar(views) else views
    return cs.ConeBeam.circular(angles, 200, 500, shape, pixel_mm, **offsets)


def block(bulk, metal, side_mm=30.0, radius=0.08):
    """An oval block with a pore, a rod and a ball. No mirror or turn maps it onto itself."""
    return cs.Phantom(
        (
            Shape(bulk, (0, 0, 0), (0.4, 0.33, 0.38), "cylinder"),
            Shape.ball(bulk, (0, 0.16, 0.1), 0.08, fill=0),
            Shape.rod(metal, (-0.2, 0, -0.25), (-0.2, 0, 0.15), radius),
            Shape.ball(metal, (0.18, -0.08, 0), 1.2 * radius),
        ),
        (metal,),
        side_mm,
    )


def psnr(volume, simulation):
    return cs.score(volume, simulation)["psnr"]


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
