"""A phase that copies memory, a block for each task, as LLVM IR."""

from __future__ import annotations

from fuser_magic.backends.cpu.builder import Module
from fuser_magic.backends.cpu.native.records import Record
from fuser_magic.backends.cpu.native.system import call

BLOCK_BYTES = 1 << 22
COPY = "target", "source", "bytes"


def define_block_copy(module: Module) -> None:
    """The one word of its frame is the address of a `COPY`."""
    function = module.function("i64 @copy_blocks(i64 %frame, i64 %first, i64 %end, i64 %workspace, i64 %poll)")
    copy = Record(COPY, Record(["copy"], function.parameter("frame"))["copy"])
    start = function.parameter("first") * BLOCK_BYTES
    stop = (function.parameter("end") * BLOCK_BYTES).intrinsic("smin", copy["bytes"])
    call(function, "memcpy", copy["target"] + start, copy["source"] + start, stop - start)
    function.emit("ret i64 0")
