"""Pruning the lightest Gaussians and splitting the most strained."""

from __future__ import annotations

from cbct_splat.arrays import Array, namespace

SHIFT = 0.6  # how far each half moves, in widths


def densify(table: Array, strain: Array, prune: int, split: int) -> tuple[Array, Array]:
    """Drop the `prune` lightest Gaussians, and halve the `split` with the largest `strain`.

    Returns the new table, sorted by height for the caches' sake, and the old column that each new one comes from.
    """
    xp = namespace(table)
    kept = xp.argsort(table[9])[prune:]
    kept = kept[xp.argsort(-strain[kept])]
    parents, others = kept[:split], kept[split:]
    table = xp.concatenate([*_halves(table[:, parents]), table[:, others]], axis=1)
    order = xp.argsort(table[2])
    return xp.ascontiguousarray(table[:, order]), xp.concatenate([parents, parents, others])[order]


def _halves(table: Array) -> tuple[Array, Array]:
    """Two Gaussians, apart along the longest axis, with the mass, mean and covariance of their parent."""
    xp = namespace(table)
    a, b, c, d, e, f = table[3:9]
    p, q, r = a, b + c, d + e + f
    for _ in range(5):  # the power method: (p, q, r) is the axis, and the unit vector (x, y, z) its whitened twin
        x, y, z = a * p + b * q + d * r, c * q + e * r, f * r
        length = xp.sqrt(x * x + y * y + z * z)
        x, y, z = SHIFT * x / length, SHIFT * y / length, SHIFT * z / length
        p, q, r = a * x, b * x + c * y, d * x + e * y + f * z
    # The new factor is L K, where K K^T = I - v v^T.
    left = (1 - x * x, 1 - x * x - y * y, 1 - SHIFT**2)
    k00, k11, k22 = xp.sqrt(left[0]), xp.sqrt(left[1] / left[0]), xp.sqrt(left[2] / left[1])
    k10, k20, k21 = -x * y / k00, -x * z / k00, -y * z / xp.sqrt(left[0] * left[1])
    factor = xp.stack([a * k00, b * k00 + c * k10, c * k11, d * k00 + e * k10 + f * k20, e * k11 + f * k21, f * k22])
    first, second = (
        xp.concatenate([table[:3] + side * xp.stack([p, q, r]), factor, table[9:] / 2]) for side in (1, -1)
    )
    return first, second
