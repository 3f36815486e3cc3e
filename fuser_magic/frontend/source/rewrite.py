"""Instruments code: it asks a `Frame` before each step, and itself runs only the steps that no region has run.

With `F` for the frame, and steps 4 to 7, the statement `y = f(x)` becomes:

    if F.next <= 7:
        if F.as_written(4):
            y = f(x)
            F.finished()
        elif F.next <= 7:
            if F.runs(4): F.gives(f)
            if F.runs(5): F.gives(x)
            if F.runs(6): F.gives(F.take(4)(F.take(5)))
            if F.runs(7): y = F.take(6)
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from fuser_magic.frontend.source.liveness import REFLECTIVE, names_bound, names_read
from fuser_magic.frontend.source.steps import Block, InPlace, Leave, Reread, Statement, Step, bodies_of

N = TypeVar("N", bound=ast.AST)

PLACEHOLDER = "\0frame\0"
"""A constant that is replaced after compiling: by the frame in a cell, or else by the `InstrumentedFunction`.

Reaching them through a constant adds no name to the user's namespace.
"""

DEEPEST_LOOPS = 5  # each instrumented loop takes three of the twenty blocks that Python lets nest
_DECLARATIONS = ast.Global, ast.Nonlocal, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Pass
_TIED_TO_THE_FRAME = ast.Await, ast.Yield, ast.YieldFrom, ast.NamedExpr


def can_be_skipped(node: ast.stmt) -> bool:
    """Whether a region may run this statement in Python's place."""
    return not isinstance(node, _DECLARATIONS) or (isinstance(node, ast.ImportFrom) and node.module != "__future__")


_START = "start"  # the prologue's one variable; it is renamed to something that no user can spell
_PROLOGUE = """
try:
    start = FUNCTION.start(lambda: [])
except FUNCTION.RecursionError:
    start = None
match start:
    case [start]:
        return start
    case None:
        del start
    case _:
        with start:
            del start
"""


