"""Derives the level tables of the int4 format, as listed in kernels/cpu_moe/int4_tables.cc.

The tables are part of the stored format, so this is a record of their origin, not a build step.
It alternates two steps on Gaussian groups: give each group its best table, then move each level
to the mean of the values that it codes.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

TABLES = 16
LEVELS = 16
GROUP = 32
ZERO_LEVEL = 32
STEPS_PER_LEVEL = 3
STEPS_PER_SIGMA = 30
GRID = np.arange(-128, 128)

Floats = NDArray[np.float64]


def sample_histograms(rng: np.random.Generator, groups: int) -> Floats:
    """Counts, for each group, how many of its weights fall on each int8 value."""
    # Rotation evens a row out only within a block, so groups differ a little in spread.
    spread = np.exp(rng.normal(0, 0.06, (groups, 1)))
    values = np.rint(rng.standard_normal((groups, GROUP)) * spread * STEPS_PER_SIGMA)
    counts = np.zeros((groups, GRID.size))
    np.add.at(counts, (np.arange(groups)[:, None], values.clip(-127, 127).astype(int) + 128), 1)
    return counts


def refine(tables: Floats, counts: Floats) -> tuple[Floats, float]:
    """Returns better tables, and the given ones' squared error over the weights' variance."""
    errors = (GRID[None, :, None] - tables[:, None, :]) ** 2
    costs = counts @ errors.min(axis=2).T
    mass = np.eye(TABLES)[costs.argmin(axis=1)].T @ counts
    codes = np.eye(LEVELS)[errors.argmin(axis=2)]
    weight = np.einsum("tg,tgl->tl", mass, codes)
    moment = np.einsum("tg,tgl->tl", mass * GRID, codes)
    moved = np.where(weight > 0, moment / np.maximum(weight, 1), tables)
    limit = ZERO_LEVEL * STEPS_PER_LEVEL
    error = costs.min(axis=1).sum() / (counts @ GRID**2).sum()
    return np.sort(moved.clip(-limit, limit - STEPS_PER_LEVEL), axis=1), float(error)


def snap(tables: Floats) -> Floats:
    return np.rint(tables / STEPS_PER_LEVEL) * STEPS_PER_LEVEL


def main() -> None:
    rng = np.random.default_rng(0)
    counts = sample_histograms(rng, 60_000)
    ramp = np.linspace(-1, 1, LEVELS)
    shape = (1.9 * ramp + 0.7 * ramp**3) * STEPS_PER_SIGMA
    tables = shape * rng.uniform(0.8, 1.15, (TABLES, 1)) + rng.normal(0, 5, (TABLES, 1))
    for _ in range(250):
        tables, _ = refine(tables, counts)
    # Snapping a few levels at a time lets the others adapt to them.
    order = rng.random(tables.shape)
    for share in np.linspace(0, 1, 80):
        tables = np.where(order <= share, snap(tables), tables)
        tables = np.where(order <= share, tables, refine(tables, counts)[0])
    tables = np.sort(tables, axis=1)
    for table in (tables / STEPS_PER_LEVEL + ZERO_LEVEL).astype(int):
        print("{" + ", ".join(map(str, table)) + "},")
    print(f"relative squared error: {refine(tables, sample_histograms(rng, 60_000))[1]:.5f}")


if __name__ == "__main__":
    main()
