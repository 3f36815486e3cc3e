"""LLVM IR text to machine code in this process."""

from __future__ import annotations

import contextlib
import functools
import struct
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import llvmlite.binding as llvm

from fuser_magic import platforms
from fuser_magic.backends.cpu.target import Target
from fuser_magic.errors import DeviceError

LLVM_VERSION = llvm.llvm_version_info

# The loader reserves no room for its table of imports. This global makes it reserve a data page, where the table fits.
_ROOM_FOR_IMPORTS = "@room = global i8 0\n"

_SAMPLE = """
define void @double_each(<16 x float>* %data, i64 %count) {
entry:
  %counter = alloca i64
  store i64 0, i64* %counter
  br label %loop
loop:
  %position = load i64, i64* %counter
  %address = getelementptr <16 x float>, <16 x float>* %data, i64 %position
  %value = load <16 x float>, <16 x float>* %address
  %twice = fadd <16 x float> %value, %value
  store <16 x float> %twice, <16 x float>* %address
  %following = add i64 %position, 1
  store i64 %following, i64* %counter
  %continues = icmp slt i64 %following, %count
  br i1 %continues, label %loop, label %end
end:
  ret void
}
"""

# LLVM's contexts and target machines are not safe to share between threads, nor to fork while in use.
lock = threading.RLock()
platforms.at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def _keeps_data_near(target: Target) -> bool:
    """The small code model reaches constants with no address register, if the loader puts them beside the code."""
    return target.triple.startswith("x86_64") and "linux" in target.triple


def _new_machine(target: Target, optimise: bool) -> Any:
    if target.triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    model = {"reloc": "pic", "codemodel": "small"} if _keeps_data_near(target) else {}
    create = llvm.Target.from_triple(target.triple).create_target_machine
    return create(target.cpu, target.llvm_features, opt=2 if optimise else 0, jit=True, **model)


_machine = functools.cache(_new_machine)
_context_of_libraries = functools.cache(llvm.create_context)  # it must outlive every one of them


def _passes(builder: Any, is_thorough: bool) -> Any:
    """The IR arrives vectorised, with its invariants hoisted. LLVM's own pipeline takes six times as long as this."""
    passes = llvm.create_new_module_pass_manager()
    if is_thorough or not hasattr(passes, "add_sroa_pass"):  # llvmlite 0.44 lacks it
        return builder.getModulePassManager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


@contextlib.contextmanager
def _prepared(source: str, target: Target, optimise: bool, converts_ifs: bool) -> Iterator[Any]:
    """The module is closed before its context. The garbage collector might free them in the other order, and crash."""
    with lock, llvm.create_context() as context, llvm.parse_assembly(source + _ROOM_FOR_IMPORTS, context) as module:
        machine = _machine(target, True)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if optimise:
            tuning = llvm.create_pipeline_tuning_options(speed_level=1 + converts_ifs)
            tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
            builder = llvm.create_pass_builder(machine, tuning)
            _passes(builder, converts_ifs).run(module, builder)
        yield module


def object_code(source: str, target: Target, *, optimise: bool = True, converts_ifs: bool = False) -> bytes:
    """`converts_ifs` asks for LLVM's whole pipeline. Only that merges the stores of two branches, to leave a select."""
    with _prepared(source, target, optimise, converts_ifs) as module:
        return bytes(_machine(target, optimise).emit_object(module))


@functools.cache
def warm_up(target: Target) -> None:
    """The first use of the optimiser pages in much of LLVM. This does that while the user's next cell runs."""
    threading.Thread(target=object_code, args=(_SAMPLE, target), name="fuser_magic warm-up").start()


def assembly(source: str, target: Target, *, converts_ifs: bool = False) -> str:
    with _prepared(source, target, True, converts_ifs) as module:
        return str(_machine(target, True).emit_assembly(module))


def may_execute() -> bool:
    """Whether the system lets this process make memory executable. SELinux or a hardened runtime may not."""
    try:
        llvm.check_jit_execution()
    except OSError:
        return False
    return True


def _undefined_symbols(object_file: Any) -> Iterator[str]:
    """Of an ELF file, which is also what llvmlite makes on Windows. A Mach-O file has no such sections."""
    tables = {name: each.data() for each in object_file.sections() if (name := each.name()) in (b".symtab", b".strtab")}
    for offset, section in struct.iter_unpack("<I2xH16x", tables.get(b".symtab", b"")):
        if offset and not section:
            yield tables[b".strtab"][offset:].partition(b"\0")[0].decode()


def _bind(symbol: str) -> None:
    """LLVM's own search may find another C runtime's function, and ends the process if it finds none."""
    if address := platforms.c_function(symbol):
        llvm.add_symbol(symbol, address)
    elif symbol != "_GLOBAL_OFFSET_TABLE_" and not llvm.address_of_symbol(symbol):
        raise DeviceError(f"its machine code calls `{symbol}`, which this system's C library lacks")


class Library:
    """Loaded machine code, which lives as long as this object. `imports` has the addresses of what it calls."""

    def __init__(self, code: bytes, target: Target, imports: Mapping[str, int] = {}) -> None:
        with lock:
            for symbol, address in imports.items():
                llvm.add_symbol(symbol, address)
            empty = llvm.parse_assembly("", _context_of_libraries())
            in_one_block = {"use_lmm": True} if _keeps_data_near(target) else {}
            self._engine = llvm.create_mcjit_compiler(empty, _new_machine(target, False), **in_one_block)
            object_file = llvm.ObjectFileRef.from_data(code)
            for symbol in _undefined_symbols(object_file):
                _bind(symbol)
            self._engine.add_object_file(object_file)
            self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        with lock:
            return int(self._engine.get_function_address(symbol))

    def data_address(self, symbol: str) -> int:
        with lock:
            return int(self._engine.get_global_value_address(symbol))

    def keep_forever(self) -> None:
        self._engine.detach()
