"""A report as plain text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fuser_magic.report import summary

if TYPE_CHECKING:
    from fuser_magic.report.report import Report


def one_line(report: Report) -> str:
    return "fuse: " + ", ".join(summary.headline(report))


def whole(report: Report) -> str:
    facts = summary.facts(report)
    width = max((len(label) for label, _ in facts), default=0)
    paragraphs = [
        *(list(_aligned(table)) for table in summary.tables(report)),
        summary.remarks(report),
        [f"{label:<{width}}  {value}" for label, value in facts],
    ]
    indented = ("\n".join(f"  {line}".rstrip() for line in lines) for lines in paragraphs if lines)
    return "\n\n".join([one_line(report), *indented])


def _aligned(table: summary.Table) -> Iterator[str]:
    rows = [table.headings, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    # A reason can be longer than the terminal is wide, so it goes last, where it pushes nothing aside.
    order = sorted(range(len(widths)), key=lambda column: table.headings[column] == "Reason")
    for row in rows:
        yield "  ".join((str.ljust if c < summary.FIRST_NUMBER else str.rjust)(row[c], widths[c]) for c in order)
    if table.omitted:
        yield f"and {table.omitted:,} more"
