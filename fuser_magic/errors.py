"""Errors that are the user's to fix. Anything else raised inside the compiler is our own fault."""

import os

_PACKAGE = os.path.dirname(__file__), "<fuser_magic"


class FuseError(Exception):
    """What the user asked for cannot be done."""


class ScheduleError(FuseError, ValueError):
    """A transform or a schedule breaks a rule."""


class DeviceError(FuseError):
    """The device that was asked for cannot be used."""


class UnfusedError(FuseError):
    """Array work could not be fused, and `--strict` forbids leaving it to NumPy."""


def hide_our_frames(error: BaseException) -> None:
    """Leaves only the user's frames, and their libraries', in the traceback. Follow it with a bare `raise`."""
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for kept in reversed([] if os.environ.get("FUSER_MAGIC_TRACEBACKS") else entries):
        if not kept.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.tb_next, entry = entry, kept
        error.__traceback__ = entry
