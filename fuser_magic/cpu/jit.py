"""LLVM IR text to machine code in this process."""

from __future__ import annotations

import functools
import threading
from typing import Any

import llvmlite.binding as llvm

from fuser_magic.cpu.target import Target

# LLVM's contexts and target machines are not safe to share between threads.
_lock = threading.RLock()


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in sorted(target.features))
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, features, opt=2, jit=True)


_machine = functools.cache(_new_machine)


def _optimised(source: str, target: Target) -> Any:
    machine = _machine(target)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return module


def object_code(source: str, target: Target) -> bytes:
    with _lock:
        return bytes(_machine(target).emit_object(_optimised(source, target)))


def assembly(source: str, target: Target) -> str:
    with _lock:
        return str(_machine(target).emit_assembly(_optimised(source, target)))


class Library:
    """Loaded machine code, which lives as long as this object."""

    def __init__(self, code: bytes, target: Target) -> None:
        with _lock:
            empty = llvm.parse_assembly("", llvm.create_context())
            self._engine = llvm.create_mcjit_compiler(empty, _new_machine(target))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        with _lock:
            return int(self._engine.get_function_address(symbol))
