"""RTK and mbirjax beside cbct-splat, where they are installed: python bench/peers.py [SCAN.npz] [--mar]

They are no dependency: `pip install itk-rtk mbirjax`. The scan is the lung phantom at size 128, or a circular,
centred scan file with a truth. Every FDK gets the same water-corrected projections and is timed on its second run.
"""

import importlib.util
import sys
import time
from pathlib import Path

import numpy as np

import cbct_splat as cs
from cbct_splat.io.scan_file import read_truth
from cbct_splat.recon.analytic.fdk import linearisation

paths = [Path(argument) for argument in sys.argv[1:] if argument != "--mar"]
simulation = read_truth(paths[0], cs.read_scan(paths[0])) if paths else cs.simulate("lung", 128)
scan, grid = simulation.scan, simulation.scan.grid
geometry, linear = scan.geometry, linearisation(cs.Calibration(scan.spectrum), cs.get_backend("cpu"))(scan.projections)
angles, pixel = np.arctan2(geometry.sources[:, 1], geometry.sources[:, 0]), np.linalg.norm(geometry.column_steps[0])
near, far = np.linalg.norm(geometry.sources[0]), np.linalg.norm(geometry.centres[0] - geometry.sources[0])


def rtk_fdk():
    import itk
    from itk import RTK

    def centred(array, spacing):
        image = itk.image_from_array(np.ascontiguousarray(array))
        image.SetSpacing([spacing] * 3)
        image.SetOrigin([-(length - 1) * spacing / 2 for length in array.shape[::-1]])
        return image

    orbit = RTK.ThreeDCircularProjectionGeometry.New()
    for angle in np.degrees(angles):
        orbit.AddProjection(float(near), float(far), float(angle))
    fdk = RTK.FDKConeBeamReconstructionFilter[itk.Image[itk.F, 3]].New()
    fdk.SetInput(0, centred(np.zeros(grid.shape, np.float32), grid.voxel_mm))
    fdk.SetInput(1, centred(linear[:, ::-1], float(pixel)))
    fdk.SetGeometry(orbit)
    fdk.Update()
    return itk.array_from_image(fdk.GetOutput()).transpose(1, 2, 0)


def mbirjax_model():
    import mbirjax

    model = mbirjax.ConeBeamModel(linear.shape, angles, source_detector_dist=far, source_iso_dist=near)
    model.set_params(delta_det_channel=pixel, delta_det_row=pixel, verbose=0)
    model.set_params(delta_voxel=grid.voxel_mm, recon_shape=grid.shape[::-1])
    return model


def mbirjax_fdk():
    return np.asarray(mbirjax_model().direct_recon(linear))


def mbirjax_mar():
    import mbirjax
    from mbirjax import preprocess

    weights = mbirjax.gen_weights(scan.projections, weight_type="transmission_root")
    result = preprocess.recon_plastic_metal(mbirjax_model(), scan.projections, weights, num_metal=1)
    return np.asarray(result[0] if isinstance(result, tuple) else result)


def in_our_axes(volume):
    """Each peer has its own order and direction of axes: take the one that matches the truth."""
    from itertools import permutations, product

    turned = (
        volume.transpose(order)[::a, ::b, ::c]
        for order in permutations(range(3))
        for a, b, c in product((1, -1), repeat=3)
    )
    return max(turned, key=lambda each: (each[::2, ::2, ::2] * simulation.truth[::2, ::2, ::2]).sum())


runs = [
    ("cbct-splat FDK", "cbct_splat", lambda: cs.fdk(scan), 2),
    ("RTK FDK", "itk", rtk_fdk, 2),
    ("mbirjax FDK", "mbirjax", mbirjax_fdk, 2),
]
if "--mar" in sys.argv:
    runs += [
        ("cbct-splat fast", "cbct_splat", lambda: cs.reconstruct(scan, preset="fast").volume, 2),
        ("cbct-splat default", "cbct_splat", lambda: cs.reconstruct(scan).volume, 2),
        ("mbirjax metal correction", "mbirjax", mbirjax_mar, 1),
    ]
print("| Method | Seconds | PSNR |\n|---|---|---|")
for name, package, run, repeats in runs:
    if not importlib.util.find_spec(package):
        print(f"| {name} | not installed | |")
        continue
    for _ in range(repeats):
        start = time.perf_counter()
        volume = run()
        seconds = time.perf_counter() - start
    print(f"| {name} | {seconds:.2f} | {cs.score(in_our_axes(volume), simulation)['psnr']:.1f} |", flush=True)