class Rewriter:
    def __init__(self, function: str = "", variables: Sequence[str] = ()) -> None:
        self._function, self._variables = function, variables  # both are empty for a cell
        self._at: dict[str, Any] = {}  # the place in the source that new nodes get
        self._loops = 0
        self._test: ast.expr | None = None  # a part of the current `if` of which only the truth is needed
        self.deferred: list[ast.Lambda] = []

    def prologue(self, rewritten: list[ast.stmt], written: list[ast.stmt] | None, line: int) -> list[ast.stmt]:
        """A function's whole body. `start` chooses the instrumented code, the original code, or an immediate return."""
        module = ast.parse(_PROLOGUE.replace("FUNCTION", repr(PLACEHOLDER)))
        for node in ast.walk(module):
            vars(node).update({name: f".{_START}" for name in ("id", "name") if getattr(node, name, "") == _START})
            vars(node).update(at := {"lineno": line, "end_lineno": line, "col_offset": 0, "end_col_offset": 0})
        self._at = at
        attempt, choice = cast(list[Any], module.body)
        attempt.body[0].value.args[0].body = self._listed(self._variables)
        _, plainly, under_frame = choice.cases
        under_frame.body[0].body += rewritten
        if written is None:
            return [*attempt.body, *under_frame.body]
        plainly.body += written
        return [attempt, choice]

    def block(self, block: Block) -> list[ast.stmt]:
        return [self._statement(statement) for statement in block]

    def as_written(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [native for node in body for native in self._locate(node)._native_statement(node)]

    def _statement(self, statement: Statement) -> ast.stmt:
        node, (*leading, last) = statement.node, statement.steps
        if not can_be_skipped(node):
            return node
        indices = statement.indices
        self._test = _short_circuit_in(node.test) if isinstance(node, ast.If) else None
        if statement.blocks:
            body = self._either(leading, indices, last.operands[0]) if leading else []
            compound = self._compound(statement, self._taken(last, indices))
            body.append(self._if(self._locate(node)._ask("runs", last.index), compound))
        else:
            body = self._either(statement.steps, indices, node)
        return self._locate(node)._unless_done(last, body)

    def _either(self, steps: list[Step], indices: Mapping[ast.AST, int], whole: ast.expr | ast.stmt) -> list[ast.stmt]:
        """Emits the code twice, whole and step by step, for the frame to choose between."""
        one_by_one = [self._step(step, indices) for step in steps]
        self._locate(whole)
        if isinstance(whole, ast.expr):
            original = [self._do("holds", steps[-1].index, self._truth_of(whole) if self._test else whole)]
        else:
            original = self._native_statement(whole)
        written = [*original, self._do("finished")]
        return [self._if(self._ask("as_written", steps[0].index), written, [self._unless_done(steps[-1], one_by_one)])]

    def _step(self, step: Step, indices: Mapping[ast.AST, int]) -> ast.stmt:
        node = _replaced(step.node, self._taken(step, indices) | self._deferring(step))
        self._locate(step.node)
        match step:  # in a chain of methods, Python names the line of each
            case Step(ast.Call(ast.Attribute(end_lineno=int(line)) as method), [_, *_]) if line > node.lineno:
                node.lineno, node.col_offset = line, max((method.end_col_offset or 0) - len(method.attr), 0)
        if step.node is self._test:
            body = [self._do("gives", self._truth_of(node))]  # type: ignore[arg-type]
        elif isinstance(node, ast.expr):
            calls = (call for call in indices if isinstance(call, ast.Call))
            is_only = isinstance(node, ast.Starred) and any(call.args == [step.node] for call in calls)
            body = [self._do("gives", self._native_expression(node, is_only))]
        else:
            stores_item = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
            body = self._native_statement(node) + [self._do("gives", None)] * stores_item
        return self._if(self._ask("runs", step.index), body)

    def _truth_of(self, test: ast.expr) -> ast.expr:
        """`if a and b` asks for the truth of `a` once, where testing the value of `a and b` would ask again."""
        return ast.IfExp(test, self._constant(True), self._constant(False), **self._at)

    def _taken(self, step: Step, indices: Mapping[ast.AST, int]) -> dict[int, Any]:
        self._locate(step.node)
        method = "peek" if isinstance(step.node, Reread) else "take"
        taken: dict[int, Any] = {}
        for operand in step.operands:
            value: ast.expr = self._ask(method, indices[operand])
            if isinstance(operand, ast.Starred):
                value = ast.Starred(value, ast.Load(), **self._at)
            taken[id(operand)] = value
        return taken

    def _native_expression(self, node: ast.expr, is_only_argument: bool) -> ast.expr:
        """Python unpacks a call's only positional argument last, after it has evaluated the keywords."""
        match node:
            case InPlace():
                return self._ask(f"in_place_{type(node.op).__name__}", node.left, node.right)
            case Reread():
                node.target.ctx = ast.Load()
                return node.target
            case ast.Starred():
                return node.value if is_only_argument else ast.Tuple([node], ast.Load(), **self._at)
            case ast.JoinedStr([piece]):
                return piece
            case ast.JoinedStr(pieces):
                join = ast.Attribute(self._constant(""), "join", ast.Load(), **self._at)
                return ast.Call(join, [ast.List(pieces, ast.Load(), **self._at)], [], **self._at)
            case ast.FormattedValue():
                return ast.JoinedStr([node], **self._at)
        return node

    def _native_statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, Leave):
            return [self._do("leave_loop"), ast.Continue(**self._at)]
        if isinstance(node, ast.Return) and not self._function:
            assert node.value
            return [ast.Assign([self._field("result", ast.Store)], node.value, **self._at)]
        return [node]

    def _compound(self, statement: Statement, taken: dict[int, Any]) -> list[ast.stmt]:
        node = statement.node
        if isinstance(node, ast.For | ast.While):
            return [self._loop(statement, node, taken) if self._loops < DEEPEST_LOOPS else _replaced(node, taken)]
        blocks = [self.block(block) for block in statement.blocks]
        self._locate(node)
        if isinstance(node, ast.AsyncFor):
            blocks[0].insert(0, self._do("new_iteration"))
        blocks[0] = blocks[0] or [ast.Pass(**self._at)]
        return [_replaced(node, taken | dict(zip(map(id, bodies_of(node)), blocks)))]

    def _loop(self, statement: Statement, node: ast.For | ast.While, taken: Mapping[int, Any]) -> ast.stmt:
        """Runs iterations in batches, each instrumented or as written, so that a loop that cannot gain costs little."""
        self._loops += 1
        instrumented, orelse = map(self.block, statement.blocks)
        self._loops -= 1
        at = self._locate(node.iter if isinstance(node, ast.For) else node.test)._at
        if isinstance(node, ast.For):
            target, written = node.target, node.body
        else:
            target = self._field("iteration", ast.Store)
            written = [self._if(node.test, node.body, self._native_statement(Leave()))]

        def batch(body: list[ast.stmt]) -> list[ast.stmt]:
            return [ast.For(target, self._ask("batch"), body, [ast.Continue(**at)], **at)]

        plain = batch(written)
        if isinstance(node, ast.While):  # even counting iterations would slow down a short scalar body
            to_the_end = ast.While(node.test, node.body, self._native_statement(Leave()), **at)
            plain = [self._if(self._ask("is_scalar_loop"), [to_the_end], plain)]
        either = self._if(self._field("is_instrumented"), batch([self._do("new_iteration"), *instrumented]), plain)
        index = statement.steps[-1].index
        batches = ast.While(self._ask("has_iterations"), [either, ast.Break(**at)], orelse, **at)
        with_cleanup = ast.Try([batches], [], [], [self._do("end_loop")], **at)
        return self._if(self._ask("begin_loop", index, *taken.values()), [with_cleanup])

    def _deferring(self, step: Step) -> dict[int, Any]:
        """Outlines the parts that are evaluated conditionally or repeatedly into lambdas, so that each can fuse."""
        parts: list[ast.expr] = []
        node = holder = step.node
        match node:
            case ast.Call(_, [ast.GeneratorExp() as terms]) if terms not in step.operands:
                parts, holder = [terms.elt], terms
            case ast.BoolOp() | ast.IfExp():
                parts = _branches_of(node)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                parts = [node.elt]
            case ast.DictComp():
                parts = [node.value]
        wrapped: dict[int, Any] = {}
        for part in (part for part in parts if _is_worth_deferring(part, self._function)):
            at, no_parameters = self._locate(part)._at, ast.arguments([], [], None, [], [], None, [])
            self.deferred.append(ast.Lambda(no_parameters, part, **at))
            body = part
            if any(isinstance(each, ast.Call) for each in ast.walk(part)):  # the callee may look for any variable
                body = ast.IfExp(self._constant(True), part, self._listed(self._visible_in(holder, part)), **at)
            number, used = len(self.deferred) - 1, sorted({*names_read([part])}.intersection(self._variables))
            is_wanted = self._ask_holder("defers", number, ast.Lambda(no_parameters, self._listed(used), **at))
            deferred = self._ask_holder("deferred", number, ast.Lambda(no_parameters, body, **at))
            wrapped[id(part)] = ast.IfExp(is_wanted, ast.Call(deferred, [], [], **at), part, **at)
        return wrapped

    def _visible_in(self, holder: ast.AST, part: ast.expr) -> list[str]:
        """The variables of the frame that evaluates `part`. A comprehension's own frame has only those it uses."""
        clauses: list[ast.comprehension] = getattr(holder, "generators", [])
        targets, visible = names_bound(clause.target for clause in clauses), set(self._variables)
        if isinstance(holder, ast.GeneratorExp) or (clauses and sys.version_info < (3, 12)):
            inside = [part, getattr(holder, "key", part), *clauses[1:], *clauses[0].ifs]
            visible.intersection_update(names_read(inside))
        return sorted(visible | targets)

    def _listed(self, variables: Sequence[str]) -> ast.expr:
        return ast.List([ast.Name(name, ast.Load(), **self._at) for name in variables], ast.Load(), **self._at)

    def _ask_holder(self, method: str, *arguments: Any) -> ast.expr:
        """Calls a method of `PLACEHOLDER` itself, since a generator may outlive the frame of its function."""
        function = ast.Attribute(self._constant(PLACEHOLDER), method, ast.Load(), **self._at)
        return ast.Call(function, list(map(self._constant, arguments)), [], **self._at)

    def _locate(self, node: ast.AST) -> Rewriter:
        self._at = {name: getattr(node, name) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset")}
        return self

    def _constant(self, value: Any) -> ast.expr:
        return value if isinstance(value, ast.expr) else ast.Constant(value, **self._at)

    def _field(self, name: str, context: type[ast.expr_context] = ast.Load) -> ast.expr:
        """An attribute of the running frame."""
        frame = self._ask_holder("frame") if self._function else self._constant(PLACEHOLDER)
        return ast.Attribute(frame, name, context(), **self._at)

    def _ask(self, method: str, *arguments: Any) -> ast.expr:
        return ast.Call(self._field(method), list(map(self._constant, arguments)), [], **self._at)

    def _do(self, method: str, *arguments: Any) -> ast.stmt:
        return ast.Expr(self._ask(method, *arguments), **self._at)

    def _if(self, test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt] | None = None) -> ast.stmt:
        return ast.If(test, body, orelse or [], **self._at)

    def _unless_done(self, step: Step, body: list[ast.stmt]) -> ast.stmt:
        return self._if(ast.Compare(self._field("next"), [ast.LtE()], [self._constant(step.index)], **self._at), body)


