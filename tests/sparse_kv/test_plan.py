"""The Hopper kernel's plans, for an H100's cluster counts."""

import itertools

from moekit.kernels.sparse_kv.hopper._plan import quickest

H100 = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}


def test_no_split_is_longer_than_the_kernel_can_list():
    sizes = itertools.product([1, 7, 500], [1, 16, 72, 128], [1, 16, 129, 5000], [16, 128])
    for selections, group, tiles, most in sizes:
        cluster, clusters, heads = quickest(H100, selections, group, tiles, most)
        assert cluster * clusters * most >= tiles
        assert 1 <= heads <= min(group, 64)


def test_one_long_selection_fills_the_chip_and_a_large_batch_is_not_split():
    cluster, clusters, _ = quickest(H100, 1, 16, 1024, 128)
    assert 132 / 2 < cluster * clusters <= 132
    assert quickest(H100, 1320, 128, 16, 128) == (1, 1, 64)
