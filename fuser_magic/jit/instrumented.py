"""Compiles a rewritten cell or function, and holds its inline caches."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple, Protocol

from fuser_magic.dump import dump
from fuser_magic.errors import TRANSPARENT_CODE
from fuser_magic.frontend.source import liveness
from fuser_magic.frontend.source.body import Body
from fuser_magic.frontend.source.functions import FUTURE_FLAGS, Definition, compiled_again, definition_of, nested_code
from fuser_magic.frontend.source.rewrite import PLACEHOLDER, Rewriter
from fuser_magic.jit.inline_cache import InlineCache
from fuser_magic.report.records import Source
from fuser_magic.runtime.collector import collector_paused

_EMPTY = CellType()


class Outermost(Protocol):
    """The frame of the cell, or of the `@fuse` function, that is running."""

    def for_call(self, function: InstrumentedFunction, variables: FunctionType) -> Any: ...

    def instruments(self, place: Hashable) -> bool: ...


OUTERMOST: ContextVar[Outermost] = ContextVar("outermost")


class InstrumentedCode:
    runs = 0  # as the cell or the function that a session starts from
    credit = 0.0  # the allowance that its latest run left

    def __init__(self, body: Body, source: Source, rewriter: Rewriter) -> None:
        self.body, self.source, self.rewriter = body, source, rewriter
        self.caches: dict[Hashable, dict[Hashable, InlineCache]] = {}  # for each `Options.cache_key`, by step
        self._deferred: dict[int, Instrumented] = {}

    @functools.cached_property
    def rewritten(self) -> list[ast.stmt]:
        nodes = self.rewriter.block(self.body.block)
        dump("steps", self.body)
        dump("instrumented", lambda: "\n".join(map(ast.unparse, nodes)).replace(repr(PLACEHOLDER), "F"))
        return nodes

    def defers(self, number: int, variables: FunctionType) -> bool:
        """Whether to run this part of an expression as a function, which fuses inside. Its variables must be bound."""
        frame, is_bound = OUTERMOST.get(None), all(cell != _EMPTY for cell in variables.__closure__ or ())
        return bool(frame and is_bound and frame.instruments((self, number)))

    def deferred(self, number: int, part: FunctionType) -> FunctionType:
        if number not in self._deferred:
            definition = self.rewriter.deferred[number]
            inner = InstrumentedFunction(definition, part.__code__, self.source.lines).instrumented()
            inner.function.source = self.source._replace(filename=part.__code__.co_filename)  # no lambda of the user's
            around = sys._getframe(1 if self.body.is_function else 2).f_code  # `logging` must report its name
            code = inner.code.replace(co_name=around.co_name, co_qualname=around.co_qualname)
            self._deferred[number] = inner._replace(code=code)
            TRANSPARENT_CODE.add(code)
        return self._deferred[number].like(part)


class Instrumented(NamedTuple):
    """A function's rewritten code. `function` does not hold it, since no cycle through code is ever collected."""

    function: InstrumentedFunction
    code: CodeType
    cells: list[int]  # for each of its free variables, the place in the original closure

    def like(self, function: FunctionType) -> FunctionType:
        closure = function.__closure__ or ()
        cells = tuple(closure[place] for place in self.cells)
        copy = FunctionType(self.code, function.__globals__, function.__name__, function.__defaults__, cells)
        copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
        return copy


