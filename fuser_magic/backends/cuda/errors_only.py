"""CuPy gives no floating-point warnings, so a GPU kernel keeps only the checks that stand for an exception."""

from __future__ import annotations

from dataclasses import replace

from fuser_magic.loops.ir import Block, CheckFinite, Flag, For, Kernel, Store, Value


def with_errors_only(fast: Kernel) -> Kernel:
    """Values that only the other checks used go too."""
    errors = [fault for fault in fast.faults if fault.kind == "error"]
    used: set[Value] = set()

    def pruned(block: Block) -> Block:
        kept: Block = []
        for statement in reversed(block):
            match statement:
                case Value() if statement in used:
                    used.update(statement.uses)
                case Flag(condition, fault) if fast.faults[fault] in errors:
                    used.add(condition)
                    statement = Flag(condition, errors.index(fast.faults[fault]))
                case Value() | Flag() | CheckFinite():
                    continue
                case Store():
                    used.add(statement.value)
                case For():
                    statement = replace(statement, body=pruned(statement.body))
            kept.append(statement)
        return kept[::-1]

    return replace(fast, phases=[replace(p, body=pruned(p.body)) for p in fast.phases], faults=errors)
