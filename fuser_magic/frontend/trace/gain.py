"""Counts the calls and bytes of a trace, so that the cost model can say what NumPy would take."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_magic.frontend.trace.trace import Performed
from fuser_magic.frontend.trace.values import Array, Selection, leaves
from fuser_magic.fusion.costs import VIEW_SECONDS, numpy_call_seconds, numpy_math_seconds
from fuser_magic.graph.nodes import Graph


def estimate_unfused(performed: Sequence[Performed], graph: Graph) -> float:
    seconds = numpy_math_seconds(graph)
    for operation in performed:
        values = leaves((operation.args, operation.result))
        arrays = [v.values if isinstance(v, Selection) else v for v in values if isinstance(v, Array | Selection)]
        is_ufunc = type(operation.function).__name__ in ("ufunc", "builtin_function_or_method")
        nbytes = sum(array.meta.nbytes for array in arrays)
        seconds += numpy_call_seconds(nbytes, is_ufunc) if operation.is_work else VIEW_SECONDS
    return seconds
