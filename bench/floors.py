"""Each kernel's time beside its floor, from its operations and bytes: python bench/floors.py [cpu|cuda] [SIZE]

The machine's limits are measured: a large float32 matrix product, and a copy that is larger than the caches.
"""

import sys
import timeit

import numpy as np
from workload import kernels

import cbct_splat as cs

backend = cs.get_backend(sys.argv[1] if sys.argv[1:] else "auto")
xp, size = backend.xp, int((sys.argv[2:] or [256])[0])


def seconds(call):
    calls = 20 if backend.name == "cuda" else 1  # so that waiting for the card counts for little

    def finished():
        for _ in range(calls):
            call()
        if backend.name == "cuda":
            xp.cuda.Device().synchronize()

    return min(timeit.repeat(finished, number=1, repeat=5)) / calls


times = {
    name: (kernel, seconds(kernel.call)) for name, kernel in kernels(backend, size, 100_000 * size**2 // 256**2).items()
}
square, long = xp.ones((4096, 4096), np.float32), xp.ones((2, 2**27), np.float32)
flops = 2 * 4096**3 / seconds(lambda: square @ square)
bandwidth = long.nbytes / seconds(lambda: xp.copyto(long[0], long[1]))
print(f"{backend.name}: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s\n")
print("| Kernel | ms | Floor, ms | Bound by | Times the floor |\n|---|---|---|---|---|")
for name, (kernel, took) in times.items():
    floor, bound = max((kernel.operations / flops, "operations"), (kernel.bytes / bandwidth, "bytes"))
    print(f"| `{name}` | {took * 1e3:.3g} | {floor * 1e3:.3g} | {bound} | {took / floor:.1f} |")
