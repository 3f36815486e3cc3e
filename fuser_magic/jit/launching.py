"""What a plan calls once its guards have passed. Each returns False or None if Python is to do the work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from fuser_magic.loops.ir import Fault
from fuser_magic.program.backend import swapped
from fuser_magic.runtime.float_errors import float_mode, is_for_numpy_to_raise, warnings_raise
from fuser_magic.timing.regions import time_region

if TYPE_CHECKING:
    from fuser_magic.jit.compiled_region import CompiledRegion
    from fuser_magic.jit.frame import Frame

Arrays: TypeAlias = tuple[Any, ...]

NO_MEMORY = "there is not enough memory"


def admit(frame: Frame, plan: CompiledRegion) -> bool:
    mode = float_mode()
    if mode.watches_underflow:
        refusal = "np.errstate watches for underflow, which kernels do not report"
    elif plan.region.writes and not mode.is_quiet and (mode.interrupts or warnings_raise()):
        refusal = "it writes in place, and a floating-point error is set to raise"
    elif plan.region.discards and not mode.is_quiet and (mode.interrupts or warnings_raise()):
        refusal = "not all that it computes is used, and a floating-point error is set to raise"
    elif mode.interrupts and frame.session.options.device == "cuda" and not plan.region.on_gpu:
        refusal = "np.errstate acts on floating-point errors, which GPU kernels do not report"
    elif plan.is_ready or not (refusal := frame.session.make_ready(plan, frame)):
        return True
    frame.leave_to_python(plan, refusal)
    return False


def launch(frame: Frame, plan: CompiledRegion, arrays: Arrays, scalars: tuple[Any, ...]) -> Sequence[Fault] | None:
    """Returns the faults to warn of."""
    last = launch_loop(frame, plan, arrays, scalars)
    return last and last[0]


def launch_loop(
    frame: Frame, plan: CompiledRegion, arrays: Arrays, scalars: tuple[Any, ...]
) -> tuple[Sequence[Fault], Arrays] | None:
    """Like `launch`, but takes further turns too where it can. Also returns the arrays that the last turn had."""
    session, program, mode = frame.session, plan.program, float_mode()
    assert program
    if (counters := session.counters.get(plan)) is None:
        counters = session.counters[plan] = program.new_counters()
        if session.options.dry_run:
            return (), arrays
        if session.timing:
            session.timings[plan] = time_region(frame, plan, arrays, scalars)
    session.policy.launches += 1
    try:
        if plan.loop_variable is None or session.loops[-1].iterations_left < 3 or mode.interrupts or warnings_raise():
            faults = program.run(arrays, scalars, counters, session.options.threads, mode.is_quiet)
        else:
            faults, arrays = _take_many_iterations(frame, plan, arrays, scalars, mode.is_quiet)
    except MemoryError:
        frame.leave_to_python(plan, NO_MEMORY, meets_error=True)
        return None
    if faults and is_for_numpy_to_raise(faults):
        frame.leave_to_python(plan, "the data holds something that NumPy reports itself", meets_error=True)
        return None
    return faults, arrays


def _take_many_iterations(
    frame: Frame, plan: CompiledRegion, arrays: Arrays, scalars: tuple[Any, ...], quiet: bool
) -> tuple[Sequence[Fault], Arrays]:
    """Inputs and results change places after each turn. The loop's variable ends at the last turn that was taken."""
    session, swaps, own = frame.session, plan.region.swaps or (), list(arrays)
    assert plan.program and plan.loop_variable
    for source, _ in swaps:  # the first input is the user's, and must stay as it is
        own[source] = arrays[source].copy(order="K")
    loop, counters = session.loops[-1], session.counters[plan]
    faults, iterations = plan.program.repeat(
        tuple(own), scalars, counters, loop.iterations_left + 1, swaps, session.options.threads, quiet
    )
    if iterations == 1:
        return faults, arrays
    frame.bind(plan.loop_variable, loop.skip(iterations - 1))
    return faults, swapped(tuple(own), () if iterations % 2 else swaps)
