import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenes import circle

import cbct_splat as cs
from cbct_splat.geometry.orbit import Orbit

offsets = st.floats(-5, 5)
geometries = st.builds(
    circle,
    st.integers(3, 12),
    st.floats(200, 360),
    st.tuples(st.integers(1, 40), st.integers(30, 60)),
    st.tuples(st.floats(1.5, 3), st.floats(1.5, 3)),
    axis_offset_mm=offsets,
    detector_offset_mm=st.tuples(offsets, offsets),
    detector_roll_deg=offsets,
)


def test_the_conventions_of_a_circular_scan():
    geometry = cs.ConeBeam.circular([0, 90], 100, 250, (4, 6), (2, 1))
    wanted = [[100, 0, 0, -150, 0, 0, 0, 1, 0, 0, 0, -2], [0, 100, 0, 0, -150, 0, -1, 0, 0, 0, 0, -2]]
    np.testing.assert_allclose(geometry.vectors, wanted, atol=1e-12)


def test_offsets_move_the_image_of_the_origin():
    geometry = cs.ConeBeam.circular([0, 50], 100, 250, (11, 21), 1, axis_offset_mm=2, detector_offset_mm=(3, 1))
    row, column, _ = geometry.locate(np.zeros(3))
    np.testing.assert_allclose([row, column], [[[5 - 3]] * 2, [[10 + 5 - 1]] * 2])


def test_a_tilt_raises_the_source_and_keeps_the_origin_in_the_middle():
    geometry = cs.ConeBeam.circular([90], 100, 250, (11, 21), 1, tilt_deg=30)
    np.testing.assert_allclose(geometry.sources, [[0, 100 * 0.75**0.5, 50]], atol=1e-9)
    np.testing.assert_allclose(geometry.locate(np.zeros(3)), [[[5]], [[10]], [[0.4]]])


@given(geometries, offsets, offsets, st.floats(0.1, 1))
def test_locating_a_point_on_a_ray_gives_its_pixel(geometry, row, column, depth):
    point = geometry.sources[1] + depth * geometry.rays(row, column)[1]
    np.testing.assert_allclose([each[1, 0] for each in geometry.locate(point)], [row, column, depth], atol=1e-8)


@given(geometries)
def test_the_orbit_is_found_whatever_the_offsets(geometry):
    orbit = Orbit.of(geometry)
    np.testing.assert_allclose([*orbit.centre, *orbit.axis], [0, 0, 0, 0, 0, 1], atol=1e-6)
    assert orbit.is_planar and not orbit.is_sideways


@given(geometries, st.integers(1, 4))
def test_a_binned_pixel_lies_where_its_light_fell(geometry, factor):
    row, column = (side // 2 for side in geometry.binned(factor).detector_shape)
    heights = geometry.rays(*np.indices(geometry.detector_shape))[..., 2]
    binned = cs.Scan(-np.log(1 + heights / 1e3), geometry).binned(factor)
    found = 1e3 * (np.exp(-binned.projections[:, row, column]) - 1)
    np.testing.assert_allclose(found, binned.geometry.rays(row, column)[:, 2], atol=1e-3)


def test_the_default_grid_covers_the_field_of_view_at_the_detectors_resolution():
    grid = Orbit.of(circle(20, shape=(40, 100), pixel_mm=0.5, detector_offset_mm=(5, 10))).field_of_view()
    assert (grid.shape, grid.voxel_mm) == ((40, 140, 140), pytest.approx(0.2))
    np.testing.assert_allclose(grid.centre_mm, [0, 0, -2], atol=1e-6)


def test_a_grids_indices_grow_with_its_coordinates():
    grid = cs.Grid((2, 3, 4), 0.5, (10, 20, 30))
    np.testing.assert_allclose(grid.origin_mm, [9.25, 19.5, 29.75])
    np.testing.assert_allclose(grid.block(np.array([1, -1, 2]), np.array([1, 5, 2])).origin_mm, [10.25, 19, 30.25])
