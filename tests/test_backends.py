"""One suite for every back end. `cuda_on_host` runs the CUDA sources without a card, and `card` runs on one."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from scenes import block, circle, psnr, relative_error

import cbct_splat as cs
from cbct_splat.arrays import to_host
from cbct_splat.backends.cuda import sources
from cbct_splat.checks import compare_backends, random_table
from cbct_splat.operators.filtered import FilteredBackprojector
from cbct_splat.operators.gaussians import voxel_means
from cbct_splat.operators.voxels import VoxelProjector

SMALL = cs.Settings(steps=85, gaussians=120, detail_passes=3)


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_every_kernel_agrees_with_the_reference(fast_backend, reference, channels):
    assert [row for row in compare_backends(fast_backend, reference, channels) if not row.passed] == []


def test_the_comparison_notices_a_wrong_kernel(reference):
    failed = {row.kernel for row in compare_backends(type(reference)(cut=11), reference) if not row.passed}
    assert failed == {"project", "project_adjoint", "voxelise", "voxelise_adjoint"}


@pytest.mark.parametrize(
    ("shape", "pixel_mm", "voxels"),
    [
        ((1, 50), 1.2, (1, 20, 21)),
        ((70, 18), 0.3, (40, 9, 10)),
        ((17, 9), 9.0, (70, 18, 17)),
        ((200, 5), 0.1, (20, 3, 4)),
    ],
    ids=["fan", "fine-pixels", "coarse-pixels", "very-fine-pixels"],
)
def test_voxel_projectors_at_every_ratio_of_pixel_to_voxel(fast_backend, reference, rng, shape, pixel_mm, voxels):
    geometry, grid = circle(7, 341, shape, pixel_mm), cs.Grid(voxels, 0.5)
    volume, images = rng.uniform(size=voxels), rng.uniform(size=(7, *shape))
    found, wanted = (
        (
            to_host(VoxelProjector(geometry, grid, b).of(b.asarray(volume))(slice(None))),
            to_host(FilteredBackprojector(geometry, grid, b)(b.asarray(images).__getitem__)),
        )
        for b in (fast_backend, reference)
    )
    assert max(map(relative_error, found, wanted)) < 3e-4  # float32 positions, on images of pure noise


@pytest.mark.parametrize(("slices", "roll_deg"), [(12, 0), (12, 5), (1, 0)], ids=["upright", "rolled", "fan"])
def test_float32_keeps_micrometres_with_the_source_145_m_away(fast_backend, reference, rng, slices, roll_deg):
    shape, grid = (slices, 30), cs.Grid((slices, 20, 21), 0.002, (0.003, -0.001, 0))
    geometry = cs.ConeBeam.circular(np.arange(7) * 26 + 3, 145e3, 145.1e3, shape, 0.002, detector_roll_deg=roll_deg)
    table, volume, images = random_table(rng, 40, 1, 0.02), rng.uniform(size=grid.shape), rng.uniform(size=(7, *shape))

    def outputs(b):
        gaussians, cameras = b.asarray(table), b.asarray(geometry.cameras())
        yield b.project(gaussians, cameras, shape)
        gradient = b.project_adjoint(gaussians, cameras, b.asarray(images[:, None]))
        yield from (gradient[:3], gradient[3:9], gradient[9:])
        yield VoxelProjector(geometry, grid, b).of(b.asarray(volume))(slice(None))
        yield FilteredBackprojector(geometry, grid, b)(b.asarray(images).__getitem__)

    errors = list(map(relative_error, map(to_host, outputs(fast_backend)), outputs(reference)))
    assert max(errors) < 1e-4, errors


def test_projector_and_voxeliser_conserve_mass(any_backend, rng):
    table, grid = random_table(rng, 60, 1, 6.0), cs.Grid((44, 44, 44), 0.45)
    far = cs.ConeBeam.circular([0, 77], 1e4, 2e4, (60, 70), 0.8)
    images = to_host(any_backend.project(any_backend.asarray(table), any_backend.asarray(far.cameras()), (60, 70)))
    volume = to_host(voxel_means(any_backend.asarray(table), grid, any_backend))
    np.testing.assert_allclose(images.sum(axis=(1, 2, 3)) * 0.4**2, table[9].sum(), rtol=2e-3)
    assert volume.sum() * 0.45**3 == pytest.approx(table[9].sum(), rel=2e-3)


@pytest.mark.parametrize("tilt_deg", [0, 90])
def test_projecting_the_voxels_matches_projecting_the_gaussians(rng, tilt_deg):
    from scipy.spatial.transform import Rotation

    cpu, grid, table = cs.get_backend("cpu"), cs.Grid((90, 100, 96), 0.25, (1, 0, 0)), random_table(rng, 40, 1, 7.0)
    table[[3, 5, 8]] += 0.5
    turn = Rotation.from_euler("x", tilt_deg, degrees=True).as_matrix()
    geometry = cs.ConeBeam((circle(9, pixel_mm=0.7).vectors.reshape(-1, 3) @ turn).reshape(-1, 12), (80, 80))
    by_voxels = VoxelProjector(geometry, grid, cpu).of(cpu.voxelise(table, grid, 0)[0])(slice(None))
    assert relative_error(by_voxels, cpu.project(table, geometry.cameras(), (80, 80))[:, 0]) < 0.015


def test_kernels_do_not_depend_on_the_unit_of_length(any_backend, rng):
    table, geometry, outputs = random_table(rng, 30, 1, 15.0), circle(2, 100), []
    for unit in (1, 1e-3):
        scaled = any_backend.asarray(np.vstack([table[:9] * unit, table[9:] * unit**2]))
        cameras = any_backend.asarray(cs.ConeBeam(geometry.vectors * unit, (80, 80)).cameras())
        volume = to_host(any_backend.voxelise(scaled, cs.Grid((20, 20, 20), 2 * unit), 0.1))
        outputs.append((to_host(any_backend.project(scaled, cameras, (80, 80))), volume * unit))
    assert max(map(relative_error, *outputs)) < 1e-4


def test_gaussians_out_of_sight_add_nothing(any_backend):
    table = np.array([[0, 900, 0], [300, 0, 0], [0, 0, -1e6]]).T
    table = any_backend.asarray(np.vstack([table, np.tile([[1], [0], [1], [0], [0], [1], [1]], 3)]))
    cameras = any_backend.asarray(circle(1).cameras())
    assert not to_host(any_backend.project(table, cameras, (80, 80))).any()
    assert not to_host(any_backend.project_adjoint(table, cameras, any_backend.asarray(np.ones((1, 1, 80, 80))))).any()
    assert not to_host(any_backend.voxelise(table, cs.Grid((8, 8, 8), 1), 0.1)).any()


@pytest.mark.parametrize("factors", [(1, 1), (1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize(
    ("shape", "reaches"), [((1, 1), (3, 2)), ((9, 64), (0, 0)), ((23, 70), (1, 5)), ((50, 7), (40, 39))]
)
def test_detection_keeps_its_relative_accuracy_in_faint_light(fast_backend, reference, rng, factors, shape, reaches):
    depths = rng.uniform(0, 2, (3, *np.multiply(shape, factors))) + np.array([0, 67, 0])[:, None, None]
    depths[2] += np.linspace(0, 67, depths.shape[2])
    given = depths, *(rng.dirichlet(np.ones(f + 2 * reach)) for f, reach in zip(factors, reaches, strict=True))
    light, arrays = reference.detect(*given, factors), [fast_backend.asarray(each) for each in given]
    np.testing.assert_allclose(to_host(fast_backend.detect(*arrays, factors)), light, rtol=3e-5)
    cotangent = rng.uniform(1, 2, light.shape) / light
    found = fast_backend.detect_adjoint(*arrays, factors, fast_backend.asarray(cotangent))
    np.testing.assert_allclose(to_host(found), reference.detect_adjoint(*given, factors, cotangent), rtol=3e-5)


def test_detection_leaves_some_light_behind_any_depth_and_refuses_taps_off_centre(fast_backend):
    depths, taps = fast_backend.asarray(np.full((1, 4, 6), 1e4)), fast_backend.asarray(np.full(4, 0.25))
    light = to_host(fast_backend.detect(depths, taps, taps, (2, 2)))
    assert 0 < light.min() <= light.max() < 1e-35
    assert not to_host(fast_backend.detect_adjoint(depths, taps, taps, (2, 2), fast_backend.asarray(1 / light))).any()
    with pytest.raises(ValueError, match="binned by 1 with 4 taps"):
        fast_backend.detect(depths, taps, taps, (2, 1))


def test_opaque_rays_do_not_overflow(any_backend):
    beam, paths = np.array([[np.log(0.9), 30.0], [np.log(0.1), 0.5]]), np.full((1, 1, 2, 3), 400.0)
    predicted, slopes = map(to_host, any_backend.attenuate(any_backend.asarray(paths), any_backend.asarray(beam)))
    np.testing.assert_allclose(predicted, 200 - np.log(0.1), rtol=1e-6)
    np.testing.assert_allclose(slopes, 0.5, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"settings": SMALL},
        {"settings": SMALL, "materials": ["Ti", "Au"], "grid": cs.Grid((9, 10, 11), 0.9, (3, 4, 0))},
        {"settings": cs.Settings.paper(steps=50, gaussians=100, final_gaussians=130, densify_every=20)},
        {"method": "fdk"},
        {"method": "nmar"},
        {"settings": replace(SMALL, fit_binning=2)},
        {"settings": SMALL, "blind": True},
    ],
    ids=["default", "named-region", "paper", "fdk", "nmar", "streamed", "blind"],
)
def test_a_whole_reconstruction_on_cuda_matches_the_cpu(simulated, cuda, options):
    # Blind, the jaw fits two beams equally well, and rounding chooses between them.
    scan = simulated(block("pmma", "Al") if "blind" in options else "teeth", 14).scan
    wanted = cs.reconstruct(scan, backend="cpu", **options).volume
    found = cs.reconstruct(scan, backend=cuda, **options).volume
    assert relative_error(found, wanted) < (0.05 if "settings" in options else 1e-3)


def test_a_whole_streamed_job_stays_on_a_card_with_room_and_equals_one_through_files(
    simulated, cuda, tmp_path, monkeypatch
):
    scan, settings = simulated("teeth", 14).scan, cs.Settings(steps=2, gaussians=120, fit_binning=2)
    options = {"backend": cuda, "settings": settings, "energy_kev": 70}
    monkeypatch.setattr("cbct_splat.runtime.stream.MOST_VOXELS", 14 * 14 * 5)
    on_card = cs.reconstruct(scan, checkpoint=tmp_path / "room", **options)
    monkeypatch.setattr("cbct_splat.runtime.plan.VOLUME_COPIES", 10**12)
    through_files = cs.reconstruct(scan, checkpoint=tmp_path / "none", **options)
    assert [each.parts[-3] for each in tmp_path.glob("*/*/denoised.npy")] == ["none"]
    assert relative_error(on_card.volume, through_files.volume) < 1e-3


def test_a_whole_reconstruction_on_cuda_fills_an_opaque_part(cuda):
    scan, options = cs.simulate(block("tissue", "Au", 10, 0.14), 14).scan, {"settings": SMALL, "materials": ["Au"]}
    found, wanted = (cs.reconstruct(scan, backend=each, **options) for each in (cuda, "cpu"))
    assert found.info["estimates"]["filled_mm3"] == pytest.approx(wanted.info["estimates"]["filled_mm3"], rel=0.1)
    assert found.volume.sum() == pytest.approx(wanted.volume.sum(), rel=0.1)


def test_the_reference_reconstructs_too(simulated):
    simulation = simulated("teeth", 12)
    volumes = [cs.reconstruct(simulation.scan, backend=name, settings=SMALL).volume for name in ("reference", "cpu")]
    assert psnr(volumes[0], simulation) == pytest.approx(psnr(volumes[1], simulation), abs=0.5)


def test_a_faulty_scan_in_device_memory_is_mended_and_left_unchanged(lung, rng, cuda):
    faulty = lung.scan.projections + rng.normal(0.05, 0.01, (80, 80)).astype(np.float32)
    faulty[:, 30, 30] = 12
    scan = replace(lung.scan, projections=cuda.asarray(faulty))
    wanted = cs.fdk(replace(lung.scan, projections=faulty), cs.Grid((12, 12, 12), 2.0), "cpu")
    for backend in (cuda, "cpu"):
        assert relative_error(cs.fdk(scan, cs.Grid((12, 12, 12), 2.0), backend), wanted) < 1e-3
    np.testing.assert_array_equal(to_host(scan.projections), faulty)


@pytest.mark.parametrize("architecture", [75, 90])
def test_the_sources_compile_with_nvrtc_without_warnings(architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    files = sorted(sources.folder().glob("*.cu"))
    assert len(files) == 8
    for file in files:
        _, program = nvrtc.nvrtcCreateProgram(sources.source(file.stem, 3).encode(), file.name.encode(), 0, [], [])
        options = [option.encode() for option in (*sources.OPTIONS, f"--gpu-architecture=sm_{architecture}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert (int(status), log.strip(b"\0 \n").decode()) == (0, "")


def test_a_missing_back_end_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(cs.BackendError, match="cuda12"):
        cs.get_backend("cuda")
    with pytest.raises(cs.BackendError, match="choose from auto, cuda, cpu, reference"):
        cs.get_backend("gpu")


def test_cupy_without_a_card_is_an_error_that_says_so(cuda_on_host, monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(cuda_on_host.xp.cuda.runtime, "getDevice", no_driver)
    with pytest.raises(cs.BackendError, match="no NVIDIA card"):
        cs.get_backend("cuda")


def test_a_card_that_cannot_run_kernels_is_an_error_before_any_work(cuda_on_host, monkeypatch):
    def too_old(*arguments):
        raise Exception("nvrtc: error: invalid value for --gpu-architecture")

    monkeypatch.setattr("cbct_splat.backends.cuda._kernel", too_old)
    with pytest.raises(cs.BackendError, match=r"gpu-architecture.*cuda12"):
        cs.get_backend("cuda")


def test_the_limit_of_cupys_pool_counts_as_the_cards_size(cuda_on_host, monkeypatch):
    assert cuda_on_host.free_bytes() == 2**31
    monkeypatch.setattr(cuda_on_host.xp.get_default_memory_pool(), "limit", 5 * 2**20)
    assert cuda_on_host.free_bytes() == 4 * 2**20


def test_memory_gb_bounds_cupys_pool_for_the_length_of_the_job(simulated, cuda):
    limits = []
    pool, backproject = cuda.xp.get_default_memory_pool(), cuda.backproject
    before = pool.get_limit()
    cuda.backproject = lambda *arguments: (limits.append(pool.get_limit()), backproject(*arguments))
    cs.reconstruct(simulated("teeth", 14).scan, backend=cuda, method="fdk", memory_gb=1)
    assert 0.8e9 < min(limits) <= max(limits) < 1e9 and pool.get_limit() == before
