"""Fills the table of operations: importing a module declares its entries."""

from fuser_magic.frontend.ops import (  # noqa: F401
    complex_numbers,
    concatenation,
    copies,
    creation,
    draws,
    elementwise,
    indexing,
    matrices,
    operators,
    products,
    python,
    reductions,
    selecting,
    shifts,
    views,
)
