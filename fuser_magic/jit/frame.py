"""What rewritten code asks before each step. There is one frame for each run of a cell or call of a function."""

from __future__ import annotations

import ast
import operator
import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from types import CellType, FunctionType, TracebackType
from typing import TYPE_CHECKING, Any, Self

from fuser_magic.errors import hide_our_frames
from fuser_magic.frontend.tracer.expressions import OPERATORS
from fuser_magic.frontend.tracer.reachable import names_that_functions_read
from fuser_magic.jit.batches import ENDLESS, LoopBatches
from fuser_magic.jit.compiled_region import CompiledRegion
from fuser_magic.jit.inline_cache import InlineCache
from fuser_magic.jit.instrumented import InstrumentedCode, InstrumentedFunction
from fuser_magic.jit.observer import Observer
from fuser_magic.timing.overhead import metered

if TYPE_CHECKING:
    from fuser_magic.jit.session import Session


class Frame:
    next = 0  # the steps before this one are done
    result: Any = None
    is_instrumented = True
    iteration: None = None
    _native_until = 0  # the steps before this one are Python's...
    _clear_until = 0  # ...and those before this one hold no surprise
    _step = 0

    def __init__(
        self,
        session: Session,
        code_unit: InstrumentedCode,
        namespace: dict[str, Any],
        variables: Sequence[str],
        cells: Sequence[CellType],
    ) -> None:
        self.session, self.code_unit, self.source, self.sites = (
            session,
            code_unit,
            code_unit.source,
            session.sites_of(code_unit),
        )
        self.namespace, self.variables, self.cells = namespace, variables, cells
        self.values: dict[int, Any] = {}  # of steps, until the step that uses each takes it
        self.take, self.peek, self.holds = self.values.pop, self.values.__getitem__, self.values.__setitem__

    @classmethod
    def metered_for(cls, session: Session) -> type[Self]:
        return metered(cls) if session.timing else cls  # type: ignore[arg-type]

    @classmethod
    def of(cls, session: Session, code_unit: InstrumentedFunction, variables: FunctionType) -> Self:
        """`variables` is a closure over all of a call's."""
        return cls.metered_for(session)(
            session, code_unit, variables.__globals__, variables.__code__.co_freevars, variables.__closure__ or ()
        )

    def __enter__(self) -> None:
        assert isinstance(self.code_unit, InstrumentedFunction)
        self._token = self.code_unit.running.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._token.var.reset(self._token)
        self.values.clear()
        if error is not None:
            hide_our_frames(error)

    @cached_property
    def _observer(self) -> Observer:
        return Observer(self.session, self.code_unit, self.source)

    @cached_property
    def names_that_functions_read(self) -> frozenset[str]:
        return names_that_functions_read(self.namespace)

    @property
    def runs_once(self) -> bool:
        return not (self.source.function or self.session.loops)

    def as_written(self, index: int) -> bool:
        """At the start of a statement: whether to run it whole, with no look at its steps."""
        if self.next > index:
            return False
        self.values.clear()  # an exception may have left some
        if index >= self._native_until and self._attempt(index):
            return False
        statement = self.code_unit.statement(index)
        if statement.steps[-2 if statement.blocks else -1].index >= self._clear_until:
            return False
        self._observer.before_statement(statement)
        return True

    def finished(self) -> None:
        self._observer.after_statement()

    def runs(self, index: int) -> bool:
        """Whether Python is to take this step."""
        if self.next > index or (index >= self._native_until and self._attempt(index)):
            return False
        self._step = index
        self._observer.before_step(index, self.values, is_clear=index < self._clear_until)
        return True

    def gives(self, value: Any) -> None:
        self._observer.after_step(value)
        if isinstance(self.code_unit.steps[self._step].node, ast.expr):
            self.values[self._step] = value

    def defers(self, number: int, variables: FunctionType) -> bool:
        return self.code_unit.defers(number, variables)

    def deferred(self, number: int, part: FunctionType) -> FunctionType:
        return self.code_unit.deferred(number, part)

    def begin_loop(self, index: int, iterable: Any = ENDLESS) -> bool:
        session = self.session
        session.loops.append(LoopBatches(session, iterable, session.policy.watches((self.code_unit, "loop", index))))
        return True

    def has_iterations(self) -> bool:
        loop = self.session.loops[-1]
        if loop.is_done:
            self.new_iteration()
            return False
        loop.next_batch()
        self.is_instrumented = loop.is_instrumented
        return True

    def gives_up(self) -> bool:
        return self.session.loops[-1].is_scalar

    def batch(self) -> Iterable[Any]:
        return self.session.loops[-1].batch

    def new_iteration(self) -> None:
        self.next = self._native_until = 0

    def bind(self, name: str, value: Any) -> None:
        if name in self.variables:
            self.cells[self.variables.index(name)].cell_contents = value
        else:
            self.namespace[name] = value

    def leave_loop(self) -> None:
        self.session.loops[-1].leave()

    def end_loop(self) -> None:
        self.session.loops.pop().close()

    def leave_to_python(self, plan: CompiledRegion, refusal: str = "", *, meets_error: bool = False) -> None:
        """A plan calls this if it has no array work, or with the reason why it does not do it."""
        region = plan.region
        self._native_until, self._clear_until = region.end, region.end if refusal else region.clear_until
        declined = region.work if refusal else ()
        self._observer.explain(refusal or region.reason, declined, meets_error or region.expects_error)

    def _attempt(self, index: int) -> bool:
        """Runs a region from this step, or else notes how far Python is to go."""
        site = self.sites.get(index) or self.sites.setdefault(index, InlineCache(index))
        for plan in site.plans:
            if plan.run(self):
                return self.next > index
        reason, started = "its shapes or types keep changing", time.perf_counter()
        if site.may_trace(self):
            try:
                plan = site.trace(self)
            except Exception as error:
                reason = self.session.excuse(error)
            else:
                self.session.capture_seconds += time.perf_counter() - started
                if plan.run(self):
                    return self.next > index
                del site.plans[0]  # its own guards fail, as where fetching a value raises
                reason = plan.region.reason or reason
        self._native_until, self._clear_until = index + 1, 0
        self._observer.explain(reason)
        if not self.runs_once:
            self._native_until = self.code_unit.statement(index).steps[-1].index + 1
        return False


for _node, _name in OPERATORS.items():
    setattr(Frame, f"in_place_{_node}", staticmethod(getattr(operator, f"__i{_name}__")))
