from dataclasses import replace

import numpy as np
import pytest
from scenes import circle, relative_error

import cbct_splat as cs

GEOMETRY, TUBE = circle(11, shape=(20, 24), pixel_mm=3), cs.Spectrum.tube(90, {"Al": 0.5})
FIELDS = "centres_mm", "factors_mm", "masses_mm2", "u"


@pytest.fixture
def gaussians(rng):
    factors = np.tril(rng.normal(0, 0.3, (5, 3, 3))) + 2 * np.eye(3)
    return cs.Gaussians(rng.normal(0, 3, (5, 3)), factors, rng.uniform(5, 20, 5), rng.uniform(0.1, 0.9, 5))


@pytest.mark.parametrize("field", FIELDS)
def test_the_gradient_matches_finite_differences(gaussians, rng, field):
    projector, by_pixel = cs.Projector(GEOMETRY, TUBE, "reference"), rng.normal(size=(11, 20, 24))
    value = getattr(gaussians, field)
    step = 1e-6 * rng.normal(size=value.shape) * (value != 0)
    more, less = (projector.project(replace(gaussians, **{field: value + sign * step})) for sign in (1, -1))
    slope = (getattr(projector.gradient(gaussians, by_pixel), field) * step).sum()
    assert slope == pytest.approx(((more - less) * by_pixel).sum() / 2, rel=1e-4)


def test_every_back_end_agrees(gaussians, rng, fast_backend):
    tested, trusted = (cs.Projector(GEOMETRY, TUBE, backend) for backend in (fast_backend, "reference"))
    assert relative_error(tested.project(gaussians), trusted.project(gaussians)) < 1e-4
    by_pixel = rng.normal(size=(11, 20, 24))
    for field in FIELDS:
        assert (
            relative_error(*(getattr(each.gradient(gaussians, by_pixel), field) for each in (tested, trusted))) < 1e-3
        )


def test_without_a_spectrum_a_view_holds_the_mass(gaussians):
    centred = replace(gaussians, centres_mm=0 * gaussians.centres_mm)
    images = cs.Projector(GEOMETRY).project(centred)
    assert images.sum(axis=(1, 2)) * 1.2**2 == pytest.approx([gaussians.masses_mm2.sum()] * 11, rel=0.005)


def test_a_factor_that_is_not_lower_triangular_is_refused(gaussians):
    with pytest.raises(cs.InputError, match="lower-triangular"):
        cs.Projector(GEOMETRY).project(replace(gaussians, factors_mm=gaussians.factors_mm + 0.1))
