"""A report as HTML that needs no script, no style sheet and no kernel."""

from __future__ import annotations

import re
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

from fuser_magic.report import summary

if TYPE_CHECKING:
    from fuser_magic.report.report import Report

_TABLE = '<table style="margin:.6em 0;border-collapse:collapse;width:auto">'


def one_line(report: Report) -> str:
    first, *rest = map(escape, summary.headline(report))
    return " &middot; ".join([f"<b>{first}</b>", *rest])


def whole(report: Report, svg: str) -> str:
    facts = "".join(_row("td", fact) for fact in summary.facts(report))
    parts = [
        f'<summary style="cursor:pointer">{one_line(report)}</summary>',
        *map(_table, summary.tables(report)),
        *(f"<p>{_prose(remark)}</p>" for remark in summary.remarks(report)),
        f"{_TABLE}{facts}</table>" if facts else "",
        f'<div style="overflow:auto;max-height:40em">{svg}</div>' if svg else "",
    ]
    # The classes keep MathJax from reading the user's dollar signs and backslashes as formulas.
    return f'<details class="fuser-report tex2jax_ignore mathjax_ignore" open>{"".join(parts)}</details>'


def _table(table: summary.Table) -> str:
    more = f"<p>and {table.omitted:,} more</p>" if table.omitted else ""
    body = "".join(_row("td", row) for row in table.rows)
    return f"{_TABLE}<thead>{_row('th', table.headings)}</thead><tbody>{body}</tbody></table>{more}"


def _row(tag: str, cells: Iterable[str]) -> str:
    def cell(column: int, text: str) -> str:
        side = "left" if column < summary.FIRST_NUMBER else "right"
        return f'<{tag} style="text-align:{side};padding:.25em .7em">{_prose(text)}</{tag}>'

    return f"<tr>{''.join(cell(*each) for each in enumerate(cells))}</tr>"


def _prose(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))
