"""Regenerates fuser_magic/backends/cpu/math/coefficients.py: minimax fits by the Remez exchange, and split constants.

Run it from the repository's root. It prints each fit's worst error in units of the format's rounding error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import mpmath as mp  # type: ignore[import-untyped]

Real: TypeAlias = Any  # mpmath has no type annotations

OUTPUT = Path("fuser_magic/backends/cpu/math/coefficients.py")
PRECISION = {4: 24, 8: 53}
GRID_POINTS = 600

mp.mp.prec = 256


@dataclass(frozen=True)
class Fit:
    """An approximation of `function` that minimises the largest `weight * error` over `interval`.

    The weight turns an error of the fit into the relative error of the function that is built on it.
    """

    name: str
    meaning: str
    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    interval: tuple[float, float]
    terms: dict[int, int]  # by item size
    denominator_terms: int = 0  # besides the leading 1


def evaluate(coefficients: Sequence[Real], x: Real) -> Real:
    total = mp.mpf(0)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def alternating_peaks(errors: Sequence[Real], count: int) -> list[int]:
    """Where the error peaks in each run of one sign, less the smaller ends if there are too many runs."""
    peaks = [0]
    for index, error in enumerate(errors):
        if (error > 0) != (errors[peaks[-1]] > 0):
            peaks.append(index)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = index
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(fit: Fit, terms: int) -> tuple[list[Real], list[Real], Real]:
    """The numerator, the denominator and the worst weighted error."""
    low, high = fit.interval
    grid = [low + (high - low) * mp.sin(mp.pi / 2 * (i + 0.5) / GRID_POINTS) ** 2 for i in range(GRID_POINTS)]
    targets, weights = [fit.function(x) for x in grid], [abs(fit.weight(x)) for x in grid]
    unknowns = terms + fit.denominator_terms + 1
    nodes = [int((i + 0.5) * GRID_POINTS / unknowns) for i in range(unknowns)]
    denominator = [mp.mpf(1)]
    for _ in range(40):
        # P - f Q = ±level Q / weight at the nodes, which is linear if the Q on the right is the previous one.
        for _ in range(6 if fit.denominator_terms else 1):
            rows = [
                [grid[node] ** power for power in range(terms)]
                + [-targets[node] * grid[node] ** (power + 1) for power in range(fit.denominator_terms)]
                + [(-1) ** i * evaluate(denominator, grid[node]) / weights[node]]
                for i, node in enumerate(nodes)
            ]
            *solution, level = mp.lu_solve(rows, [targets[node] for node in nodes])
            numerator, denominator = solution[:terms], [mp.mpf(1), *solution[terms:]]
        errors = [
            w * (evaluate(numerator, x) / evaluate(denominator, x) - f) for x, f, w in zip(grid, targets, weights)
        ]
        worst = max(map(abs, errors))
        if worst < 1.01 * abs(level):
            return numerator, denominator, worst
        nodes = alternating_peaks(errors, unknowns)
    raise ArithmeticError(f"{fit.name} does not converge")


def rounded(number: Real, bits: int) -> float:
    with mp.workprec(bits):
        return float(+number)


def split(number: Real, *widths: int) -> list[float]:
    """Floats of the given numbers of bits, whose sum approaches `number`."""
    parts = []
    for bits in widths:
        parts.append(rounded(number, bits))
        number -= parts[-1]
    return parts


def of_square(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
    return lambda z: function(mp.sqrt(z))


def odd_fit(name: str, function: Callable[[Real], Real], limit: float, terms: dict[int, int]) -> Fit:
    meaning = f"{name.lower()}(x) = x + x^3 P(x^2)"
    tail, weight = of_square(lambda x: (function(x) - x) / x**3), of_square(lambda x: x**3 / function(x))
    return Fit(name, meaning, tail, weight, (0, limit**2), terms)


def erfcx(x: Real) -> Real:
    return mp.exp(x * x) * mp.erfc(x)


def stirling_tail(x: Real) -> Real:
    return mp.loggamma(x) - (x - 0.5) * (mp.log(x) - 1)


HALF_LN2 = 0.3467  # each with a margin for the rounding of the reduction
QUARTER_PI = 0.79

FITS = [
    Fit(
        "EXP",
        "exp(x) = 1 + x P(x)",
        lambda x: mp.expm1(x) / x,
        lambda x: x / mp.exp(x),
        (-HALF_LN2, HALF_LN2),
        {4: 5, 8: 10},
    ),
    Fit(
        "EXPM1",
        "expm1(x) = x + x^2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        (-HALF_LN2, HALF_LN2),
        {4: 5, 8: 10},
    ),
    Fit(
        "LOG1P",
        "log1p(x) = x + x^2 P(x)",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
        (-0.25, 0.5),
        {4: 8},
    ),
    Fit(
        "LOG_RATIO",
        "log((1 + x) / (1 - x)) = 2 x + x^3 P(x^2)",
        of_square(lambda x: 2 * (mp.atanh(x) - x) / x**3),
        lambda z: z / 2,
        (0, 0.04),
        {8: 7},
    ),
    Fit(
        "LOG_RATIO_EXTENDED",
        "log((1 + x) / (1 - x)) = 2 x + 2/3 x^3 + x^5 P(x^2)",
        of_square(lambda x: 2 * (mp.atanh(x) - x - x**3 / 3) / x**5),
        lambda z: z**2 / 2,
        (0, 0.04),
        {4: 3, 8: 8},
    ),
    Fit("CBRT", "cbrt(x) = P(x), roughly", mp.cbrt, lambda x: 1 / mp.cbrt(x), (0.375, 3), {4: 5, 8: 4}),
    odd_fit("SIN", mp.sin, QUARTER_PI, {4: 3, 8: 6}),
    Fit(
        "COS",
        "cos(x) = 1 + x^2 P(x^2)",
        of_square(lambda x: (mp.cos(x) - 1) / x**2),
        of_square(lambda x: x**2 / mp.cos(x)),
        (0, QUARTER_PI**2),
        {4: 3, 8: 6},
    ),
    odd_fit("TAN", mp.tan, QUARTER_PI, {4: 6, 8: 14}),
    odd_fit("ARCSIN", mp.asin, 0.5, {4: 5, 8: 12}),
    odd_fit("ARCTAN", mp.atan, 1, {4: 8, 8: 19}),
    Fit(
        "ERF",
        "erf(x) = -expm1(-x - x P(x))",
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        (0, 4),
        {4: 8},
    ),
    Fit(
        "ERF_RATIONAL",
        "erf(x) = -expm1(-x - x P(x) / Q(x))",
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        (0, 6),
        {8: 8},
        denominator_terms=6,
    ),
    Fit(
        "ERFC",
        "erfc(x) = exp(-x^2) / (1 + sqrt(pi) x - x P(x) / Q(x))",
        lambda x: mp.sqrt(mp.pi) - (1 / erfcx(x) - 1) / x,
        lambda x: x * erfcx(x),
        (0, 28),
        {8: 9},
        denominator_terms=10,
    ),
    Fit(
        "GAMMALN_NEAR_TWO",
        "gammaln(2 + x) = (1 - euler) x + x^2 P(x)",
        lambda x: (mp.loggamma(2 + x) - (1 - mp.euler) * x) / x**2,
        lambda x: x**2 / mp.loggamma(2 + x),
        (-0.5, 1),
        {8: 20},
    ),
    Fit(
        "STIRLING",
        "gammaln(x) = (x - 1/2) (log(x) - 1) + (log(2 pi) - 1) / 2 + P(1 / x^2) / x",
        of_square(lambda u: (stirling_tail(1 / u) - (mp.log(2 * mp.pi) - 1) / 2) / u),
        of_square(lambda u: u / mp.loggamma(1 / u)),
        (0, 1 / 9),
        {8: 10},
    ),
]

# A short part leaves room for its product with a small integer to be exact.
SPLIT_CONSTANTS = [
    ("LN2", "log(2), with a short first part", {4: split(mp.ln2, 15, 24), 8: split(mp.ln2, 41, 53)}),
    ("LOG10_2", "log10(2), with a short first part", {4: split(mp.log10(2), 15, 24), 8: split(mp.log10(2), 41, 53)}),
    ("HALF_PI", "pi / 2", {size: split(mp.pi / 2, bits, bits, bits) for size, bits in PRECISION.items()}),
    ("HALF_PI_SHORT", "pi / 2, with three short parts", {8: split(mp.pi / 2, 32, 32, 32, 53)}),
    ("TWO_THIRDS", "2 / 3", {size: split(mp.mpf(2) / 3, bits, bits) for size, bits in PRECISION.items()}),
    ("SQRT_PI", "sqrt(pi)", {8: split(mp.sqrt(mp.pi), 53, 53)}),
    ("ONE_MINUS_EULER", "1 - euler", {8: split(1 - mp.euler, 53, 53)}),
    ("STIRLING_CONSTANT", "(log(2 pi) - 1) / 2", {8: split((mp.log(2 * mp.pi) - 1) / 2, 53, 53)}),
]


def table(name: str, rows: dict[int, list[float]]) -> Iterator[str]:
    yield f"{name}: Table = {{"
    for size, numbers in rows.items():
        yield from [f"    {size}: (", *(f"        {number!r}," for number in numbers), "    ),"]
    yield "}"


def fitted_tables(fit: Fit) -> Iterator[str]:
    numerators, denominators = {}, {}
    for size, terms in fit.terms.items():
        numerator, denominator, error = remez(fit, terms)
        print(f"{fit.name:20} float{8 * size} {float(error * 2 ** PRECISION[size]):10.3g}")
        numerators[size] = [rounded(c, PRECISION[size]) for c in numerator]
        denominators[size] = [rounded(c, PRECISION[size]) for c in denominator]
    yield f"\n# {fit.meaning}, with P's argument in [{fit.interval[0]:.4g}, {fit.interval[1]:.4g}]"
    if fit.denominator_terms:
        yield from table(f"{fit.name}_P", numerators)
        yield from table(f"{fit.name}_Q", denominators)
    else:
        yield from table(fit.name, numerators)


def main() -> None:
    lines = [
        '"""Written by scripts/derive_coefficients.py. Polynomials start with their constant term."""\n',
        "from typing import TypeAlias\n",
        "Table: TypeAlias = dict[int, tuple[float, ...]]  # by item size",
    ]
    for fit in FITS:
        lines += fitted_tables(fit)
    for name, meaning, rows in SPLIT_CONSTANTS:
        lines += [f"\n# Parts that sum to {meaning}", *table(name, rows)]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
