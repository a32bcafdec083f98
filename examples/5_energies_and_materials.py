"""Name what is inside, and read the object at several energies."""

import numpy as np

import cbct_splat as cs

simulation = cs.simulate("broccoli", size=48)
result = cs.reconstruct(simulation.scan, materials=["water", "Al"])

pins = result.material() > 0.9  # u runs from water, 0, to aluminium, 1
for energy_kev in (30, 60, 100):
    print(f"{energy_kev} keV: the pins read {np.median(result.hounsfield(energy_kev)[pins]):.0f} HU")
