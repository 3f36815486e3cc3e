"""Small dense solves, by the same LAPACK loops that `np.linalg` calls, but without its Python wrappers."""

from __future__ import annotations

import importlib

import numpy as np

from fuser_magic.frontend.loops.arithmetic import exit_if_raised, run_inner_loop
from fuser_magic.frontend.loops.elementwise import same_extent
from fuser_magic.frontend.loops.flow import Flow
from fuser_magic.frontend.loops.memory import allocate, charge, in_memory, load, product, spend
from fuser_magic.frontend.loops.values import Lazy, Number, Strided
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.values import Value
from fuser_magic.runtime import c_api

_GUFUNCS = importlib.import_module("numpy.linalg._umath_linalg")
_WORK_OF_A_CALL = 150


def by_lapack(name: str, f: Flow, *operands: Value) -> Value:
    """`name` is inv, cholesky_lo, det or solve. A singular matrix raises the flag for an invalid value."""
    if len(operands) != 1 + (name == "solve") or not all(isinstance(each, Strided | Lazy) for each in operands):
        raise GraphBreak("it has arguments that are not compiled")
    matrix, *others = arrays = [in_memory(f, operand) for operand in operands]
    if len(matrix.shape) != 2 or any(each.dtype != np.float64 or len(each.shape) > 2 for each in arrays):
        raise GraphBreak("it is compiled for one matrix of float64")
    gufunc = getattr(_GUFUNCS, name + "1" * (len(arrays[-1].shape) == 1))
    if not (loop := c_api.inner_loop(gufunc, [matrix.dtype] * gufunc.nargs)):
        raise GraphBreak(f"`{name}` has no plain loop")
    charge(f, matrix)
    f.work, f.is_beyond_regions = f.work + _WORK_OF_A_CALL, True
    for extent in matrix.shape[1], *(each.shape[0] for each in others):
        same_extent(f, matrix.shape[0], extent)
    f.exit_if(f.word(size := product(arrays[-1].shape)).equals(0), "the matrix is empty")
    spend(f, size * matrix.shape[0])
    scalar = Strided(matrix.dtype, (), (), f.on_stack([0]), (), f.word(0))
    arrays.append(result := scalar if name == "det" else allocate(f, arrays[-1]))
    extents = 1, matrix.shape[0], *(extent for each in others for extent in each.shape[1:])
    strides = *[0] * len(arrays), *(stride for each in arrays for stride in each.strides)
    run_inner_loop(f, loop, [each.data for each in arrays], extents, strides, raises=True)
    exit_if_raised(f)
    return result if result.shape else Number(np.float64, load(f, result.data, result.dtype))
