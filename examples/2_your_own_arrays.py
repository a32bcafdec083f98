"""Describe a scan that is already in memory, reconstruct it, and save the result."""

import numpy as np

import cbct_splat as cs

geometry = cs.ConeBeam.circular(
    angles_deg=np.arange(120) * 3.0,
    source_origin_mm=201.0,
    source_detector_mm=501.3,
    detector_shape=(80, 96),
    pixel_mm=1.5,
)
spectrum = cs.Spectrum.tube(kvp=90, filters_mm={"Al": 0.5})

# Put your own -log(I / I0) here, as (view, row, column).
projections = cs.simulate("lung", geometry=geometry, spectrum=spectrum).scan.projections

result = cs.reconstruct(cs.Scan(projections, geometry, spectrum), grid=cs.Grid(shape=(44, 48, 48), voxel_mm=1.0))
result.save("out/own_arrays", overwrite=True)
print(cs.load("out/own_arrays").volume.shape, result.info["preparation"])
