"""Fills the table of operations."""

from fuser_magic.capture.operations import (
    creation,
    elementwise,
    indexing,
    joins,
    operators,
    python,
    reductions,
    selecting,
    views,
)

__all__ = ["creation", "elementwise", "indexing", "joins", "operators", "python", "reductions", "selecting", "views"]
