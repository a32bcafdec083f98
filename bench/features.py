"""Times every feature besides the fit, through Python and the command line: python bench/features.py [SIZE ...]

SIZE is the side of the volume. The scan has twice as many pixels a side, and is written as 16-bit TIFFs too.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile

import cbct_splat as cs
from cbct_splat.io.report import thinned, write_report
from cbct_splat.io.viewers import WRITERS
from cbct_splat.preprocess import prepare


def command(*arguments: object) -> Callable[[], object]:
    line = [sys.executable, "-m", "cbct_splat", *map(str, arguments)]
    return lambda: subprocess.run(line, check=True, capture_output=True)


def write_tiffs(scan: cs.Scan, folder: Path) -> None:
    folder.mkdir()
    for view, image in enumerate(scan.projections):
        tifffile.imwrite(folder / f"view{view:04}.tif", (5e4 * np.exp(-image)).astype(np.uint16))
    np.savetxt(folder / "vectors.txt", scan.geometry.vectors)
    (folder / "scan.toml").write_text(
        '[images]\nprojections = "*.tif"\nvalues = "intensity"\n[geometry]\nvectors = "vectors.txt"\n'
        f"[beam]\nkvp = 90\nfilters_mm = {{ Al = 0.5 }}\n[grid]\nshape = {list(scan.grid.shape)}\n"
        f"voxel_mm = {scan.grid.voxel_mm}\n"
    )


def features(size: int, work: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    made = {}
    yield "simulate", lambda: made.update(simulation=cs.simulate("teeth", size))
    scan, file, folder = made["simulation"].scan, work / "scan.npz", work / "tiffs"
    write_tiffs(scan, folder)
    yield "write_scan", lambda: cs.write_scan(file, made["simulation"])
    yield "read_scan, .npz", lambda: cs.read_scan(file)
    yield "read_scan, TIFF folder", lambda: cs.read_scan(folder)
    yield "read_scan, TIFF folder, binned 2", lambda: cs.read_scan(folder, 2)
    yield "prepare, nothing to mend", lambda: prepare(scan)
    gains = np.random.default_rng(0).normal(0.05, 0.01, scan.geometry.detector_shape).astype(np.float32)
    yield "prepare, rings and air", lambda: prepare(replace(scan, projections=scan.projections + gains))
    for method in ("fdk", "li", "nmar"):
        yield method, lambda method=method: cs.reconstruct(scan, method=method)
    binned = cs.Settings.preset("fast", fit_binning=max(size // 64, 2))
    yield "splat, fast, streamed", lambda: made.update(result=cs.reconstruct(scan, settings=binned))
    result = made["result"]
    yield "score", lambda: cs.score(result.volume, made["simulation"])
    yield "attenuation(70)", lambda: result.attenuation(70)
    yield "material()", result.material
    yield "project, 8 views", lambda: result.project(scan.geometry[:8])
    yield "save", lambda: result.save(work / "saved")
    yield "load", lambda: cs.load(work / "saved")
    for name, (target, write) in WRITERS.items():
        yield f"write {name}", lambda target=target, write=write: write(result, work / target)
    shown = thinned(result)
    yield "write report", lambda: write_report(result, shown, scan, shown.volume, work / "report.html")
    yield "cbct-splat --help", command("--help")
    yield "cbct-splat info, TIFF folder", command("info", folder)
    yield "cbct-splat reconstruct, fdk", command("reconstruct", folder, "-o", work / "fdk", "--method", "fdk")
    quick = "--preset", "fast", "--fit-bin", binned.fit_binning
    yield "cbct-splat reconstruct, fast, streamed", command("reconstruct", file, "-o", work / "one", *quick)
    yield "cbct-splat batch, the same", command("batch", file, "-o", work / "many", *quick)


def main(sizes: list[int]) -> None:
    rows: dict[str, list[float]] = {}
    for size in (16, *sizes):  # the first run loads libraries and kernels
        with tempfile.TemporaryDirectory() as work:
            for name, run in features(size, Path(work)):
                start = time.perf_counter()
                run()
                rows.setdefault(name, []).append(time.perf_counter() - start)
    print("| Seconds |", " | ".join(f"{size}³" for size in sizes), "|\n|---|" + "---|" * len(sizes))
    for name, (_, *seconds) in rows.items():
        print(f"| {name} |", " | ".join(f"{each:.2g}" if each < 10 else f"{each:.0f}" for each in seconds), "|")


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [48, 224])
