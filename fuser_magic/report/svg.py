"""Lays a graph out as SVG, with the Graphviz library that the pygraphviz wheel carries."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

import graphviz
import pygraphviz


class Digraph(graphviz.Digraph):  # type: ignore[misc]
    """Shows in a notebook where Graphviz's own programs are not installed."""

    def _repr_image_svg_xml(self) -> str:
        return lay_out(self)


def lay_out(dot: graphviz.Digraph) -> str:
    """An `<svg>` element whose text takes the colour of the page around it."""
    with _without_stderr():
        svg: str = pygraphviz.AGraph(string=dot.source).draw(format="svg", prog="dot").decode()
    svg = re.sub(r"<!--.*?-->\n|<title>.*?</title>\n", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r'<g id="(?:edge|node|graph)\d+"', "<g", svg)
    svg = svg.replace('<g id="', '<g data-id="')  # a page holds many reports, and ids would clash
    svg = re.sub(r'(width|height)="(\d+)pt"', r'\1="\2"', svg, count=2)
    return svg.replace("<svg ", '<svg role="img" aria-label="Fusion graph" fill="currentColor" ', 1)


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """The wheel's Fontconfig complains there about settings of the system's that are newer than it is."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:  # a process may have no stderr
            undo.callback(os.close, saved := os.dup(2))
            undo.callback(os.dup2, saved, 2)
            os.dup2(nowhere.fileno(), 2)
        yield
