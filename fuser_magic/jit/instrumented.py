"""A cell or a function, prepared to run under a frame."""

from __future__ import annotations

import ast
import bisect
import functools
import linecache
import sys
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from fuser_magic.errors import TRANSPARENT_CODE
from fuser_magic.frontend.source import liveness
from fuser_magic.frontend.source.functions import FUTURE_FLAGS, Definition, definition_of, nested_code
from fuser_magic.frontend.source.rewrite import Rewriter
from fuser_magic.frontend.source.steps import Block, Statement, outline, statements_in
from fuser_magic.report.records import Source

if TYPE_CHECKING:
    from fuser_magic.jit.inline_cache import InlineCache
    from fuser_magic.jit.session import Session

PLACEHOLDER = "\0frame\0"
"""A constant in rewritten code that `with_constant` replaces, so that no name of ours enters the user's namespace."""

_EMPTY = CellType()

RUNNING: ContextVar[Session] = ContextVar("session")


class InstrumentedCode:
    unbound_at_start: frozenset[str] = frozenset()

    def __init__(self, body: Sequence[ast.stmt], source: Source, droppable: frozenset[str], rewriter: Rewriter) -> None:
        """The variables in `droppable` need not hold anything when the code ends."""
        self.source, self.droppable = source, droppable
        self.block = outline(body)
        self.homes: dict[int, tuple[Block, int]] = {}  # of each step: its statement's block, and the place there
        for block, place in statements_in(self.block):
            self.homes.update((step.index, (block, place)) for step in block[place].steps)
        self.steps = {step.index: step for block, place in statements_in(self.block) for step in block[place].steps}
        self.sites: dict[Hashable, dict[int, InlineCache]] = {}  # for each `Options.plan_key`
        self.rewriter = rewriter
        self._body = body
        self._deferred: dict[int, Instrumented] = {}

    def statement(self, index: int) -> Statement:
        block, place = self.homes[index]
        return block[place]

    @functools.cached_property
    def _liveness(self) -> liveness.Liveness:
        return liveness.Liveness(self.block, frozenset())

    @functools.cached_property
    def read_by_sums(self) -> frozenset[str]:
        """What generators that are given to `sum` read. Only the built-in one is sure to use them up at once."""
        return liveness.names_read_indirectly(self._body, False) - self._read_indirectly

    @functools.cached_property
    def _read_indirectly(self) -> frozenset[str]:
        names = liveness.names_read_indirectly(self._body, True)
        return self.droppable if liveness.REFLECTIVE.intersection(liveness.names_read(self._body)) else names

    def enclosing(self, index: int) -> list[Statement]:
        """The compound statements that hold a step in one of their blocks, from the outermost in."""
        found, block = [], self.block
        while (statement := block[bisect.bisect(block, index, key=lambda each: each.start) - 1]).steps[
            -1
        ].index < index:
            found.append(statement)
            block = next(nested for nested in reversed(statement.blocks) if nested and nested[0].start <= index)
        return found

    def dead_at(self, statement: Statement, index: int) -> tuple[frozenset[str], bool]:
        """The variables that nothing reads from step `index` on, and whether some function is yet to be called."""
        if not self.droppable:
            return frozenset(), False
        before, after = self._liveness.before[statement], self._liveness.after[statement]
        live = after if index >= statement.end else before | after
        if statement.start < index < statement.end and not statement.blocks:
            rest = [step for step in statement.steps if step.index >= index]
            live = after.union(liveness.names_read_by_steps(rest))
        calls = liveness.CALL in live
        return self.droppable - live - (self._read_indirectly if calls or self.source.function else frozenset()), calls

    def defers(self, number: int, variables: FunctionType) -> bool:
        """Whether to run this part of an expression as a function, which fuses inside. Its variables must be bound."""
        session = RUNNING.get(None)
        is_bound = all(cell != _EMPTY for cell in variables.__closure__ or ())
        return bool(session and session.is_open_here and is_bound and session.policy.watches((self, number)))

    def deferred(self, number: int, part: FunctionType) -> FunctionType:
        if number not in self._deferred:
            inner = InstrumentedFunction(
                self.rewriter.deferred[number], part.__code__, self.source.lines
            ).instrumented()
            around = sys._getframe(
                1 + (not self.source.function)
            ).f_code  # logging names the frame that it is called in
            code = inner.code.replace(co_name=around.co_name, co_qualname=around.co_qualname)
            self._deferred[number] = inner._replace(code=code)
            TRANSPARENT_CODE.add(code)
        return self._deferred[number].like(part)


