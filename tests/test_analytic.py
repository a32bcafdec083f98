import numpy as np
import pytest
from scenes import circle, relative_error

import cbct_splat as cs
from cbct_splat import Shape
from cbct_splat.operators.filtered import FilteredBackprojector
from cbct_splat.physics.materials import material
from cbct_splat.recon.analytic.fdk import WINDOWS
from cbct_splat.recon.analytic.inpainting import bridged

GRID = cs.Grid((5, 44, 48), 1.0, (1, -1, 0))
COLUMN = cs.Phantom((Shape("water", (0.08, -0.04, 0), (0.32, 0.28, 2), "cylinder"),))
GEOMETRIES = {
    "full turn": circle(200),
    "clockwise": circle(200, -360),
    "more than a turn": circle(200, 400),
    "short scan": circle(120, 200),
    "short clockwise scan from 300 degrees": circle(300 - np.arange(120) * 1.8),
    "offset detector": circle(200, shape=(80, 52), detector_offset_mm=(0, 25)),
    "offset axis": circle(200, axis_offset_mm=-5),
    "rolled oblong pixels": circle(200, shape=(30, 100), pixel_mm=(2.5, 1.4), detector_roll_deg=2),
    "uneven angles": circle(np.r_[0:120:1, 120:360:2.5]),
    "fan beam": circle(200, shape=(1, 80)),
    "detector on its side": circle(200, shape=(30, 80)).transposed(),
}


@pytest.mark.parametrize("name", GEOMETRIES)
def test_fdk_of_water_is_flat_and_true(name):
    simulation = cs.simulate(COLUMN, geometry=GEOMETRIES[name], grid=GRID, photons=None)
    volume, water = cs.fdk(simulation.scan)[2], material("water").per_mm(simulation.energy_kev)
    x, y, _ = GRID.axes_mm()
    inside = (np.hypot((x - 4) / 16, (y + 2) / 14) < 0.8)[0]
    assert volume[inside].mean() == pytest.approx(water, rel=0.005)
    assert volume[inside].std() < 0.015 * water
    assert relative_error(volume, simulation.truth[2]) < 0.08


def test_extending_cut_off_rows_takes_the_bright_rim_away():
    geometry, grid = circle(200, shape=(20, 44)), cs.Grid((1, 22, 22), 1.0)
    simulation = cs.simulate(COLUMN, geometry=geometry, grid=grid, spectrum=cs.Spectrum.line(60), photons=None)
    plain = FilteredBackprojector(geometry, grid, cs.get_backend("cpu"), extend=False)(
        simulation.scan.projections.__getitem__
    )
    assert relative_error(cs.fdk(simulation.scan), simulation.truth) < 0.7 * relative_error(plain, simulation.truth)


def test_windows_trade_sharpness_for_noise():
    scan = cs.simulate(COLUMN, geometry=circle(100), grid=GRID, photons=1e3).scan
    noise = {name: cs.fdk(scan, window=name)[:, 14:28, 20:34].std() for name in WINDOWS}
    assert sorted(noise, key=noise.get) == ["hann", "hamming", "cosine", "shepp-logan", "ramp"]


def test_a_trace_is_bridged_within_its_own_row():
    images = np.array([[[1.0, 9, 9, 4], [5, 6, 9, 0]]])
    assert bridged(images, images == 9).tolist() == [[[1, 2, 3, 4], [5, 6, 3, 0]]]


def test_nmar_beats_li_which_beats_fdk_near_iron(simulated):
    lung = simulated("lung", 64)
    near = [
        cs.score(cs.reconstruct(lung.scan, method=method).volume, lung)["near_hu"] for method in ("nmar", "li", "fdk")
    ]
    assert near[0] < near[1] < 0.7 * near[2]
