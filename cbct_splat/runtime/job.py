"""One reconstruction from end to end: plan, prepare, fit, and stream what does not fit in memory."""

from __future__ import annotations

import copy
import hashlib
import math
import shutil
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from cbct_splat import __version__
from cbct_splat.arrays import require_finite, to_host
from cbct_splat.backends.protocol import Backend
from cbct_splat.disk.array import DiskArray
from cbct_splat.disk.checkpoint import Checkpoint
from cbct_splat.disk.views import StoredViews
from cbct_splat.geometry.grid import Grid
from cbct_splat.geometry.orbit import Orbit
from cbct_splat.io.result_folder import load
from cbct_splat.io.scan_name import without_folders
from cbct_splat.memory import HELD_SHARE
from cbct_splat.messages import collected
from cbct_splat.physics.materials import Material
from cbct_splat.preprocess import prepare
from cbct_splat.recon.analytic.fdk import Filtering, fdk_volume, named_window
from cbct_splat.recon.analytic.inpainting import inpainted_volume
from cbct_splat.recon.analytic.medium import bulk_medium
from cbct_splat.recon.splat import Splat
from cbct_splat.recon.voxels.full_resolution import FullResolutionPass
from cbct_splat.result import Result
from cbct_splat.runtime.plan import Plan, plan
from cbct_splat.runtime.stream import Source, Stream, binned_in_memory
from cbct_splat.scanner.calibration import Calibration
from cbct_splat.scanner.scan import Scan, batches
from cbct_splat.settings import Preparation, Settings

BAR = "Reconstructing {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
POOL_SHARE = 0.9  # of `memory_gb` on a card: the driver takes some too
STREAMED_FIT_SHARE = 0.3  # of the time, for the progress bar