def _short_circuit_in(test: ast.expr) -> ast.expr | None:
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _short_circuit_in(operand)
        case ast.BoolOp() | ast.IfExp() | ast.Compare(ops=[_, _, *_]):
            return test
    return None


def _branches_of(node: ast.expr) -> list[ast.expr]:
    """The operands of nested short-circuit operators. Outlining only these leaves the control flow unchanged."""
    match _short_circuit_in(node):
        case None:
            return [node]
        case jumping:
            parts = (part for part in ast.iter_child_nodes(jumping) if isinstance(part, ast.expr))
            return [branch for part in parts for branch in _branches_of(part)]


def _is_worth_deferring(part: ast.expr, function: str) -> bool:
    """A deferred part has a Python frame of its own, which recursion and `stacklevel` would count."""
    nodes = list(ast.walk(part))
    names = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "arg")}
    if names & {"super", "stacklevel", function, *REFLECTIVE} or any(isinstance(n, _TIED_TO_THE_FRAME) for n in nodes):
        return False
    return any(isinstance(node, ast.BinOp | ast.Call) for node in nodes)


def _replaced(node: N, replacements: Mapping[int, Any]) -> N:
    """A copy of `node` with some parts replaced. The keys of `replacements` are their `id`s."""

    def swap(part: Any) -> Any:
        if id(part) in replacements:
            return replacements[id(part)]
        if isinstance(part, list):
            return list(map(swap, part))
        if not isinstance(part, ast.AST) or (isinstance(part, ast.stmt) and part is not node):
            return part
        copy = type(part).__new__(type(part))
        vars(copy).update(vars(part), **{name: swap(value) for name, value in ast.iter_fields(part)})
        return copy

    swapped: N = swap(node) if replacements else node
    return swapped
