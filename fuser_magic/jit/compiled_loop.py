"""A translated loop in its inline cache: its guards, its machine code, and one run of it."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import traceback
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any

import numpy as np

from fuser_magic.backends.cpu.machine_code import library_of_loop
from fuser_magic.dump import dump
from fuser_magic.frontend.loops.function import DEPTH_LEFT, EXIT, LOGGED, THREADS, Exit
from fuser_magic.frontend.loops.iteration import indices_of
from fuser_magic.frontend.loops.state import LoopState
from fuser_magic.frontend.loops.translate import OBJECTS, REMAINDER, LoopRefusal, Translation
from fuser_magic.jit.background import Job
from fuser_magic.jit.threaded_loop import ThreadedLoop
from fuser_magic.program.ir import Program
from fuser_magic.program.python import CompiledProgram
from fuser_magic.runtime.float_errors import float_mode
from fuser_magic.runtime.interrupts import FLAGS, InterruptsHeld

_SPARE_FRAMES = 100  # for calls from C, which count against the limit too
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)


class CompiledLoop:
    function: Callable[[int, tuple[Any, ...]], int] | None = None
    balance = 0.0  # the seconds that its recent runs have saved, less what entering and leaving cost
    pause = paused_for = 0  # in batches, while it loses
    non_finite_exits = 0
    is_ready = False  # a run has seen that its job is done
    job: Job | None = None  # which compiles it
    _threaded: ThreadedLoop | None = None

    def __init__(self, program: Program, outcome: Translation | LoopRefusal, is_quiet: bool) -> None:
        self._guards: Callable[..., object] = CompiledProgram(program).run
        self.outcome, self.is_quiet = outcome, is_quiet

    @classmethod
    def refusing(cls, refusal: LoopRefusal, is_quiet: bool) -> CompiledLoop:
        return cls(Program(()), refusal, is_quiet)

    def objects_for(self, namespace: dict[str, Any], cells: Sequence[CellType], remainder: Any) -> Any:
        """None if a guard fails."""
        values = {REMAINDER: remainder}
        passes = self.is_quiet == float_mode().is_quiet and self._guards(namespace, cells, values, None) is True
        return values.get(OBJECTS, ()) if passes else None

    def compile(self) -> None:
        assert isinstance(self.outcome, Translation)
        dump("loop", self.outcome.source)
        self._library = library_of_loop(self.outcome.source, self.outcome.converts_ifs)
        if self.outcome.partitions:
            self._threaded = ThreadedLoop(self.outcome, self._library.address("tasks"))
        self.function = _SIGNATURE(self._library.address("loop"))

    def run(
        self,
        objects: tuple[Any, ...],
        remainder: Any,
        threads: int,
        reload: Callable[[], Any],
        finish: Callable[[LoopState, Exit], None],
    ) -> None:
        """An interrupt is raised only after `finish`, when all of the state is Python's again."""
        translation = self.outcome
        assert isinstance(translation, Translation) and self.function
        locks: list[Any] = []

        def may_go_on() -> bool:
            """The loop calls it every few milliseconds. Calling it has run signal handlers and other threads."""
            shared = [] if state.words[LOGGED] else locks  # an undo would also take back another thread's draws
            for lock in shared:
                lock.release()
            for lock in shared:
                lock.acquire()
            now = reload()
            is_same = now is not None and all(map(_is_same, objects, now))
            return is_same and not (FLAGS.arrived and held.is_in_main_thread)

        state = LoopState(translation.state, (may_go_on, [None], *objects))
        with InterruptsHeld() as held, contextlib.ExitStack() as stack:
            found = {id(lock := state.objects[place]): lock for place in translation.state.locks}
            for address in sorted(found):  # one order for all threads, so that none can deadlock
                stack.enter_context(found[address])
                locks.append(found[address])
            if translation.calls_python and not self.is_quiet:
                stack.enter_context(np.errstate(divide="raise", over="raise", invalid="raise"))
            try:
                state.words[THREADS] = threads
                if translation.recurses:
                    frames = sum(1 for _ in traceback.walk_stack(None))
                    state.words[DEPTH_LEFT] = sys.getrecursionlimit() - frames - _SPARE_FRAMES
                if self._threaded and threads > 1:
                    state.has_used_threads = self._threaded.run(state, indices_of(remainder), threads, may_go_on)
                self.function(state.address, state.objects)
            finally:
                state.write_back()
                finish(state, translation.exits[state.words[EXIT]])
                state.release()


def _is_same(first: Any, second: Any) -> bool:
    """The guards make some ints, such as addresses, anew on each run."""
    return first is second or (type(first) is type(second) is int and first == second)
