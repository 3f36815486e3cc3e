"""The passes over the program IR, in the order in which they run."""

from __future__ import annotations

import os

from fuser_magic.dump import dump
from fuser_magic.program.ir import Program
from fuser_magic.program.passes.double_buffering import double_buffer
from fuser_magic.program.passes.fusing import fuse
from fuser_magic.program.passes.interchange import interchange_loops
from fuser_magic.program.passes.native_loops import loop_natively
from fuser_magic.program.printer import text_of
from fuser_magic.program.verifier import verify

PASSES = [fuse, loop_natively, double_buffer, interchange_loops]


def optimised(program: Program) -> Program:
    dump("program", lambda: text_of(program))
    for each in PASSES:
        before, program = program, each(program)
        if program.body != before.body:
            dump(each.__name__, lambda after=program: text_of(after))  # type: ignore[misc]
        if os.environ.get("FUSER_MAGIC_RAISE"):
            verify(program)
    return program
