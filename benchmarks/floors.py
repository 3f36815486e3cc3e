"""The least time that kernels could take: their bytes over the bandwidth, or their instructions over the peak."""

import functools
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fuser_magic.backends.cpu.threads import default_threads
from fuser_magic.fusion.costs import cost_of

IN_CACHE = 1 << 20  # bytes; less than this sets no floor


def work_of(report):
    """Bytes moved, and bytes that pass through vector instructions, by the compiler's own count for each primitive."""
    moved = computed = 0
    for launched in report.record.launched:
        for planned, (launches, _) in zip(launched.kernels, launched.counters):
            moved += launches * planned.bytes
            for node in planned.group.nodes:
                width = max(part.dtype.itemsize for part in (node, *node.operands))
                computed += launches * cost_of(node) * int(np.prod(node.space)) * width
    return moved, computed


@functools.cache
def bandwidth(size):
    """Bytes read and written in a second, by all threads updating `size` bytes in place, which beats a copy."""
    threads = default_threads()
    shares, rounds = np.ones((threads, size // (8 * threads)), np.uint64), max(1, (1 << 28) // size)

    def update(share):
        for _ in range(rounds):
            np.invert(share, out=share)

    with ThreadPoolExecutor(threads) as pool:
        return 2 * rounds * size / min(timeit.repeat(lambda: list(pool.map(update, shares)), number=1, repeat=7))


@functools.cache
def peak():
    """Bytes through vector instructions in a second, as BLAS reaches on a large product."""
    square = np.ones((1500, 1500))
    return 8 * len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=5))


def floor_seconds(moved, computed, launches):
    working_set = moved // (2 * launches)  # the least that it could be
    return max(moved / bandwidth(working_set) if working_set > IN_CACHE else 0, computed / peak())
