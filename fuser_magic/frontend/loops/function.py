"""The native function of a loop: its state, its exits, and the undo log that makes each statement atomic.

Its signature is `loop(state, objects)`. `state` is an array of words that Python reads afterwards, and `objects` is a
tuple of all that the function refers to. So the code holds no address, and can be cached on disk.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fuser_magic.backends.cpu.builder import INDEX, DType, Function, Module, Operand, Register, type_name
from fuser_magic.backends.cpu.pointers import Pointer
from fuser_magic.backends.cpu.target import host
from fuser_magic.frontend.source.steps import Statement
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.runtime import c_api

Checks = Literal["none", "fast", "precise"]
"""The fast variant deoptimises on any result that is not finite, and the precise one only where NumPy would warn."""

EXIT, CHECK, WORK, POLLS, LOG, LOGGED = range(6)  # the first words of the state
POLL, BUFFERS = range(2)  # the first objects
WORK_PER_POLL = 1 << 23
LOG_ENTRIES, LOG_SLACK = 1 << 14, 1 << 13  # straight-line code cannot fill the slack, and so tests for no room


class Cause(enum.Enum):
    END = "the loop is done, or is left by `break` or `return`"
    POLL = "an interrupt has come, or another thread has changed an input"
    CHECK = "Python is to raise, warn or take a rare case"
    NOT_FINITE = "the fast variant has met infinity or NaN"
    UNSUPPORTED = "the statement is not compiled"


class Exit(NamedTuple):
    """Where Python goes on: before a statement, or at the head of a loop."""

    statement: Statement
    is_at_head: bool
    cause: Cause = Cause.END
    reason: str = ""


@dataclass
class Facts:
    """What one pass over the loop learns too late to use. Passes repeat until one learns nothing."""

    heads: dict[Hashable, Any] = field(default_factory=dict)  # the layouts of the variables at each loop's head
    known: set[Hashable] = field(default_factory=set)
    has_grown: bool = False

    def learn(self, *fact: Hashable) -> None:
        self.has_grown |= fact not in self.known
        self.known.add(fact)

    def knows(self, *fact: Hashable) -> bool:
        return fact in self.known

    def about(self, *subject: Hashable) -> list[Any]:
        """The last parts of the facts that start so, in an order that does not depend on addresses."""
        return sorted((fact[-1] for fact in self.known if fact[:-1] == subject), key=str)  # type: ignore[index]


class LoopFunction(Function):
    resume: Exit  # where Python would go on now

    def __init__(self, facts: Facts, checks: Checks) -> None:
        super().__init__(Module(host()), "i64 @loop(i64 %state, i64 %objects)")
        self.module.functions.append(self)
        self.facts, self.checks = facts, checks
        self.words = [0] * (LOGGED + 1)  # the state, as it starts
        self.objects: list[Any] = [None, None]
        self.exits: dict[Exit, int] = {}
        self.position: Hashable = None  # the innermost statement, and the calls that lead to it
        self.effects: set[Hashable] = set()  # the positions that have had effects since `resume`
        self.work = 0.0  # of the innermost loop's body, in units of one simple Python operation
        self.nested_work = 0.0  # of the loops inside it, with all their likely iterations
        self.largest = 0.0  # the most elements that one array operation is likely to have
        self.is_beyond_regions = False  # it does something that would be a graph break
        self.has_helpers: set[Statement] = set()
        self.calls_python = self.logs_references = False
        self._externals: dict[int, int] = {}
        self._prologue: list[str] = []
        self.emit("br label %inputs")
        self.start_block("start")
        self.spent = self.variable(self.word(0))  # the work since the last poll

    # The state and the objects

    def word(self, value: Operand) -> Register:
        return value if isinstance(value, Register) else self.constant(value, INDEX)

    def new_words(self, count: int) -> int:
        self.words += [0] * count
        return len(self.words) - count

    def address_in_state(self, place: int) -> Register:
        return self.parameter("state") + 8 * place

    def state(self, place: int) -> Pointer:
        return Pointer.at(self.address_in_state(place))

    def read(self, address: Register, offset: int = 0, dtype: DTypeLike = INDEX) -> Register:
        return Pointer.at(address + offset if offset else address, np.dtype(dtype)).load()

    def write(self, address: Register, value: Register) -> None:
        pointer = self.assign(f"inttoptr {address} to {value.type}*")
        self.emit(f"store {value}, {value.type}* {pointer}, align 1")

    def place_of(self, value: Any) -> int:
        """Among the objects. A `Guarded` stands for what it is on each run."""
        if not any(value is known for known in self.objects[BUFFERS + 1 :]):
            self.objects.append(value)
        return next(n for n, known in enumerate(self.objects) if known is value and n > BUFFERS)

    def object(self, place: int) -> Register:
        return self.read(self.parameter("objects"), c_api.TUPLE_ITEMS + 8 * place)

    def pointer_to(self, value: Any) -> Register:
        return self.object(self.place_of(value))

    def external(self, address: int) -> Register:
        """A word that differs from one process to the next."""
        if address not in self._externals:
            self._externals[address] = len(self.words)
            self.words.append(address)
        return self.state(self._externals[address]).load()

    def external_function(self, name: str) -> Register:
        if not (address := c_api.address_of(name)):
            raise GraphBreak(f"this build does not export `{name}`")
        return self.external(address)

    def call_c(self, function: str | int, *operands: Operand, result: DType = INDEX, is_void: bool = False) -> Register:
        arguments = list(map(self.word, operands))
        address = self.external_function(function) if isinstance(function, str) else self.external(function)
        returned = "void" if is_void else type_name(result)
        callee = self.assign(f"inttoptr {address} to {returned} ({', '.join(each.type for each in arguments)})*")
        call = f"call {returned} {callee}({', '.join(map(str, arguments))})"
        if is_void:
            self.emit(call)
        return self.word(0) if is_void else self.value(call, result)

    def on_stack(self, words: Sequence[Operand]) -> Register:
        """The address of a C array."""
        pointer = Pointer.on_stack(self, INDEX, max(len(words), 1))
        for place, word in enumerate(words):
            (pointer + place).store(self.word(word))
        return pointer.address

    # Exits

    def _label_of(self, cause: Cause, reason: str) -> str:
        for position in self.effects:
            self.facts.learn("undone", position)
        return f"exit.{self.exits.setdefault(self.resume._replace(cause=cause, reason=reason), len(self.exits))}"

    def exit(self, cause: Cause, reason: str = "") -> None:
        self.emit(f"br label %{self._label_of(cause, reason)}")

    def exit_if(self, condition: Register, reason: str, cause: Cause = Cause.CHECK) -> None:
        """Deoptimises if the condition holds in any lane."""
        passed, weights = self.fresh("passed"), '!prof !{!"branch_weights", i32 1, i32 2000}'
        self.emit(f"br {condition.any()}, label %{passed}.not, label %{passed}, {weights}")
        self.start_block(f"{passed}.not")
        self.state(CHECK).store(self.word(self._names))  # so that LLVM does not merge tests into slower logic
        self.exit(cause, reason)
        self.start_block(passed)

    @contextmanager
    def in_prologue(self) -> Iterator[None]:
        """For straight-line code that runs once, before the loop."""
        self._lines, self._prologue = self._prologue, self._lines
        try:
            yield
        finally:
            self._lines, self._prologue = self._prologue, self._lines

    def finish(self) -> str:
        self.start_block("inputs")
        self._lines += [*self._prologue, "  br label %start"]
        for number in self.exits.values():
            self.start_block(f"exit.{number}")
            self.state(EXIT).store(self.word(number))
            self.emit("br label %leave")
        self.start_block("leave")
        self.state(WORK).store(self.state(WORK).load() + self.spent.get())
        self.emit("ret i64 0")
        return str(self.module)

    def mark(self) -> tuple[int, str]:
        return len(self._lines), self.block

    def rewind(self, mark: tuple[int, str]) -> None:
        """Forgets the code since the mark."""
        del self._lines[mark[0] :]
        self.block = mark[1]

    def poll(self) -> None:
        """Ends an iteration. Every few milliseconds Python gets a moment, for signals and for other threads."""
        self.spent.set(spent := self.spent.get() + max(int(self.work), 1))
        with self.when(spent > WORK_PER_POLL, rare=True):
            self.state(WORK).store(self.state(WORK).load() + spent)
            self.state(POLLS).store(self.state(POLLS).load() + 1)
            self.spent.set(self.word(0))
            answer = self.call_c("PyObject_CallObject", self.object(POLL), 0)
            self.call_c("Py_DecRef", answer, is_void=True)
            self.exit_if(answer.differs(self.pointer_to(True)), "", Cause.POLL)

    def hasten_poll(self, work: Operand) -> None:
        """For work that takes as long in Python, and so does not count as a gain."""
        self.spent.set(self.spent.get() + work)
        self.state(WORK).store(self.state(WORK).load() - work)

    # The undo log. An entry is an address, the word that was there, and how many of its bytes count.

    def has_effect(self) -> bool:
        """Call it after the last exit that precedes an effect. It says whether the effect must be logged."""
        self.effects.add(self.position)
        return self.is_logging

    @property
    def is_logging(self) -> bool:
        return self.facts.knows("undone", self.position)

    def log(self, address: Register, old: Operand, size: Operand) -> None:
        count = self.state(LOGGED).load()
        entry = Pointer.at(self.state(LOG).load()) + count * 3
        for place, word in enumerate((address, old, size)):
            (entry + place).store(self.word(word))
        self.state(LOGGED).store(count + 1)

    def log_bytes(self, address: Register, size: int) -> None:
        for offset in range(0, size, 8):
            part = min(size, 8)
            self.log(address + offset, self.read(address, offset, f"u{part}").convert(INDEX), part)

    def reserve_log(self, entries: Operand) -> None:
        full = self.state(LOGGED).load() + entries > LOG_ENTRIES
        self.exit_if(full, "one statement changes more than can be undone", Cause.UNSUPPORTED)

    def commit(self) -> None:
        """Ends a statement, whose effects then stay."""
        if any(self.facts.knows("undone", position) for position in self.effects):
            if self.logs_references:
                with self.count(self.word(0), self.state(LOGGED).load()) as number:
                    entry = Pointer.at(self.state(LOG).load()) + number * 3
                    with self.when((entry + 2).load() < 0):
                        self.call_c("Py_DecRef", (entry + 1).load(), is_void=True)
            self.state(LOGGED).store(self.word(0))
        self.effects, self.logs_references = set(), False
