"""Traces calls. An operation is recognised by the identity of its function, and a user's function is inlined."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
import re
import types
from typing import Any

import numpy as np

from fuser_magic.frontend.interop.wrapper import Inlined, Wrapper, left_to
from fuser_magic.frontend.ops.special_functions import declare_scipy
from fuser_magic.frontend.source.functions import SameCode, definition_of, is_users, undecorated
from fuser_magic.frontend.source.liveness import is_generator, local_names, names_declared
from fuser_magic.frontend.trace.breaks import ExpectedError, GraphBreak, ResumableBreak
from fuser_magic.frontend.trace.classes import class_attribute, class_of, package_of, qualified_name
from fuser_magic.frontend.trace.devices import numpy_equivalent
from fuser_magic.frontend.trace.foreign import declare_library_of
from fuser_magic.frontend.trace.guards import Guards
from fuser_magic.frontend.trace.places import Place, Places, Scope
from fuser_magic.frontend.trace.table import PURE, TABLE
from fuser_magic.frontend.trace.values import Bound, Guarded, Method, Value, is_none, kind_of
from fuser_magic.frontend.tracer.expressions import Closure, Nesting
from fuser_magic.frontend.tracer.statements import Returned, Statements
from fuser_magic.program.ir import Call

DEEPEST_INLINING, _DEEPEST_RECURSION = 12, 4
_GENERATORS = np.random.Generator, np.random.RandomState


class Evaluator(Statements):
    def call(self, node: ast.expr, function: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
        t, guards = self.t, self.t.guards
        if isinstance(function, Bound):
            if isinstance(function.method, Guarded):
                return self.call(node, function.method, [function.receiver, *args], kwargs)
            if function.method == Method(list, "append") and len(args) == 1 and not kwargs:
                return t.append(function.receiver, args[0])
            return self._call_method(node, function.method, function.receiver, args, kwargs)
        if isinstance(function, Closure):
            return self._inline(node, function, args, kwargs)
        if not isinstance(function, Guarded):
            function = guards.fixed(function)
        if function.kind is types.MethodType:
            receiver, method = (guards.load(getattr, function, part) for part in ("__self__", "__func__"))
            if isinstance(owner := t.wrapped(receiver), Wrapper) and (spelling := owner.method_of(method)):
                return self._call_method(node, spelling, owner, args, kwargs)
            if receiver.kind in _GENERATORS and (spelling := guards.ask(_draw_in_table, function)):
                return self.perform(node, spelling, receiver, *args, **kwargs)
            return self.call(node, method, [receiver, *args], kwargs)
        if function.kind is types.BuiltinMethodType and (spelling := guards.ask(_method_in_table, function)):
            return self.perform(node, spelling, guards.load(getattr, function, "__self__"), *args, **kwargs)
        if function.kind is functools.partial:
            given = guards.items(guards.load(getattr, function, "args"))
            keywords = _entries(self.places, guards.load(getattr, function, "keywords")) | kwargs
            return self.call(node, guards.load(getattr, function, "func"), [*given, *args], keywords)
        if operation := guards.identify(function, _is_operation):
            return self.perform(node, operation, *args, **kwargs)
        if code := users_code(guards, function):
            return self._inline(node, closure_of(self.scope, function, code), args, kwargs)
        raise GraphBreak(_why_not(guards.sample(function)))

    def _call_method(
        self, node: ast.expr, method: Method, receiver: Value, args: list[Value], kwargs: dict[str, Value]
    ) -> Value:
        if not isinstance(receiver, Wrapper) or method.name != "assign":
            return self.perform(node, method, receiver, *args, **kwargs)
        if args:
            raise GraphBreak("`assign` fuses with keywords")
        functions = {key: value for key, value in kwargs.items() if kind_of(value) in (Closure, types.FunctionType)}
        inlined = {key: Inlined(functools.partial(self.call, node, value)) for key, value in functions.items()}
        return self.perform(node, method, receiver, tuple((kwargs | inlined).items()))  # a column may have any name

    def _inline(self, node: ast.expr, closure: Closure, args: list[Value], kwargs: dict[str, Value]) -> Value:
        if self.nesting.depth >= DEEPEST_INLINING:
            raise GraphBreak(f"functions are inlined at most {DEEPEST_INLINING} deep")
        definition = closure.definition
        name, calls = getattr(definition, "name", "<lambda>"), self.nesting.spans_to(node, self.scope.filename)
        if sum(call == calls[-1] for call in calls) >= _DEEPEST_RECURSION:
            raise GraphBreak(f"a recursive function is inlined at most {_DEEPEST_RECURSION} deep")
        if is_generator(definition):
            raise GraphBreak("it calls a generator")
        scope = closure.scope.nested(local_names(definition), bind(closure, args, kwargs))
        scope.declared_global = names_declared(definition, ast.Global)
        evaluator = Evaluator(Nesting(self.nesting.call or node, self.nesting.depth + 1, name, calls), scope)
        try:
            if isinstance(definition, ast.Lambda):
                return evaluator.of(definition.body)
            evaluator.execute(definition.body)
            return None
        except Returned as returned:
            return returned.value


def _method_in_table(method: Any) -> Method | None:
    return found if (found := Method(class_of(method.__self__), method.__name__)) in TABLE else None


def _draw_in_table(method: types.MethodType) -> Method | None:
    """Newer builds of NumPy bind their generators' methods as Python binds a function."""
    return _method_in_table(method) if _is_method_of_random(method.__func__) else None


