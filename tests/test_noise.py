"""The noise and its correlation, against what went into the scan."""

import numpy as np
import pytest
from scenes import circle
from scipy import ndimage

import cbct_splat as cs
from cbct_splat.scanner.noise import Noise
from cbct_splat.scanner.scan import bin_means

PHOTONS = 1e4


def noise_of(rng, spread_px, shape):
    """Each photon's light is spread on a grid four times as fine as the pixels."""
    fine = ndimage.gaussian_filter(
        rng.normal(size=np.multiply(shape, (1, 4, 4))), 4 * spread_px, axes=(1, 2), mode="wrap"
    )
    return (4 * bin_means(fine, 4) / PHOTONS**0.5).astype(np.float32)


@pytest.mark.parametrize("spread_px", [0, 0.4, 0.7])
def test_the_noise_of_a_pixel_and_of_broad_areas_is_found_under_an_object_and_rings(rng, simulated, spread_px):
    clean = simulated("lung", 8, geometry=circle(30), photons=None).scan
    noise, rings = noise_of(rng, spread_px, clean.projections.shape), rng.normal(0, 0.02, (80, 80))
    found = Noise.of(clean.with_projections(clean.projections + noise * np.exp(clean.projections / 2) + rings))
    assert found.spread_px == pytest.approx(spread_px, abs=0.08)
    assert (found.pixel, found.broad) == pytest.approx((noise.std(), PHOTONS**-0.5), rel=0.12)
    assert found.binned(2).pixel == pytest.approx(bin_means(noise, 2).std(), rel=0.12)


def test_an_object_without_noise_shows_no_scintillator(simulated):
    assert Noise.of(simulated("lung", 8, geometry=circle(30), photons=None).scan).spread_px == 0


def test_two_views_still_give_the_noise(rng):
    scan = cs.Scan(noise_of(rng, 0, (2, 80, 80)), circle(2))
    assert Noise.of(scan).pixel == pytest.approx(PHOTONS**-0.5, rel=0.05)


def test_mended_columns_are_not_taken_for_a_scintillator(rng):
    images = noise_of(rng, 0, (30, 48, 48))
    images[..., :8] = images[..., 8:9]
    images[..., 20:29] = np.linspace(images[..., 20], images[..., 28], 9, axis=2)
    found = Noise.of(cs.Scan(images, circle(30, shape=(48, 48))))
    assert found.spread_px == 0 and found.pixel == pytest.approx(PHOTONS**-0.5, rel=0.05)