class Instrumented(NamedTuple):
    """A function's rewritten code. Its routine does not hold it, since no cycle through code is ever collected."""

    code_unit: InstrumentedFunction
    code: CodeType
    cells: list[int]  # for each of its free variables, the place in the original closure

    def like(self, function: FunctionType) -> FunctionType:
        closure = function.__closure__ or ()
        cells = tuple(closure[place] for place in self.cells)
        twin = FunctionType(self.code, function.__globals__, function.__name__, function.__defaults__, cells)
        twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
        return twin


class InstrumentedFunction(InstrumentedCode):
    """Its variables all become closure cells, through which a plan can read and set them.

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
        rewriter = Rewriter(PLACEHOLDER, code.co_name, variables)
        super().__init__(body, Source(code.co_filename, lines, code.co_name), own, rewriter)
        self.original, self.running = code, ContextVar[Any]("frame")
        self.frame = self.running.get
        self._parameters = _bare(definition.args)
        self._rewritten = rewriter.block(self.block)
        self.unbound_at_start = own - {node.arg for node in ast.walk(self._parameters) if isinstance(node, ast.arg)}

    def instrumented(self) -> Instrumented:
        code = self.original
        declarations = [node for node in self._body if isinstance(node, ast.Global | ast.Nonlocal)]
        written, rewritten = (
            [node for node in body if node not in declarations] for body in (self._body, self._rewritten)
        )
        module = ast.parse(f"def outer({', '.join(code.co_freevars)}):\n def inner(): pass")
        inner: Any = module.body[0].body[0]  # type: ignore[attr-defined]
        prologue = self.rewriter.prologue(rewritten, written if self.may_run_as_written else None, code.co_firstlineno)
        ast.increment_lineno(module, code.co_firstlineno - 2)
        inner.name, inner.args, inner.body = ".inner", self._parameters, [*declarations, *prologue]
        compiled = compile(module, code.co_filename, "exec", code.co_flags & FUTURE_FLAGS, dont_inherit=True)
        found = next(nested for nested in nested_code(compiled) if nested.co_name == ".inner")
        renamed = _requalified(found, found.co_qualname, code.co_qualname).replace(co_name=code.co_name)
        cells = [code.co_freevars.index(name) for name in renamed.co_freevars]
        return Instrumented(self, with_constant(renamed, self, code.co_filename), cells)

    def start(self, variables: FunctionType) -> Any:
        """The first thing that a call does: it gets a frame."""
        return RUNNING.get().frame_for(self, variables)


TOO_DEEP = "it nests too deeply, or declares a name global inside a block"


def function_of(code: CodeType) -> Instrumented | str:
    """The instrumented form of a user's function, or why there is none."""
    return _function_of(code, code.co_filename)


@functools.lru_cache(maxsize=256)
def _function_of(code: CodeType, filename: str) -> Instrumented | str:
    if isinstance(definition := definition_of(code), str):
        return definition
    try:
        return InstrumentedFunction(definition, code, tuple(linecache.getlines(filename))).instrumented()
    except (SyntaxError, RecursionError):
        return TOO_DEEP


def _bare(parameters: ast.arguments) -> ast.arguments:
    """Without annotations, and without defaults, which the function object holds."""

    def plain(parameter: Any) -> Any:
        return parameter and ast.copy_location(ast.arg(parameter.arg), parameter)

    first, middle, last = (
        list(map(plain, group)) for group in (parameters.posonlyargs, parameters.args, parameters.kwonlyargs)
    )
    return ast.arguments(first, middle, plain(parameters.vararg), last, [None] * len(last), plain(parameters.kwarg), [])


def _requalified(code: CodeType, old: str, new: str) -> CodeType:
    """The body of a class holds its own qualified name as a constant."""

    def renamed(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _requalified(constant, old, new)
        return new + constant.removeprefix(old) if type(constant) is str and constant.startswith(old) else constant

    return code.replace(co_qualname=renamed(code.co_qualname), co_consts=tuple(map(renamed, code.co_consts)))


def with_constant(code: CodeType, value: Any, filename: str) -> CodeType:
    constants = (
        with_constant(c, value, filename)
        if isinstance(c, CodeType)
        else value
        if type(c) is str and c == PLACEHOLDER
        else c
        for c in code.co_consts
    )
    return code.replace(co_consts=tuple(constants), co_filename=filename)


def forget_functions() -> None:
    _function_of.cache_clear()
