"""`%%fuse`, `%fuse`, `%autofuse` and `%fuse_cache`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import traitlets
from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand

from fuser_magic.notebook import arguments

if TYPE_CHECKING:
    from fuser_magic.notebook.running import CellRunner


@magics_class
class FuserMagics(Magics):
    quiet = traitlets.Bool(False, help="Show no report.").tag(config=True)
    time = traitlets.Bool(False, help="Also time the kernels against NumPy.").tag(config=True)
    device = traitlets.Enum(("auto", "cpu", "cuda"), "auto", help="Where kernels run.").tag(config=True)
    threads = traitlets.Int(None, min=1, allow_none=True, help="CPU threads; None for all that are allowed.").tag(
        config=True
    )
    fast_math = traitlets.Bool(False, help="Allow FMA contraction, reciprocals and reassociation.").tag(config=True)
    force = traitlets.Bool(False, help="Fuse even work too small to gain.").tag(config=True)
    strict = traitlets.Bool(False, help="Raise rather than leave array work unfused.").tag(config=True)
    static = traitlets.Bool(False, help="Show plain HTML instead of the widget.").tag(config=True)

    is_automatic = False
    _runner: CellRunner | None = None

    @property
    def runner(self) -> CellRunner:
        if self._runner is None:  # the compiler is imported by the first cell, and not by %load_ext
            from fuser_magic.notebook.running import CellRunner

            self._runner = CellRunner(self.shell)
        return self._runner

    def settings(self, line: str) -> dict[str, Any]:
        names = "quiet", "time", "device", "threads", "fast_math", "force", "strict", "static"
        return {name: getattr(self, name) for name in names} | arguments.parse(line)

    @no_var_expand  # type: ignore[untyped-decorator]
    @line_cell_magic  # type: ignore[untyped-decorator]
    def fuse(self, line: str, cell: str | None = None) -> Any:
        """Run NumPy or CuPy code as fused, compiled kernels. The code does what it did without the magic.

            %%fuse -o y --time
            e = np.exp(x - x.max(axis=-1, keepdims=True))
            y = e / e.sum(axis=-1, keepdims=True)

            %fuse y = a * b + c

        Whatever cannot be fused is run as written, and the report gives its line and the reason.
        `fuser_magic.last_report()` has the report as data, and `%config FuserMagics` sets defaults.

        """
        __tracebackhide__ = True
        if cell is not None:
            return self.runner.run(f"# %%fuse {line}\n{cell}", self.settings(line))
        line, statement = arguments.split_statement(line)
        if not statement:
            raise UsageError("%fuse takes a statement on the same line. For a whole cell, start it with %%fuse.")
        return self.runner.run(statement, self.settings(line))

    fuse.__doc__ = f"{fuse.__doc__}{arguments.parser().format_help()}".replace("\n        ", "\n")

    @line_magic  # type: ignore[untyped-decorator]
    def fuse_cache(self, line: str) -> None:
        """Show the cache of compiled kernels, or empty it with `%fuse_cache clear`."""
        from fuser_magic.runtime import kernel_cache

        action = line.strip().lstrip("-").lower()
        if action not in ("", "show", "clear"):
            raise UsageError(f"%fuse_cache takes show or clear, not {line.strip()!r}.")
        if action == "clear":
            kernel_cache.clear()
            self.runner.forget()
        print(kernel_cache.describe())
