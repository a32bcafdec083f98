"""The paper's Figure 3, the Bezier curve against NIST's: python bench/bezier_figure.py [OUT.png]"""

import sys

import numpy as np
from matplotlib.figure import Figure

from cbct_splat.physics.curve import MaterialCurve, relative_attenuation
from cbct_splat.physics.materials import material

energies, curve = np.linspace(10, 90, 81), MaterialCurve.bezier(45)
basis = relative_attenuation(curve.basis, energies, curve.energy_kev)
figure = Figure((10, 4), dpi=90, layout="constrained")
curves, errors = figure.subplots(1, 2)
for name in ("water", "bone", "Al", "Ti", "Cr", "Fe", "Ni"):
    target = material(name)
    nist, u = target.per_mm(energies) * 10 / target.density_g_cm3, curve.nearest_u(target)
    ours = (curve.shares_at(np.array([u])) @ basis)[0] * np.interp(curve.energy_kev, energies, nist)
    (line,) = curves.semilogy(energies, nist, label=f"{name}, u = {u:.2f}")
    curves.semilogy(energies[::5], ours[::5], "o", color=line.get_color(), markersize=3)
    errors.plot(energies, 100 * (ours / nist - 1))
curves.set(xlabel="keV", ylabel="cm²/g", title="NIST (lines) and Bezier (dots), matched at 45 keV")
errors.set(xlabel="keV", ylabel="%", title="Bezier's error")
curves.legend()
figure.savefig(sys.argv[1] if sys.argv[1:] else "bezier.png")
