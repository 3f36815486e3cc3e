"""Complex functions are within 4 ULP of the result's magnitude."""

import numpy as np
import pytest
from differential import function_of

from fuser_magic import fuse, last_report

EXPRESSIONS = "z * w", "z / w", "z**2", "z**3", "z**-1", "abs(z)", "np.angle(z)", "np.sqrt(z)", "np.log(z)", "np.exp(e)"
COUNT = 20_000


def arguments(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)

    def scattered(lowest, highest):
        sizes = 2.0 ** (rng.uniform(lowest, highest, COUNT) - rng.exponential(8, (2, COUNT)))
        real, imaginary = sizes * rng.choice([-1, 1], (2, COUNT))
        return real + 1j * imaginary

    ring = rng.uniform(0.4, 3, COUNT) * np.exp(1j * rng.normal(0, 1, COUNT))
    z = np.concatenate([scattered(limits.minexp - 8, limits.maxexp - 0.01), ring, 1 + scattered(-20, 0)])
    most = np.log(float(limits.max)) + 1
    e = np.concatenate([rng.uniform(-most, most, COUNT) + 1j * rng.normal(0, 30, COUNT), ring, scattered(-20, 4)])
    return z.astype(dtype), rng.permutation(z).astype(dtype), e.astype(dtype)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_within_4_ulp(expression, dtype):
    limits, given = np.finfo(dtype), arguments(dtype)
    if np.finfo(np.longdouble).nmant < limits.nmant + 8:
        pytest.skip("long double is too short to judge by")
    function = function_of(f"def run(z, w, e):\n    return {expression}\n")
    with np.errstate(all="ignore"):
        true, ours = function(*(x.astype(np.clongdouble) for x in given)), fuse(force=True)(function)(*given)
        # Like NumPy's, a product or a quotient may overflow on the way, or start from subnormals that have few digits.
        tame = np.all([(abs(x) > limits.tiny * 2**20) & (abs(x) < limits.max / 4) for x in (*given[:2], true)], axis=0)
        fits = (abs(true) < limits.max) & (tame | (expression[0] != "z"))
        errors = abs(ours - true)[fits] / np.spacing(abs(true)[fits].astype(limits.dtype))
    assert not last_report().to_dict()["unfused"]
    assert fits.sum() > COUNT
    assert errors.max() <= 4