def _is_operation(function: Any) -> bool:
    if type(function) is types.FunctionType and function.__globals__.get("__name__") == "__main__":
        return function in TABLE  # the usual case, quickly: it belongs to no library
    declare_scipy()
    function = numpy_equivalent(function)
    kind = class_of(function)
    if kind is not types.BuiltinFunctionType and class_attribute(kind, "__hash__") is not object.__hash__:
        return False
    declare_library_of(function)
    return function in TABLE or function in PURE


def _why_not(function: Any) -> str:
    owner = function.__self__ if class_of(function) in (types.BuiltinMethodType, types.MethodType) else function
    if class_of(owner) in _GENERATORS or _is_method_of_random(function):
        return "of NumPy's random draws, only uniform, normal, exponential and integer ones fuse"
    library = package_of(function.__module__) if type(function) is types.FunctionType else ""
    if library in ("pandas", "xarray") and re.search("GroupBy|Rolling", function.__qualname__):
        return left_to(library)
    return f"`{qualified_name(function)}` is not among the operations that fuse"


def _is_method_of_random(function: Any) -> bool:
    is_cython = class_of(function).__name__ == "cython_function_or_method"
    return is_cython and str(function.__module__).startswith("numpy.random")


def users_code(guards: Guards, function: Guarded) -> types.CodeType | None:
    """The code that the user wrote, if it is a function of theirs."""
    if function.kind is not types.FunctionType:
        return None
    if not is_users(code := guards.sample(guarded := guards.load(getattr, function, "__code__"))):
        return guards.ask(is_users, guarded) or None
    guards.ask(_same_code(undecorated(code).replace()), guarded)
    return undecorated(guards.sample(guarded))


_same_code = functools.lru_cache(maxsize=256)(SameCode)


def closure_of(caller: Scope, function: Guarded, code: types.CodeType) -> Closure:
    """Guards the function's code, and not its identity: a compiled region then keeps nothing of the user's alive."""
    places, guards = caller.places, caller.places.guards
    if isinstance(definition := definition_of(code), str):
        raise GraphBreak(f"`{code.co_name}` is not entered, since {definition}")
    namespace = guards.load(getattr, function, "__globals__")
    namespace = caller.namespace if guards.same(namespace, caller.namespace) else namespace
    closure = Call(getattr, (function, "__closure__"))
    cells = {name: guards.load(operator.getitem, closure, place) for place, name in enumerate(code.co_freevars)}
    defaults, keywords = [], {}
    if definition.args.args or definition.args.posonlyargs:
        given = guards.load(getattr, function, "__defaults__")
        if not is_none(given) and given.kind is not tuple:
            raise GraphBreak("the function's defaults are not in a plain tuple")
        defaults = [] if is_none(given) else guards.items(given)
    if definition.args.kwonlyargs and not is_none(given := guards.load(getattr, function, "__kwdefaults__")):
        named = {argument.arg for argument in definition.args.kwonlyargs}
        keywords = {key: value for key, value in _entries(places, given).items() if key in named}
    return Closure(
        definition,
        Scope(places, namespace, cells, code.co_filename, guards.load(getattr, function, "__code__")),
        defaults,
        keywords,
        0,
    )


def _entries(places: Places, keywords: Guarded) -> dict[str, Value]:
    if keywords.kind is not dict or (keys := places.guards.ask(_string_keys, keywords)) is None:
        raise GraphBreak("the function's keywords are not in a plain dict")
    if any(places.guards.same(place.container, keywords) for place in places.stores if not place.is_variable):
        raise ResumableBreak("the work before it changes the function's keywords")
    return {key: places.load(Place(keywords, key, key)) for key in keys}


def _string_keys(mapping: dict[Any, Any]) -> tuple[str, ...] | None:
    return tuple(mapping) if all(type(key) is str for key in mapping) else None


def bind(closure: Closure, args: list[Value], kwargs: dict[str, Value]) -> dict[str, Value]:
    declared, parameter = closure.definition.args, inspect.Parameter
    if declared.kwarg:
        raise GraphBreak("the function takes any keywords")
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
    except (TypeError, ValueError):
        raise ExpectedError("the arguments do not fit the function") from None
    bound.apply_defaults()
    return dict(bound.arguments)
