"""Calls. An operation is known by the identity of its function, and a function of the user's is inlined."""

from __future__ import annotations

import ast
import inspect
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fuser_magic.capture.abstract.table import PURE, TABLE, name_of
from fuser_magic.capture.abstract.values import Bound, Host, Method, Stop, Transient, Value, current
from fuser_magic.capture.adapters import Wrapper, declare_library_of, wrapped
from fuser_magic.capture.devices import numpys_twin
from fuser_magic.capture.operations.elementwise import declare_scipy
from fuser_magic.capture.source.functions import Definition, definition_of, is_users, undecorated
from fuser_magic.capture.source.liveness import local_names, names_declared
from fuser_magic.capture.tracing.places import Scope

if TYPE_CHECKING:
    from fuser_magic.capture.tracing.expressions import Expressions
    from fuser_magic.capture.tracing.statements import Evaluator

DEEPEST_INLINING = 12


class Returned(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


@dataclass(eq=False)
class Closure(Transient):
    definition: Definition
    scope: Scope
    defaults: list[Value]
    keyword_defaults: dict[str, Value]
    step: int
    why: str = "a function is passed on"


class Calls:
    def __init__(self, evaluator: Callable[[Calls, Scope], Evaluator]) -> None:
        self._evaluator = evaluator
        self.site: ast.expr | None = None  # the outermost call that is being inlined
        self.depth = 0
        self.loops = 0  # how many are being unrolled

    def evaluator(self, scope: Scope) -> Evaluator:
        return self._evaluator(self, scope)

    def call(
        self, caller: Expressions, node: ast.expr, function: Value, args: list[Value], kwargs: dict[str, Value]
    ) -> Value:
        host, target = caller.t.host, current(function)
        if isinstance(function, Bound) and function.method == Method(list, "append") and len(args) == 1 and not kwargs:
            if any(function.receiver is sequence for sequence in caller.t.iterated):
                raise Stop("it appends to a list that is iterated over")
            return function.receiver.append(args[0])
        if isinstance(function, Bound):
            return caller.perform(node, function.method, function.receiver, *args, **kwargs)
        if isinstance(function, Closure):
            return self._inline(node, function, args, kwargs)
        if not isinstance(function, Host):
            function = host.fixed(function)
        if isinstance(target, types.MethodType):
            receiver = host.fetch(f"{function.name}.__self__", target.__self__)
            if isinstance(owner := wrapped(caller.t, receiver), Wrapper) and (method := owner.method_of(function)):
                return caller.perform(node, method, owner, *args, **kwargs)
            return self.call(
                caller, node, host.fetch(f"{function.name}.__func__", target.__func__), [receiver, *args], kwargs
            )
        if (
            isinstance(target, types.BuiltinMethodType)
            and (method := Method(type(target.__self__), target.__name__)) in TABLE
        ):
            host.require(f"{function.name}.__name__ == {target.__name__!r}")
            return caller.perform(
                node, method, host.fetch(f"{function.name}.__self__", target.__self__), *args, **kwargs
            )
        if isinstance(target, types.FunctionType) and (inner := undecorated(target)) is not target:
            host.require(f"{function.name}.__code__ is {host.constant(target.__code__)}")
            return self.call(caller, node, host.fetch(f"{function.name}.__wrapped__", inner), args, kwargs)
        if isinstance(target, types.FunctionType) and is_users(target.__code__):
            return self._inline(node, _closure_of(caller.scope, function), args, kwargs)
        declare_scipy()
        target = numpys_twin(target)
        declare_library_of(target)
        if not (isinstance(target, Hashable) and callable(target) and type(target).__module__ in _KNOWN_MAKERS) or (
            target not in TABLE and target not in PURE
        ):
            if str(getattr(target, "__module__", "")).startswith("numpy.random"):
                raise Stop("of NumPy's random draws, only `random` and `uniform` of a `default_rng()` fuse")
            raise Stop(f"`{name_of(target)}` is not among the operations that fuse")
        return caller.perform(node, host.known(function), *args, **kwargs)

    def _inline(self, node: ast.expr, closure: Closure, args: list[Value], kwargs: dict[str, Value]) -> Value:
        if self.depth >= DEEPEST_INLINING:
            raise Stop(f"functions are inlined at most {DEEPEST_INLINING} deep")
        definition = closure.definition
        if any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(definition)):
            raise Stop("it calls a generator")
        scope = closure.scope.nested(local_names(definition), _bind(closure, args, kwargs))
        scope.declared_global = names_declared(definition, ast.Global)
        evaluator = self.evaluator(scope)
        before = self.site, self.depth, self.loops
        self.site, self.depth, self.loops = self.site or node, self.depth + 1, 0
        try:
            if isinstance(definition, ast.Lambda):
                return evaluator.of(definition.body)
            evaluator.execute(definition.body)
            return None
        except Returned as returned:
            return returned.value
        finally:
            self.site, self.depth, self.loops = before


_KNOWN_MAKERS = ("builtins", "numpy", "dask.array.ufunc")  # hashing any other kind of callable could run its code


def _closure_of(caller: Scope, function: Host) -> Closure:
    """Guards the function's code, and not its identity: a plan then keeps nothing of the user's alive."""
    host, name, target = caller.places.host, function.name, function.value
    host.require(f"{name}.__code__ is {host.constant(target.__code__)}")
    if isinstance(definition := definition_of(target.__code__), str):
        raise Stop(f"`{target.__name__}` is not entered, since {definition}")
    if target.__globals__ is (namespace := caller.namespace).value:
        host.require(f"{name}.__globals__ is {namespace.name}")
    else:
        namespace = host.fetch(f"{name}.__globals__", target.__globals__)
    cells = {
        variable: host.fetch(f"{name}.__closure__[{place}]", cell)
        for place, (variable, cell) in enumerate(zip(target.__code__.co_freevars, target.__closure__ or ()))
    }
    defaults = host.fetch(f"{name}.__defaults__", target.__defaults__)
    keywords = {
        key: host.fetch(f"{name}.__kwdefaults__[{key!r}]", v) for key, v in (target.__kwdefaults__ or {}).items()
    }
    scope = Scope(caller.places, namespace, cells)
    return Closure(definition, scope, host.items(defaults) if defaults.value else [], keywords, 0)


def _bind(closure: Closure, args: list[Value], kwargs: dict[str, Value]) -> dict[str, Value]:
    declared, parameter = closure.definition.args, inspect.Parameter
    if declared.kwarg:
        raise Stop("the function takes any keywords")
    positional = [argument.arg for argument in (*declared.posonlyargs, *declared.args)]
    defaults = dict(zip(reversed(positional), reversed(closure.defaults))) | closure.keyword_defaults
    groups = {
        parameter.POSITIONAL_ONLY: declared.posonlyargs,
        parameter.POSITIONAL_OR_KEYWORD: declared.args,
        parameter.VAR_POSITIONAL: [declared.vararg] if declared.vararg else [],
        parameter.KEYWORD_ONLY: declared.kwonlyargs,
    }
    parameters = [
        parameter(a.arg, kind, default=defaults.get(a.arg, parameter.empty)) for kind in groups for a in groups[kind]
    ]
    try:
        bound = inspect.Signature(parameters).bind(*args, **kwargs)
    except TypeError:
        raise Stop("the arguments do not fit the function") from None
    bound.apply_defaults()
    return dict(bound.arguments)
