"""Vector math, emitted inline for any number of lanes. docs/accuracy.md has the error bounds.

The operands of a function share one dtype and lane count, which the result has too.
"""

from collections.abc import Callable

from fuser_magic.backends.cpu.builder import Register
from fuser_magic.backends.cpu.math.arithmetic import multiply_add
from fuser_magic.backends.cpu.math.casts import cast
from fuser_magic.backends.cpu.math.division import floor_divide, fmod, remainder
from fuser_magic.backends.cpu.math.exp_log import exp, exp2, expm1, log, log1p, log2, log10, logaddexp
from fuser_magic.backends.cpu.math.hyperbolic import arccosh, arcsinh, arctanh, cosh, sinh, tanh
from fuser_magic.backends.cpu.math.powers import cbrt, hypot, power
from fuser_magic.backends.cpu.math.special import erf, erfc, expit, gammaln
from fuser_magic.backends.cpu.math.trigonometric import arccos, arcsin, arctan, arctan2, cos, sin, tan

__all__ = ["FUNCTIONS", "cast"]

FUNCTIONS: dict[str, Callable[..., Register]] = {
    function.__name__: function
    for function in (
        *(exp, exp2, expm1, log, log2, log10, log1p, logaddexp, cbrt, hypot, power),
        *(sin, cos, tan, arcsin, arccos, arctan, arctan2),
        *(sinh, cosh, tanh, arcsinh, arccosh, arctanh),
        *(erf, erfc, expit, gammaln),
        *(floor_divide, remainder, fmod, multiply_add),
    )
}
