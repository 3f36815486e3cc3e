"""A report as plain text, and as HTML that needs no script, style sheet or notebook kernel."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from html import escape

from fuser_magic.report.summary import FIRST_NUMBER, RunSummary, TextTable

_TABLE = '<table style="margin:.6em 0;border-collapse:collapse;width:auto">'


def text_line(summary: RunSummary) -> str:
    return "fuse: " + ", ".join(summary.headline())


def to_text(summary: RunSummary) -> str:
    facts = summary.facts()
    width = max((len(label) for label, _ in facts), default=0)
    paragraphs = [
        *(list(_aligned(table)) for table in summary.tables()),
        summary.remarks(),
        [f"{label:<{width}}  {value}" for label, value in facts],
    ]
    indented = ("\n".join(f"  {line}".rstrip() for line in lines) for lines in paragraphs if lines)
    return "\n\n".join([text_line(summary), *indented])


def _aligned(table: TextTable) -> Iterator[str]:
    rows = [table.headings, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    # A reason can be longer than the terminal is wide, so it goes last, where it pushes nothing aside.
    order = sorted(range(len(widths)), key=lambda column: table.headings[column] == "Reason")
    for row in rows:
        yield "  ".join((str.ljust if c < FIRST_NUMBER else str.rjust)(row[c], widths[c]) for c in order)
    if table.omitted:
        yield f"and {table.omitted:,} more"


def html_line(summary: RunSummary) -> str:
    first, *rest = map(escape, summary.headline())
    return " &middot; ".join([f"<b>{first}</b>", *rest])


def to_html(summary: RunSummary, svg: str) -> str:
    facts = "".join(_row("td", fact) for fact in summary.facts())
    parts = [
        f'<summary style="cursor:pointer">{html_line(summary)}</summary>',
        *map(_table, summary.tables()),
        *(f"<p>{_prose(remark)}</p>" for remark in summary.remarks()),
        f"{_TABLE}{facts}</table>" if facts else "",
        f'<div style="overflow:auto;max-height:40em">{svg}</div>' if svg else "",
    ]
    # The classes keep MathJax from reading the user's dollar signs and backslashes as formulas.
    return f'<details class="fuser-report tex2jax_ignore mathjax_ignore" open>{"".join(parts)}</details>'


def _table(table: TextTable) -> str:
    more = f"<p>and {table.omitted:,} more</p>" if table.omitted else ""
    body = "".join(_row("td", row) for row in table.rows)
    return f"{_TABLE}<thead>{_row('th', table.headings)}</thead><tbody>{body}</tbody></table>{more}"


def _row(tag: str, cells: Iterable[str]) -> str:
    def cell(column: int, text: str) -> str:
        side = "left" if column < FIRST_NUMBER else "right"
        return f'<{tag} style="text-align:{side};padding:.25em .7em">{_prose(text)}</{tag}>'

    return f"<tr>{''.join(cell(*each) for each in enumerate(cells))}</tr>"


def _prose(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))
