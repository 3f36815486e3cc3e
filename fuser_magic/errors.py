"""Errors that are the user's to fix. Anything else raised inside the compiler is our own fault."""


class FuseError(Exception):
    """What the user asked for cannot be done."""


class ScheduleError(FuseError, ValueError):
    """A transform or a schedule breaks a rule."""


class UnfusedError(FuseError):
    """Array work could not be fused, and `--strict` forbids leaving it to NumPy."""
