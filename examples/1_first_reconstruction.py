"""Simulate a jaw with titanium implants, reconstruct it, and compare with FDK."""

import cbct_splat as cs

simulation = cs.simulate("teeth", size=48)
result = cs.reconstruct(simulation.scan)

for name, volume in {"FDK": cs.fdk(simulation.scan), "splat": result.volume}.items():
    figures = cs.score(volume, simulation)
    print(f"{name}: {figures['psnr']:.1f} dB, {figures['near_hu']:.0f} HU of error near the metal")
