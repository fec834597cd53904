"""Decides how the Hopper kernel's thread blocks divide the heads and the selected rows."""

import math
from collections.abc import Mapping
from typing import NamedTuple

_NARROW_HEADS, _WIDE_HEADS = 16, 64

# Microseconds, fitted to an H100's times for 1 to 132 sequences, 16 to 128 heads and every plan.
_NARROW_TILE, _WIDE_TILE = 1.02, 1.34
_WIDE_START = 1.0
_LATER_WAVE = 3.0
_TILE_FROM_MEMORY = 0.025
_HEAD_SENT = 0.037  # From one block to another of its cluster.
_HEAD_OF_ANY_BLOCK = 0.0007
_SECOND_KERNEL, _SECOND_KERNEL_PART, _SECOND_KERNEL_ROW = 1.8, 0.1, 0.0012
# Clusters of five to seven load the chip's partitions unevenly once there are many of them.
_UNEVEN_CLUSTERS, _MANY_CLUSTERS = 1.0, 12


class Plan(NamedTuple):
    """`cluster` splits merge in shared memory; a second kernel merges several `clusters`."""

    cluster: int
    clusters: int
    heads: int = _WIDE_HEADS  # Of a thread block.


def quickest(
    resident: Mapping[int, int], selections: int, group: int, tiles: int, max_split_tiles: int
) -> Plan:
    """Plans `selections` of `tiles` tiles, each read by `group` query heads.

    `resident` says how many clusters of each size the device runs at once.
    """

    def units(heads: int) -> int:
        return selections * math.ceil(group / heads)

    def microseconds(plan: Plan) -> float:
        cluster, clusters, heads = plan
        is_wide, launched = heads > _NARROW_HEADS, units(heads) * clusters
        waves = math.ceil(launched / resident[cluster])
        block = math.ceil(tiles / (cluster * clusters)) * (_WIDE_TILE if is_wide else _NARROW_TILE)
        computing = waves * block + (waves - 1) * _LATER_WAVE
        reading = selections * tiles * _TILE_FROM_MEMORY
        merging = _SECOND_KERNEL + clusters * _SECOND_KERNEL_PART
        return (
            math.cbrt(computing**3 + reading**3)  # They overlap, but not perfectly.
            + is_wide * _WIDE_START
            + waves * heads * (1 - 1 / cluster) * _HEAD_SENT
            + launched * cluster * heads * _HEAD_OF_ANY_BLOCK
            + (clusters > 1) * (merging + launched * heads * _SECOND_KERNEL_ROW)
            + (4 < cluster < 8 and launched > _MANY_CLUSTERS) * _UNEVEN_CLUSTERS
        )

    plans = []
    for heads in sorted({min(group, most) for most in (_NARROW_HEADS, 32, _WIDE_HEADS)}):
        for cluster, at_once in resident.items():
            fewest = math.ceil(tiles / max_split_tiles / cluster)
            counts = range(fewest, fewest + at_once // units(heads) + 1)
            plans += [Plan(cluster, clusters, heads) for clusters in counts]
    return min(plans, key=microseconds)
