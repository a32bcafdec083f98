"""Check every kernel and gradient: the GPU against the CPU, or without a card the CPU against the float64 reference."""

import cbct_splat as cs
from cbct_splat.checks import compare_backends

tested = cs.get_backend("auto")
trusted = cs.get_backend("cpu" if tested.name == "cuda" else "reference")
print(f"Relative error of {tested.name} against {trusted.name}")
for row in compare_backends(tested, trusted):
    print(f"{row.kernel:18} {row.error:.1e}  {'ok' if row.passed else 'FAILED'}")
