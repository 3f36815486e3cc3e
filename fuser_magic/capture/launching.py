"""What a plan calls once its guards have passed. Each returns False if Python is to do the work after all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fuser_magic.capture.float_errors import float_mode, is_for_numpy_to_raise, warn_of, warnings_raise
from fuser_magic.capture.timing import time_against_numpy
from fuser_magic.loops.ir import Fault

if TYPE_CHECKING:
    from fuser_magic.capture.frame import Frame
    from fuser_magic.capture.plan import Plan

NO_MEMORY = "there is not enough memory"


def admit(frame: Frame, plan: Plan) -> bool:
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


def launch(frame: Frame, plan: Plan, arrays: tuple[Any, ...], scalars: tuple[Any, ...]) -> bool:
    session, program, mode = frame.session, plan.program, float_mode()
    assert program
    if (tally := session.tallies.get(plan)) is None:
        tally = session.tallies[plan] = program.new_tally()
        if session.options.dry_run:
            return True
        if plan.ending:
            session.timings[plan] = time_against_numpy(plan, arrays, scalars, session)
    session.policy.launches += 1
    try:
        if plan.loop is None or session.loops[-1].turns_left < 3 or mode.interrupts or warnings_raise():
            faults = program.run(arrays, scalars, tally, session.options.threads, mode.is_quiet)
        else:
            faults = _take_many_turns(frame, plan, arrays, scalars, mode.is_quiet)
    except MemoryError:
        frame.leave_to_python(plan, NO_MEMORY, meets_error=True)
        return False
    if faults:
        if is_for_numpy_to_raise(faults):
            frame.leave_to_python(plan, "the data holds something that NumPy reports itself", meets_error=True)
            return False
        warn_of(faults, frame.source.filename, frame.namespace)
    return True


def _take_many_turns(
    frame: Frame, plan: Plan, arrays: tuple[Any, ...], scalars: tuple[Any, ...], quiet: bool
) -> Sequence[Fault]:
    """Inputs and results change places after each turn, so after an odd number the results are where they belong.

    Where a turn binds names, as in `old = x`, the last is taken by itself, since it is the one whose bindings stay.
    """
    session, swaps, own = frame.session, plan.region.swaps or (), list(arrays)
    assert plan.program
    left = session.loops[-1].turns_left
    turns = left - 1 + left % 2 if plan.region.rebinds else left + 1
    for source, _ in swaps:  # the first input is the user's, and must stay as it is
        own[source] = arrays[source].copy(order="K")
    faults = plan.program.repeat(
        tuple(own), scalars, session.tallies[plan], turns, swaps, session.options.threads, quiet
    )
    if plan.region.rebinds:
        session.loops[-1].skip(turns - 1)
    else:
        frame.took_every_turn(plan)
    return faults
