"""What `%load_ext` adds to a shell, and `%unload_ext` takes away."""

from __future__ import annotations

from typing import Any

from fuser_magic.notebook.magics import FuserMagics


def load_ipython_extension(shell: Any) -> None:
    shell.register_magics(FuserMagics(shell))


def unload_ipython_extension(shell: Any) -> None:
    pass
