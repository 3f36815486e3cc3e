"""The Timing tab."""

from __future__ import annotations

import functools
import timeit
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fuser_magic.report import figures, summary
from fuser_magic.report.report import Report
from fuser_magic.runtime.threads import default_threads

_COPIED_BYTES = 1 << 27  # more than most caches hold


def overview(report: Report) -> dict[str, Any]:
    kernels, unfused = report.kernels[: summary.MOST_ROWS], report.record.unfused[: summary.MOST_ROWS]
    comparison = report.comparison
    return {
        "kernels": [
            {"cells": summary.kernel_row(k), "seconds": k.seconds, "bytes": k.bytes, "device": k.planned.device}
            for k in kernels
        ],
        "unfused": [{"cells": summary.unfused_row(each), "seconds": each.seconds} for each in unfused],
        "omitted": len(report.kernels) + len(report.record.unfused) - len(kernels) - len(unfused),
        "phases": [
            {"name": name, "seconds": seconds, "text": figures.duration(seconds)}
            for name, seconds in summary.phases(report).items()
            if seconds
        ],
        "comparison": comparison.rows(report.baseline) if comparison else [],
    }


def bandwidth(_: Report) -> float:
    """Bytes read and written in a second when all threads copy memory."""
    return _copy_bandwidth(default_threads())


@functools.cache
def _copy_bandwidth(threads: int) -> float:
    targets, sources = (np.array_split(np.ones(_COPIED_BYTES, np.uint8), threads) for _ in range(2))
    with ThreadPoolExecutor(threads) as pool:
        seconds = timeit.repeat(lambda: list(pool.map(np.copyto, targets, sources)), repeat=5, number=1)
    return 2 * _COPIED_BYTES / min(seconds)
