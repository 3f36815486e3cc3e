"""A rough guess at what fusing saves. It only decides whether work in loops and helpers is worth compiling."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_magic.frontend.trace.trace import Performed
from fuser_magic.frontend.trace.values import Array, Selection, leaves
from fuser_magic.fusion.costs import cost_of
from fuser_magic.graph.nodes import Graph

# In seconds.
_VIEW, _UFUNC, _OTHER_CALL = 0.15e-6, 0.6e-6, 2.5e-6
PLAN_SECONDS, _PLAN_PER_ARRAY = 2.5e-6, 0.25e-6
REFUSAL_SECONDS = 5e-6  # a plan's guards, and timing NumPy's work for the report
_PLAN_PER_DRAW = 15e-6  # reading the generator, jumping ahead and setting it
_NUMPY_PER_BYTE, _KERNEL_PER_BYTE = 0.03e-9, 0.025e-9
_PER_INSTRUCTION = 0.03e-9  # what a kernel saves on one element, for each unit of a primitive's cost
_COMPILING, _COMPILING_PER_NODE = 0.02, 0.001


def estimate_unfused(performed: Sequence[Performed], graph: Graph) -> float:
    unfused = 0.0
    for operation in performed:
        values = leaves((operation.args, operation.result))
        arrays = [v.values if isinstance(v, Selection) else v for v in values if isinstance(v, Array | Selection)]
        is_ufunc = type(operation.function).__name__ in ("ufunc", "builtin_function_or_method")
        call = _UFUNC if is_ufunc else _OTHER_CALL
        unfused += call + _NUMPY_PER_BYTE * sum(a.meta.nbytes for a in arrays) if operation.is_work else _VIEW
    return unfused + _PER_INSTRUCTION * sum(cost_of(node) * node.size for node in graph.nodes if cost_of(node) > 2)


def estimate_fused(graph: Graph) -> float:
    in_memory = [*graph.inputs, *(output.node for output in graph.outputs)]
    draws = sum(node.label == "multiply_high" for node in graph.nodes)
    per_run = PLAN_SECONDS + _PLAN_PER_DRAW * draws
    return per_run + sum(_PLAN_PER_ARRAY + _KERNEL_PER_BYTE * n.size * n.dtype.itemsize for n in in_memory)


def estimate_compiling(graph: Graph) -> float:
    return _COMPILING + _COMPILING_PER_NODE * len(graph.nodes)
