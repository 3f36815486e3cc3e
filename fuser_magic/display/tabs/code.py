"""The Code tab: a kernel at each stage of compilation, highlighted."""

from __future__ import annotations

from html import escape

import pygments
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from fuser_magic.loops.printer import print_kernel
from fuser_magic.report.records import LoopRun
from fuser_magic.report.report import Report

_LEXERS = {"cpu": {"source": "llvm", "assembly": "gas"}, "cuda": {"source": "cuda", "assembly": "gas"}}
_MOST_HIGHLIGHTED = 200_000  # letters; a longer listing would keep the kernel busy for seconds


def listing(report: Report, kernel: int, form: str) -> str:
    """`form` is "loops", "source" or "assembly". Compiled loops are numbered last, and have no "loops" form."""
    if kernel >= len(report.kernels):
        run = report.loops[kernel - len(report.kernels)].run
        return highlighted(_assembly(run) if form == "assembly" else run.code, _LEXERS["cpu"][form])
    planned = report.kernels[kernel].planned
    if form == "loops":
        return highlighted(print_kernel(planned.kernel))
    lexer = _LEXERS[planned.device][form]
    return highlighted(planned.source() if form == "source" else planned.assembly(), lexer)


def _assembly(run: LoopRun) -> str:
    from fuser_magic.backends.cpu import jit, target  # LLVM is slow to import, and a GPU's report needs none

    return jit.assembly(run.code, target.host(), converts_ifs=run.converts_ifs)


def highlighted(text: str, language: str = "python") -> str:
    """HTML, with Pygments's short class names."""
    head, tail = text[:_MOST_HIGHLIGHTED], text[_MOST_HIGHLIGHTED:]
    lexer = get_lexer_by_name(language, ensurenl=False, stripnl=False)
    return str(pygments.highlight(head, lexer, HtmlFormatter(nowrap=True, classprefix="fm-"))) + escape(tail)
