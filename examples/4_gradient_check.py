"""Check every kernel and gradient of the fastest back end here against the float64 reference."""

import cbct_splat as cs
from cbct_splat.checks import compare_backends

backend = cs.get_backend("auto")
for row in compare_backends(backend, cs.get_backend("reference")):
    print(f"{backend.name} {row.kernel:18} {row.error:.1e}  {'ok' if row.passed else 'FAILED'}")