@dataclass(frozen=True)
class Job:
    """The checked arguments of `reconstruct`. Calibration starts from `beam`, and keeps it if it is known."""

    scan: Scan
    grid: Grid
    method: str
    settings: Settings
    named: Sequence[Material]
    energy_kev: float | None
    window: str
    preparation: Preparation
    beam: Calibration | None
    beam_is_known: bool
    backend: Backend

    def run(self, memory_gb: float | None, folder: Path | None, progress: bool | None) -> Result:
        start, key = time.perf_counter(), self._key() if folder else "job"
        earlier = [int(each.suffix[1:]) for each in folder.glob(f"{key}-*[0-9]")] if folder else []
        how = plan(self.scan, self.grid, self.method, self.settings, memory_gb, self.backend, earlier)
        with ExitStack() as stack:
            warnings = stack.enter_context(collected(self.scan.warnings))
            Orbit.of(self.scan.geometry).warn_if_unmeasured()
            own = Path(tempfile.mkdtemp(prefix="cbct-splat-")) if how.uses_files and not folder else None
            if own:
                stack.callback(shutil.rmtree, own, ignore_errors=True)  # on POSIX a mapped volume outlives its name
            parent = folder or own
            checkpoint = Checkpoint(parent and parent / f"{key}-{how.every}.{how.coarsening}", warnings)
            shown = progress if self.method == "splat" or how.streamed else False
            bar = tqdm(total=1.0, bar_format=BAR, disable=None if shown is None else not shown, mininterval=0.5)
            stack.enter_context(bar)
            stack.enter_context(threadpool_limits(1, "blas"))  # its idle threads spin, and take cores from the kernels
            if memory_gb:
                stack.enter_context(self.backend.limited(POOL_SHARE * 1e9 * memory_gb))
            backend = copy.copy(self.backend)
            backend.batch_pixels = how.batch_pixels
            result = replace(self, backend=backend)._result(
                how, checkpoint, lambda done: bar.update(max(done - bar.n, 0))
            )
        if own:
            weakref.finalize(result.volume, shutil.rmtree, own, ignore_errors=True)
        seconds = time.perf_counter() - start
        result.info.update(method=self.method, backend=self.backend.name, seconds=seconds, version=__version__)
        return replace(result, info=without_folders(result.info | {"warnings": warnings}))

    def _key(self) -> str:
        """The same for two jobs only if they have the same result."""
        scan, beam, data = self.scan, self.beam, 0
        for views in () if scan.is_stored else batches(scan.geometry):
            data = zlib.crc32(np.ascontiguousarray(to_host(scan.projections[views])).data, data)
        parts = [__version__, self.grid, self.method, self.settings, self.named, self.window, self.preparation]
        parts += [
            scan.detector,
            self.beam_is_known,
            self.backend.name,
            scan.projections.shape,
            scan.geometry.vectors.tobytes(),
        ]
        parts += [(scan.projections.stamp, scan.projections[0].tobytes()) if scan.is_stored else data]
        if beam:
            parts += [
                beam.spectrum.weights.tobytes(),
                beam.energy_kev,
                beam.numbers(),
                beam.blind,
                beam.stated.has_response,
            ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def _result(self, how: Plan, checkpoint: Checkpoint, progress: Callable[[float], object]) -> Result:
        backend, scan = self.backend, self.scan
        if how.uses_files:
            pixels, voxels = scan.projections.size / how.matching**2, math.prod(self.grid.shape)
            checkpoint.require_space(4 * (voxels + max(pixels, voxels) + pixels / how.coarsening**2 / how.every))
        if scan.is_stored:
            scan = scan.with_projections(replace(scan.projections, readers=how.readers))
        small = how.binning == 1 or (not scan.is_stored and how.holds(scan.projections.size))
        if how.on_card or (small and not how.streamed):
            scan = scan.with_projections(backend.resident(scan.projections))
        elif not scan.is_stored:  # so that no step copies it whole
            scan = scan.with_projections(replace(StoredViews.of(scan.projections, ""), readers=how.readers))
        load_binned = partial(binned_in_memory, checkpoint=checkpoint)
        scan, binned, found = prepare(
            scan, self.preparation, how.binning, how.every, load_binned, checkpoint, how.streamed
        )
        binned = binned.with_projections(backend.resident(binned.projections))
        fine = scan.binned(how.matching) if how.streamed else None
        del scan

        share = 1.0 if not fine else STREAMED_FIT_SHARE if self.method == "splat" else 0.0
        if saved := checkpoint.restore_folder("coarse"):
            result = load(saved)
        else:
            result = self._in_memory(binned, how, checkpoint, lambda done: progress(share * done))
            checkpoint.withdraw()
            require_finite(result.volume)
            if share == STREAMED_FIT_SHARE and checkpoint.folder:
                checkpoint.keep_folder("coarse", result.save)
        del binned
        if fine:
            result = self._streamed(result, fine, how, checkpoint, lambda done: progress(share + (1 - share) * done))
        elif self.energy_kev is not None:
            result = result.at_energy(self.energy_kev)
        result.info.update(preparation=found, scan=self.scan.notes, pixel_mm=self.scan.geometry.pitch_mm)
        return result

    def _filtering(self, scan: Scan) -> Filtering:
        medium = bulk_medium(scan, self.named, self.beam, self.backend)
        return Filtering(self.beam, self.backend, named_window(self.window), medium)

    def _in_memory(self, scan: Scan, how: Plan, checkpoint: Checkpoint, progress: Callable[[float], object]) -> Result:
        """The result, or if the job is streamed, what the stream starts from."""
        beam, backend, grid = self.beam, self.backend, self.grid
        if self.method == "splat" and beam:
            method = Splat(
                scan, grid.coarsened(how.coarsening), self.named, self.settings, backend, checkpoint, progress
            )
            result = method.run(beam, self.beam_is_known, whole_object=how.streamed)
            result.info.update(settings=asdict(self.settings), materials=[each.name for each in self.named])
            return result
        if how.streamed:
            volume = np.zeros((0, 0, 0))
        elif self.method != "fdk" and beam:
            volume = inpainted_volume(
                beam.applied_to(scan), grid, beam, backend, named_window(self.window), self.method == "nmar"
            )
        else:
            volume = fdk_volume(beam.applied_to(scan) if beam else scan, grid, backend, self._filtering(scan))
        energy, spectrum = (beam.energy_kev, beam.stated) if beam and not beam.blind else (None, None)
        volume = to_host(volume).astype(np.float32, copy=False)
        return Result(
            volume,
            grid,
            energy,
            spectrum,
            info={"window": self.window, "calibration": beam.summary() if beam else {}},
            calibration=beam,
        )

    def _streamed(
        self, coarse: Result, scan: Scan, how: Plan, checkpoint: Checkpoint, progress: Callable[[float], object]
    ) -> Result:
        scan = coarse.calibration.applied_to(scan) if coarse.calibration and not coarse.model else scan
        source: Source = (
            FullResolutionPass(coarse, scan, self.grid, self.settings.smoothing, self.backend)
            if coarse.model
            else self._filtering(scan)
        )
        spare = how.spare_bytes - 4 * 6 * coarse.volume.size  # the coarse volume, its channels and the metal's mask
        if how.on_card:
            spare = min(
                spare, 0.9 * self.backend.free_bytes() - 4 * scan.projections.size - 8 * math.prod(self.grid.shape)
            )
        stream = Stream(scan, self.grid, source, spare, self.backend, checkpoint, progress)
        kept = (coarse.volume, coarse.grid) if coarse.model else None
        coarse.info.update({"fit_binning": how.coarsening} if coarse.model else {})
        if how.on_card:
            result = replace(coarse, volume=to_host(stream.in_memory()), grid=self.grid, coarse=kept)
            return result if self.energy_kev is None else result.at_energy(self.energy_kev)
        path = stream.through_files()
        del source, stream
        held = 4 * math.prod(self.grid.shape) < HELD_SHARE * how.spare_bytes

        def opened(path: Path) -> np.ndarray:
            return np.load(path, mmap_mode=None if held else "r")

        result = replace(coarse, volume=opened(path), grid=self.grid, coarse=kept)
        if self.energy_kev is None:
            return result
        converted, start = DiskArray(path.with_name(f"at_{self.energy_kev}.npy"), self.grid.shape), 0
        for slab in result.slabs():
            converted.write(slab.attenuation(self.energy_kev), slice(start, start := start + len(slab.volume)))
        fitted = result.volume if result.model else None
        return replace(result, volume=opened(converted.path), energy_kev=float(self.energy_kev), fitted_volume=fitted)
