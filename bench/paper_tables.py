"""The paper's three tables on the built-in phantoms, as PSNR / SSIM: python bench/paper_tables.py [SIZE]"""

import sys
from dataclasses import replace

import cbct_splat as cs

size = int(sys.argv[1]) if sys.argv[1:] else 64
simulations = {name: cs.simulate(name, size) for name in ("lung", "teeth", "broccoli")}


def table(title, rows):
    print(f"\n| {title} | {' | '.join(simulations)} |\n|---|---|---|---|")
    for label, options in rows.items():
        scores = (cs.score(cs.reconstruct(each.scan, **options).volume, each) for each in simulations.values())
        print(
            f"| {label} | " + " | ".join(f"{score['psnr']:.2f} / {score['ssim']:.3f}" for score in scores) + " |",
            flush=True,
        )


# The paper's counts are for size 256. These have the same share of the voxels, and visit each view as often.
share = (size / 256) ** 3
paper = cs.Settings.paper(
    gaussians=max(round(50_000 * share), 100),
    final_gaussians=max(round(500_000 * share), 200),
    steps=20_000 * size // 256,
    densify_every=200 * size // 256,
)
defaults = cs.Settings()
own_fit = replace(defaults, material="tied", ray_weights=False, sharpness=0, detail_passes=0)
ablation = {
    "monochromatic": replace(paper, energies=1, tv_weight=0),
    "+ polychromatic": replace(paper, tv_weight=0),
    "+ TV (the paper's model)": paper,
    "+ material tied to attenuation": replace(paper, material="tied"),
    "+ Gauss lines, coarse to fine, fewer steps, no SSIM or TV": own_fit,
    "+ ray weights and the loss on differences": replace(defaults, material="tied", detail_passes=0),
    "+ fitted knots": replace(defaults, detail_passes=0),
    "+ voxel refinement (the default)": defaults,
}
methods = {name.upper(): {"method": name} for name in ("fdk", "li", "nmar")}
methods |= {"FDK, Hann window": {"method": "fdk", "window": "hann"}}
table("Method", methods | {f"splat, {name}": {"preset": name} for name in ("fast", "default", "best")})
table("Ablation", {label: {"settings": settings} for label, settings in ablation.items()})
table(
    "Uniform energies",
    {count: {"settings": cs.Settings(energies=count, uniform_energies=True)} for count in (7, 15, 31, 63)},
)
