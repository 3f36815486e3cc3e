"""Fills the table of operations: importing a module declares its entries."""

from fuser_magic.capture.operations import (  # noqa: F401
    complex_numbers,
    copies,
    creation,
    draws,
    elementwise,
    indexing,
    joins,
    matrices,
    operators,
    products,
    python,
    reductions,
    selecting,
    shifts,
    views,
)
