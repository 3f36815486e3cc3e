"""Keeps the warnings that the compiler's own work causes from the user.

`warnings.catch_warnings` would not do: it affects every thread, and makes Python forget which warnings it has shown.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

# Where warnings are aware of contexts, from Python 3.14, `warnings.filters` is not the list in force.
filters_in_force: Callable[[], Any] = getattr(warnings, "_get_filters", lambda: warnings.filters)


class _OnThisThread:
    """Stands in for a filter's pattern."""

    def __init__(self) -> None:
        self._thread, self.messages = threading.get_ident(), list[str]()

    def match(self, message: str) -> bool:
        if is_ours := threading.get_ident() == self._thread:
            self.messages.append(message)
        return is_ours


@contextlib.contextmanager
def warnings_held() -> Iterator[list[str]]:
    """Gives the list of their messages."""
    pattern, filters = _OnThisThread(), filters_in_force()
    filters.insert(0, entry := ("ignore", pattern, Warning, None, 0))
    try:
        yield pattern.messages
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset the filters
            filters.remove(entry)
