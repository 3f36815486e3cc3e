"""The Timing tab."""

from __future__ import annotations

import functools
from typing import Any

from fuser_magic.display.tabs import scratch
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import FLOAT32, Graph, Input, Origin, Output
from fuser_magic.program.kernels import KernelOptions
from fuser_magic.report import figures, summary
from fuser_magic.report.report import Report

_COPIED_BYTES = 1 << 27  # more than most caches hold


def overview(report: Report) -> dict[str, Any]:
    rows = [
        {"cells": summary.kernel_row(k), "seconds": k.seconds, "bytes": k.bytes, "device": k.planned.device}
        for k in report.kernels
    ]
    rows += [
        {"cells": summary.loop_row(k), "seconds": k.run.seconds, "bytes": 0, "device": "cpu"} for k in report.loops
    ]
    kernels, unfused = rows[: summary.MOST_ROWS], report.record.unfused[: summary.MOST_ROWS]
    comparison = report.comparison
    return {
        "kernels": kernels,
        "unfused": [{"cells": summary.unfused_row(each), "seconds": each.seconds} for each in unfused],
        "omitted": len(rows) + len(report.record.unfused) - len(kernels) - len(unfused),
        "phases": [
            {"name": name, "seconds": seconds, "text": figures.duration(seconds)}
            for name, seconds in report.phases().items()
            if seconds
        ],
        "comparison": comparison.rows(report.baseline) if comparison else [],
        "remarks": (comparison.remarks() if comparison else []) + report.remarks_on_loops(),
    }


def bandwidth(_: Report, device: str) -> float:
    """The bytes that a copying kernel reads and writes in a second."""
    return _copy_bandwidth(device)


@functools.cache
def _copy_bandwidth(device: str) -> float:
    original = Input((_COPIED_BYTES // FLOAT32.itemsize,), FLOAT32, (), Origin(), (1,))
    graph = Graph((original,), (), (Output(GraphBuilder().distinct_copy(original), (1,)),))
    return 2 * _COPIED_BYTES / scratch.time_each(graph, [KernelOptions(device)], budget=0.1)[0]
