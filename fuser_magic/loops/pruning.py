"""Drops the buffers that turned out not to be needed, because each value reached its readers directly."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from fuser_magic.loops.ir import Block, Buffer, For, IndexedLoad, Kernel, Load, Store


def without_unread_scratch(kernel: Kernel) -> Kernel:
    read = {statement.buffer for statement in kernel.statements() if isinstance(statement, Load | IndexedLoad)}
    if not (unread := set(kernel.scratch) - read):
        return kernel
    phases = [replace(phase, body=_without_stores(phase.body, unread)) for phase in kernel.phases]
    return replace(kernel, scratch=[buffer for buffer in kernel.scratch if buffer in read], phases=phases)


def _without_stores(block: Block, buffers: Container[Buffer]) -> Block:
    return [
        replace(statement, body=_without_stores(statement.body, buffers)) if isinstance(statement, For) else statement
        for statement in block
        if not (isinstance(statement, Store) and statement.buffer in buffers)
    ]
