"""A progress bar for work that turns out to be long."""

from __future__ import annotations

import time
from html import escape

from IPython.display import DisplayHandle, display

from fuser_magic.display.show import notebook_kernel


class Progress:
    """Call it with a label and a fraction. It shows nothing until `delay` seconds have passed, and clears itself."""

    def __init__(self, delay: float = 2.0) -> None:
        self._due = time.monotonic() + delay
        self._handle: DisplayHandle | None = None

    def __call__(self, label: str, fraction: float) -> None:
        if time.monotonic() < self._due or notebook_kernel() is None:
            return
        self._due, fraction = time.monotonic() + 0.2, min(fraction, 1.0)
        bar = f'<label><progress value="{fraction:.2f}"></progress> {escape(label)}</label>'
        bundle = {"text/html": bar, "text/plain": f"{label}: {fraction:.0%}"}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=True)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._handle:
            self._handle.update({"text/plain": ""}, raw=True)
