"""Graph breaks: the exceptions that end a region. Python then runs the step that could not be traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from fuser_magic.runtime.interrupts import reraise_if_interrupt


class GraphBreak(Exception):
    """The region cannot take this step. The reason is for the user to read."""


class ResumableBreak(GraphBreak):
    """A new region could take this step, once the work so far is done."""


class ExpectedError(GraphBreak):
    """The step is going to raise or to warn."""


class ScalarBreak(GraphBreak):
    """Python must take this step, which is no array work."""


class EscapingValue(GraphBreak):
    """Something that an earlier step made cannot outlive the region, so the region must end before that step."""

    def __init__(self, reason: str, step: int) -> None:
        super().__init__(reason)
        self.step = step


@contextlib.contextmanager
def expecting_errors() -> Iterator[None]:
    """Turns an error during tracing into a graph break, so that the original code runs and raises it."""
    try:
        with np.errstate(all="raise"):
            yield
    except GraphBreak:
        raise
    except Exception as error:
        reraise_if_interrupt(error)
        raise ExpectedError(f"NumPy or Python has a complaint of its own here ({type(error).__name__})") from None
