"""The slow path: hands rare lanes to the C library, one at a time."""

from __future__ import annotations

import numpy as np

from fuser_magic.backends.cpu.builder import DType, Function, Module, Register, type_name

_DOUBLE, _FLAG, _INDEX = np.dtype(np.float64), np.dtype(np.uint8), np.dtype(np.int32)


def patch_lanes(result: Register, rare: Register, name: str, *operands: Register) -> Register:
    """`result`, with the C library's double-precision `name(*operands)` in the lanes where `rare` holds."""
    function = result.function
    patched = function.variable(result)
    with function.when(rare.any(), rare=True):
        symbol = _lane_loop(function.module, name, result.dtype, len(operands))
        arrays = [function.variable(value) for value in (rare.convert(_FLAG), result, *operands)]
        pointers = []
        for array in arrays:
            element = type_name(array.model.dtype)
            pointers.append(
                f"{element}* {function.assign(f'bitcast {array.model.type}* {array.pointer} to {element}*')}"
            )
        function.emit(f"call void @{symbol}(i32 {result.lanes}, {', '.join(pointers)})")
        patched.set(arrays[1].get())
    return patched.get()


def _lane_loop(module: Module, name: str, dtype: DType, arity: int) -> str:
    """The symbol of the loop over lanes, which a module defines once and keeps out of line."""
    symbol, element = f"patch.{name}.{dtype.name}", type_name(dtype)
    if symbol in module.globals:
        return symbol
    operands = [f"%operand{i}" for i in range(arity)]
    parameters = ", ".join(f"{element}* {array}" for array in ["%result", *operands])
    function = Function(module, f"internal void @{symbol}(i32 %lanes, i8* %rare, {parameters}) noinline optnone")
    first, lanes = function.constant(0, _INDEX), Register(function, "%lanes", _INDEX, 1)
    with function.count(first, lanes) as lane, function.when(_load("%rare", _FLAG, lane).differs(0)):
        arguments = [_load(array, dtype, lane).convert(_DOUBLE) for array in operands]
        answer = function.call(name, arguments, _DOUBLE).convert(dtype)
        function.emit(f"store {answer}, {_address('%result', dtype, lane)}")
    function.emit("ret void")
    module.globals[symbol] = str(function)
    return symbol


def _address(array: str, dtype: DType, lane: Register) -> str:
    element = type_name(dtype)
    return f"{element}* {lane.function.assign(f'getelementptr {element}, {element}* {array}, {lane}')}"


def _load(array: str, dtype: DType, lane: Register) -> Register:
    return lane.function.value(f"load {type_name(dtype)}, {_address(array, dtype, lane)}", dtype)