class InstrumentedFunction(InstrumentedCode):
    """A rewritten function. Its variables all become closure cells, through which a program can read and set them.

    The frame is found through a context variable, so that a debugger or a callee sees only the user's own variables.
    """

    may_run_as_written = False  # `start` may return something other than a frame
    RecursionError = RecursionError  # for the prologue, where the user's names may hide the built-in ones

    def __init__(self, definition: Definition, code: CodeType, lines: tuple[str, ...]) -> None:
        is_lambda = isinstance(definition, ast.Lambda)
        body: Any = [ast.copy_location(ast.Return(definition.body), definition.body)] if is_lambda else definition.body  # type: ignore[arg-type]
        declared = liveness.names_declared(definition, ast.Global, ast.Nonlocal)
        own = frozenset((*code.co_varnames, *code.co_cellvars)) - declared  # from 3.12, comprehensions add theirs
        variables = sorted(name for name in (*own, *code.co_freevars) if name.isidentifier())
        rewriter = Rewriter(code.co_name, variables)
        self._parameters = _bare(definition.args)
        parameters = frozenset(node.arg for node in ast.walk(self._parameters) if isinstance(node, ast.arg))
        super().__init__(Body(body, own, parameters), Source(code.co_filename, lines, code.co_name), rewriter)
        self.original, self.running = code, ContextVar[Any]("frame")
        self.frame = self.running.get

    @collector_paused()
    def instrumented(self) -> Instrumented:
        code = self.original
        declarations = [node for node in self.body.nodes if isinstance(node, ast.Global | ast.Nonlocal)]
        written, rewritten = (
            [node for node in body if node not in declarations] for body in (self.body.nodes, self.rewritten)
        )
        module = ast.parse(f"def outer({', '.join(code.co_freevars)}):\n def inner(): pass")
        inner: Any = module.body[0].body[0]  # type: ignore[attr-defined]
        prologue = self.rewriter.prologue(rewritten, written if self.may_run_as_written else None, code.co_firstlineno)
        ast.increment_lineno(module, code.co_firstlineno - 2)
        inner.name, inner.args, inner.body = ".inner", self._parameters, [*declarations, *prologue]
        compiled = compiled_again(module.body, code.co_filename, code.co_flags & FUTURE_FLAGS)
        found = next(nested for nested in nested_code(compiled) if nested.co_name == ".inner")
        renamed = _requalified(found, found.co_qualname, code.co_qualname).replace(co_name=code.co_name)
        cells = [code.co_freevars.index(name) for name in renamed.co_freevars]
        return Instrumented(self, with_constant(renamed, self, code.co_filename), cells)

    def start(self, variables: FunctionType) -> Any:
        """Makes the frame for a call. The prologue calls this first."""
        return OUTERMOST.get().for_call(self, variables)


TOO_DEEP = "it nests too deeply, or declares a name global inside a block"


def function_of(code: CodeType, kind: Callable[..., InstrumentedFunction] = InstrumentedFunction) -> Instrumented | str:
    """The instrumented form of a user's function, or why there is none."""
    return _function_of(code, code.co_filename, kind)


@functools.lru_cache(maxsize=256)
def _function_of(code: CodeType, filename: str, kind: Callable[..., InstrumentedFunction]) -> Instrumented | str:
    """A cell that runs again defines its functions again, under a new filename. They keep their regions."""
    found = _first_defined(code, tuple(linecache.getlines(filename)), kind)
    if isinstance(found, str) or found.code.co_filename == filename:
        return found
    return found._replace(code=with_constant(found.code, None, filename))


@functools.lru_cache(maxsize=256)
def _first_defined(
    code: CodeType, lines: tuple[str, ...], kind: Callable[..., InstrumentedFunction]
) -> Instrumented | str:
    if isinstance(definition := definition_of(code), str):
        return definition
    try:
        return kind(definition, code, lines).instrumented()
    except (SyntaxError, RecursionError):
        return TOO_DEEP


def _bare(parameters: ast.arguments) -> ast.arguments:
    """The parameters without annotations or defaults, which the function object holds."""

    def plain(parameter: Any) -> Any:
        return parameter and ast.copy_location(ast.arg(parameter.arg), parameter)

    first, middle, last = (
        list(map(plain, group)) for group in (parameters.posonlyargs, parameters.args, parameters.kwonlyargs)
    )
    return ast.arguments(first, middle, plain(parameters.vararg), last, [None] * len(last), plain(parameters.kwarg), [])


def _requalified(code: CodeType, old: str, new: str) -> CodeType:
    """Renames nested code. The body of a class also holds its qualified name as a constant."""

    def renamed(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _requalified(constant, old, new)
        return new + constant.removeprefix(old) if type(constant) is str and constant.startswith(old) else constant

    return code.replace(co_qualname=renamed(code.co_qualname), co_consts=tuple(map(renamed, code.co_consts)))


def with_constant(code: CodeType, value: Any, filename: str) -> CodeType:
    """A copy of `code` with `value` in place of `PLACEHOLDER`."""
    constants = list(code.co_consts)
    for number, constant in enumerate(constants):
        if isinstance(constant, CodeType):
            constants[number] = with_constant(constant, value, filename)
        elif type(constant) is str and constant == PLACEHOLDER:
            constants[number] = value
    return code.replace(co_consts=tuple(constants), co_filename=filename)


def forget_functions() -> None:
    _function_of.cache_clear()
    _first_defined.cache_clear()
