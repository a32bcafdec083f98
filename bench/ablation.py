"""What each mechanism earns on a lifelike scanner: python bench/ablation.py [SCENE ...]"""

import sys
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

from scanners import SCENES, psnr_and_near_hu

import cbct_splat as cs

REFINEMENT, FIRST = "recon.voxels.refinement.", "recon.calibration.first."
WITHOUT = {
    "nothing": {},
    "the blur": {"recon.splat.as_stated": lambda found, _: replace(found, blur_mm=0), "recon.splat.BLUR_UNTIL": 0},
    "the search for the blur": {"recon.splat.BLUR_UNTIL": 0},
    "the scintillator's response": {FIRST + "USUAL_SCINTILLATOR_MM": 0},
    "the consistency tests": {"recon.splat.MOST_ROUNDS": 0},
    "2 x 2 rays on metal": {"operators.forward.COARSE_PIXEL": float("inf")},
    "the stronger first prior": {REFINEMENT + "ANNEALING": 0},
    "the pull to zero in air": {REFINEMENT + "AIR": 0},
    "rehardening": {REFINEMENT + "REHARDEN_BY": 0},
    "edge averaging": {REFINEMENT + "sharpness": lambda *_: 0},
    "the blend with the Gaussians": {REFINEMENT + "gaussians_share": lambda *_: 0},
}

simulations = {
    name: SCENES[name].simulate() for name in sys.argv[1:] or ("cable", "cylinder_block", "pulley", "bracket")
}
print(f"| Without | {' | '.join(f'`{name}`' for name in simulations)} |\n|---|" + "---|" * len(simulations))
for label, changes in WITHOUT.items():
    with ExitStack() as patches:
        for place, value in changes.items():
            patches.enter_context(patch(f"cbct_splat.{place}", value))
        cells = [psnr_and_near_hu(cs.reconstruct(each.scan).volume, each) for each in simulations.values()]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)
