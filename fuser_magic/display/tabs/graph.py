"""The Graph tab: a drawing, what there is to say about each thing in it, and the source that they point into."""

from __future__ import annotations

from typing import Any

from fuser_magic.report import figures
from fuser_magic.report.diagram import WHOLE_LINE, Box, Cluster
from fuser_magic.report.records import Source
from fuser_magic.report.report import Report


def overview(report: Report) -> dict[str, Any]:
    sources = [_excerpt(source, lines) for source, lines in _sources(report).items()]
    first = drawing(report, report.collapsed_at_first)
    return {"sources": sources, "drawing": first, "remarks": report.remarks_on_uncompiled()}


def drawing(report: Report, collapsed: list[str]) -> dict[str, Any]:
    diagram, numbers = report.diagram, {source: number for number, source in enumerate(_sources(report))}
    boxes = [box for box in diagram.boxes if not (box.cluster and box.cluster.id in collapsed)]
    svg = report.overview if collapsed == report.collapsed_at_first else report.to_svg(collapsed)
    items = [{**_cluster(cluster), "source": numbers[cluster.source]} for cluster in diagram.clusters]
    items += [{**_box(box), "source": numbers[box.source]} for box in boxes if f'data-id="{box.id}"' in svg]
    return {"svg": svg if diagram.boxes else "", "collapsed": collapsed, "items": items}


def _sources(report: Report) -> dict[Source, set[int]]:
    found: dict[Source, set[int]] = {}
    for box in report.diagram.boxes:
        found.setdefault(box.source, set()).update({box.origin.line, box.origin.end_line} - {0})
    return found


def _excerpt(source: Source, used: set[int]) -> dict[str, Any]:
    """All of a cell, but of a function's file only the lines in question."""
    first, last = (min(used, default=1), max(used, default=0)) if source.function else (1, len(source.lines))
    lines = [line.rstrip("\n") for line in source.lines[first - 1 : last]]
    if first == 1 and lines and lines[0].startswith("# %%fuse"):
        lines[0] = lines[0].removeprefix("# ")
    return {"function": source.function, "first": first, "lines": lines}


def _box(box: Box) -> dict[str, Any]:
    line, column, end_line, end_column = box.origin[:4]
    span = [line, _letters(box.source, line, column), end_line, _letters(box.source, end_line, end_column)]
    return {
        "id": box.id,
        "kind": box.storage,
        "title": box.title,
        "type": box.type,
        "explanation": box.explanation,
        "advice": box.advice,
        "spans": [span] if end_line else [[line, 0, line, WHOLE_LINE]] if line else [],
    }


def _cluster(cluster: Cluster) -> dict[str, Any]:
    does = f"The {cluster.kernel.scheduler} scheduler makes its loops, and it stores {cluster.stores}."
    return {
        "id": cluster.id,
        "kind": "kernel",
        "title": cluster.kernel.name,
        "type": cluster.place,
        "explanation": f"{does} It is separate because {cluster.reason}." if cluster.reason else does,
        "advice": cluster.advice and f"To avoid that, {cluster.advice}.",
        "spans": [[run[0], 0, run[-1], WHOLE_LINE] for run in figures.runs(cluster.lines)],
    }


def _letters(source: Source, line: int, column: int) -> int:
    """Python counts columns in UTF-8 bytes, and the front end in letters."""
    text = source.lines[line - 1] if 0 < line <= len(source.lines) else ""
    return len(text.encode(errors="replace")[:column].decode(errors="ignore"))
