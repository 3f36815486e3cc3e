"""Picks out of `helpers.cuh` what a kernel calls, so that its source stands alone and stays short."""

from __future__ import annotations

import functools
import re
from pathlib import Path

_DEFINED = re.compile(r"__device__ inline \w+ (\w+)\(|struct (?:alignas.*\) )?(\w+) \{")


@functools.cache
def _paragraphs() -> dict[str, str]:
    """By the name that each defines. Each comes after those that it uses."""
    paragraphs = Path(__file__).with_suffix(".cuh").read_text(encoding="ascii").strip().split("\n\n")
    return {found[1] or found[2]: text for text in paragraphs if (found := _DEFINED.search(text))}


def helpers_for(code: str) -> list[str]:
    wanted, chosen = _words(code), []
    for name, text in reversed(_paragraphs().items()):
        if name in wanted:
            wanted |= _words(text)
            chosen.append(text)
    return chosen[::-1]


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r"//.*", "", code)))
