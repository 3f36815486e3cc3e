"""A cell or a function, prepared to run under a frame."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from fuser_magic.capture.source import liveness
from fuser_magic.capture.source.functions import FUTURE_FLAGS, Definition, definition_of, nested_code
from fuser_magic.capture.source.rewrite import Rewriter
from fuser_magic.capture.source.steps import Block, Statement, outline, statements_in
from fuser_magic.report.records import Source

if TYPE_CHECKING:
    from fuser_magic.capture.session import Session
    from fuser_magic.capture.site import Site

PLACEHOLDER = "<the frame>"
"""A constant in rewritten code that `with_constant` replaces, so that no name of ours enters the user's namespace."""

RUNNING: ContextVar[Session] = ContextVar("session")


class Routine:
    def __init__(self, body: Sequence[ast.stmt], source: Source, droppable: frozenset[str], frame: ast.expr) -> None:
        """The variables in `droppable` need not hold anything when the code ends."""
        self.source, self.droppable = source, droppable
        self.block = outline(body)
        self.homes: dict[int, tuple[Block, int]] = {}  # of each step: its statement's block, and the place there
        for block, place in statements_in(self.block):
            self.homes.update((step.index, (block, place)) for step in block[place].steps)
        self.steps = {step.index: step for block, place in statements_in(self.block) for step in block[place].steps}
        self.sites: dict[Hashable, dict[int, Site]] = {}  # for each `Options.plan_key`
        self.rewriter = Rewriter(frame, in_function=bool(source.function))
        self._body = body
        self._deferred: dict[int, Function] = {}

    def statement(self, index: int) -> Statement:
        block, place = self.homes[index]
        return block[place]

    @functools.cached_property
    def _liveness(self) -> liveness.Liveness:
        return liveness.Liveness(self.block, frozenset())

    @functools.cached_property
    def _read_indirectly(self) -> frozenset[str]:
        names = liveness.names_read_indirectly(self._body)
        return self.droppable if liveness.REFLECTIVE.intersection(liveness.names_read(self._body)) else names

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

    def deferred(self, number: int, code: CodeType) -> Function:
        if number not in self._deferred:
            self._deferred[number] = Function(self.rewriter.deferred[number], code, self.source)
        return self._deferred[number]


class Function(Routine):
    """Its variables all become closure cells, through which a plan can read and set them."""

    def __init__(self, definition: Definition, code: CodeType, within: Source | None = None) -> None:
        is_lambda = isinstance(definition, ast.Lambda)
        body: Any = [ast.copy_location(ast.Return(definition.body), definition.body)] if is_lambda else definition.body  # type: ignore[arg-type]
        lines = within.lines if within else tuple(linecache.getlines(code.co_filename))
        own = frozenset((*code.co_varnames, *code.co_cellvars))
        super().__init__(body, Source(code.co_filename, lines, code.co_name), own, ast.Name(".frame", ast.Load()))
        self.parameters = _bare(definition.args)
        self.variables = sorted(name for name in (*own, *code.co_freevars) if name[0] != ".")
        self.code = self._compile(definition, code, self.variables)
        # Python 3.12 lists a comprehension's variables with the function's own, and those get no cell.
        holder = next(nested for nested in nested_code(self.code) if nested.co_name == "<lambda>")
        self.variables = list(holder.co_freevars)
        self._cells = [code.co_freevars.index(name) for name in self.code.co_freevars]

    def _compile(self, definition: Definition, code: CodeType, variables: list[str]) -> CodeType:
        start = f"frame = {PLACEHOLDER!r}.start(lambda: [{', '.join(variables)}])"
        module = ast.parse(f"def outer({', '.join(code.co_freevars)}):\n def inner(): {start}")
        for node in ast.walk(module):
            ast.copy_location(node, definition)
        inner: Any = module.body[0].body[0]  # type: ignore[attr-defined]
        inner.name, inner.args, inner.body[0].targets[0].id = ".inner", self.parameters, ".frame"
        declarations = [node for node in self._body if isinstance(node, ast.Global | ast.Nonlocal)]
        inner.body = [
            *declarations,
            *inner.body,
            *(node for node in self.rewriter.block(self.block) if node not in declarations),
        ]
        compiled = compile(module, code.co_filename, "exec", code.co_flags & FUTURE_FLAGS, dont_inherit=True)
        found = next(nested for nested in nested_code(compiled) if nested.co_name == ".inner")
        renamed = _requalified(found, found.co_qualname, code.co_qualname).replace(co_name=code.co_name)
        return with_constant(renamed, self, code.co_filename)

    def start(self, variables: FunctionType) -> Any:
        """The first thing that a call does: it gets a frame."""
        return RUNNING.get().frame_for(self, variables)

    def like(self, function: FunctionType) -> FunctionType:
        """The rewritten twin of `function`."""
        closure = function.__closure__ or ()
        cells = tuple(closure[place] for place in self._cells)
        twin = FunctionType(self.code, function.__globals__, function.__name__, function.__defaults__, cells)
        twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
        return twin


def function_of(code: CodeType) -> Function | str:
    """The prepared form of a user's function, or why there is none."""
    return _function_of(code, code.co_filename)


@functools.lru_cache(maxsize=256)
def _function_of(code: CodeType, filename: str) -> Function | str:
    definition = definition_of(code)
    try:
        return definition if isinstance(definition, str) else Function(definition, code)
    except (SyntaxError, RecursionError):
        return "it nests too deeply, or declares a name global inside a block"


def _bare(parameters: ast.arguments) -> ast.arguments:
    """Without annotations, and without defaults, which the function object holds."""

    def plain(parameter: Any) -> Any:
        return parameter and ast.copy_location(ast.arg(parameter.arg), parameter)

    first, middle, last = (
        list(map(plain, group)) for group in (parameters.posonlyargs, parameters.args, parameters.kwonlyargs)
    )
    return ast.arguments(first, middle, plain(parameters.vararg), last, [None] * len(last), plain(parameters.kwarg), [])


def _requalified(code: CodeType, old: str, new: str) -> CodeType:
    constants = tuple(_requalified(c, old, new) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_qualname=code.co_qualname.replace(old, new, 1), co_consts=constants)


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
