"""Prints the table of docs/accuracy.md. Run it from the repository's root, optionally with function names."""

import sys

import numpy as np

sys.path.extend([".", "tests/math"])

from elementwise import TARGETS
from ulp_error import APPROXIMATE, uses_mpmath, worst_errors


def row(name: str) -> str:
    cells = [f"`{name}`"]
    for dtype in (np.float32, np.float64):
        worst = worst_errors(name, dtype, 40_000 if uses_mpmath(name, dtype) else 2_000_000, TARGETS)
        for has_fma in (True, False):
            errors = [worst[label][0] for label, target in TARGETS.items() if target.has_fma == has_fma]
            cells.append(f"{max(errors):.1f}" if errors else "")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Function | float32 | without FMA | float64 | without FMA |\n|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or APPROXIMATE:
        print(row(name), flush=True)
