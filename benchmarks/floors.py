"""The least time that kernels could take: their bytes over the bandwidth, or their instructions over the peak."""

import functools
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fuser_magic.fusion.costs import cost_of
from fuser_magic.runtime.threads import default_threads


def work_of(report):
    """Bytes moved, and bytes that pass through vector instructions, by the compiler's own count for each primitive."""
    moved = computed = 0
    for launched in report.record.launched:
        for planned, (launches, _) in zip(launched.program.kernels, launched.tallies):
            moved += launches * planned.bytes
            for node in planned.group.nodes:
                width = max(part.dtype.itemsize for part in (node, *node.operands))
                computed += launches * cost_of(node) * int(np.prod(node.space)) * width
    return moved, computed


@functools.cache
def bandwidth(size):
    """Bytes read and written in a second, by all threads copying within `size` bytes that are already mapped."""
    threads = default_threads()
    pairs = np.ones((threads, 2, max(size // (2 * threads), 1 << 16)), np.uint8)
    copies = max(1, (1 << 28) // pairs.size)

    def copy(pair):
        for _ in range(copies):
            np.copyto(*pair)

    with ThreadPoolExecutor(threads) as pool:
        return copies * pairs.size / min(timeit.repeat(lambda: list(pool.map(copy, pairs)), number=1, repeat=7))


@functools.cache
def peak():
    """Bytes through vector instructions in a second, as BLAS reaches on a large product."""
    square = np.ones((1500, 1500))
    return 8 * len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=5))


def floor_seconds(moved, computed, launches):
    working_set = 1 << (moved // launches).bit_length()
    return max(moved / bandwidth(working_set), computed / peak())
