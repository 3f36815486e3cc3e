"""Complex arithmetic has the bits, the special values and the warnings of this machine's NumPy."""

import itertools
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
from differential import assert_same, function_of

from fuser_magic import fuse, last_report
from fuser_magic.frontend.ops.complex_numbers import formulas, probes

both_dtypes = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])

EXACT = "z + w", "z - w", "z * w", "z * w.real", "1j * z", "z**2", "abs(z)", "z / w", "z / 2", "z**-1", "z**3", "z**5"
CLOSE = "np.exp(z)", "np.sqrt(z)", "np.log(z)", "np.angle(z)"
SUMMED = (
    *("z[:2].mean()", "z[:2].var()", "np.nanmean(z[:2])", "np.nanvar(z[:2])", "z[:2] @ w[:2]"),
    *("np.linalg.norm(z)", "np.linalg.norm(z, axis=0)", "np.einsum('i,i', z[:2], w[:2])"),
)


def compiled(statements, names):
    *before, last = statements.split("; ")
    plain = function_of("\n    ".join([f"def run({', '.join(names)}):", *before, f"return {last}\n"]))
    return plain, fuse(force=True)(plain)


def observed(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*arguments), {str(warning.message).partition(" encountered")[0] for warning in caught}


def unfused():
    return [left["reason"] for left in last_report().to_dict()["unfused"]]


def special_numbers(dtype):
    limits = np.finfo(dtype)
    most, least = float(limits.max), float(limits.smallest_subnormal)
    parts = 0.0, -0.0, 1.3, -2.7, np.inf, -np.inf, np.nan, most, -most / 1.5, most**0.5 * 1.1, least, -3e5 * least
    return np.array([complex(*pair) for pair in itertools.product(parts, repeat=2)], dtype)


@both_dtypes
@pytest.mark.parametrize("expression", EXACT + CLOSE)
def test_every_pair_of_special_values(expression, dtype):
    z, w = (grid.ravel() for grid in np.meshgrid(*[special_numbers(dtype)] * 2))
    plain, fused = compiled(expression, "zw")
    with np.errstate(all="ignore"):
        assert_same(plain(z, w), fused(z, w), "exact" if expression in EXACT else "ulp")
    assert not unfused()


@both_dtypes
@pytest.mark.parametrize("expression", EXACT + CLOSE + SUMMED)
def test_each_special_value_has_numpys_warnings(expression, dtype):
    numbers, (plain, fused) = special_numbers(dtype), compiled(expression, "zw")
    rng = np.random.default_rng(0)
    for pair in itertools.chain(*(zip(numbers, rng.permutation(numbers)) for _ in range(1 + 4 * ("w" in expression)))):
        z, w = (np.full(16, number) for number in pair)
        (want, warned), (have, warns) = observed(plain, z, w), observed(fused, z, w)
        assert warns == warned, pair
        assert_same(want, have, "exact" if expression in EXACT else "ulp" if expression in CLOSE else "sum")
    fused(*np.ones((2, 16), dtype))
    assert not unfused()


def operands(dtype):
    rng = np.random.default_rng(1)

    def draw(*shape):
        return (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype)

    names = {"z": draw(400), "w": draw(400), "a": draw(4, 9000), "b": draw(4, 9000), "k": draw(1)[0]}
    return names | {"m": rng.random(400) < 0.5, "x": draw(400).real.copy(), "c": complex(draw(1)[0])}


def check_bits(statements, dtype):
    plain, fused = compiled(statements, operands(dtype))
    assert_same(plain(**operands(dtype)), fused(**operands(dtype)))


@both_dtypes
@pytest.mark.parametrize(
    "statements",
    [
        "z * w, w * z, z * c, c * z, k * z, z * x, z**2, np.square(w), abs(z)",
        "z / w, z / c, c / z, z / x, np.reciprocal(z), z**7, z**2.0, np.power(z, 2), z[::-1] / w",
        "z[::2] * w[::2], z[::3] ** 2, abs(z[::5]), x[::-1] * z",
        "a.T * b.T, a[:, :1] * b[0], np.outer(z, w), np.polyval(z[:5], w), np.cross(a[:, :3], b[::-1, :3])",
        "z *= w; z *= z; z **= 2; z *= c; a[1:-1, 1:-1] *= b[1:-1, 1:-1]; z, a",
        "a[0] *= a[1]; a",
        "np.multiply(z, w, out=z, where=m), np.abs(w, out=x, where=m)",
        "z[m] = z[m] ** 2 + w[m] * z[m]; z",
    ],
)
def test_ordinary_values_fuse_and_keep_their_bits(statements, dtype):
    check_bits(statements, dtype)
    assert not unfused()


@both_dtypes
@pytest.mark.parametrize(
    "statements",
    [
        "z[::-1] * w, z[::-1] ** 2, abs(z[::-1]), a[:, ::-1] * b",
        "z[::2] **= 2; z",
        "z[::2] *= z[1::2]; z",
        "np.abs(z, out=z.real)",
        "[abs((z + w)[i]) for i in range(16)]",
        "[(z + w)[i] * (z - w)[i] for i in range(16)]",
        "[np.multiply(z[i : i + 1], c, out=z[i : i + 1]) for i in range(8)]",
    ],
)
def test_calls_that_may_reach_numpys_scalar_loop_keep_their_bits(statements, dtype):
    check_bits(statements, dtype)


def test_a_compiled_region_notices_operands_that_interleave():
    plain, fused = compiled("z *= w; z", "zw")
    for other in (operands(np.complex128)["w"], None):
        first, second = operands(np.complex128)["z"], operands(np.complex128)["z"]
        want = plain(first[::2], (first if other is None else other)[1::2])
        assert_same(want, fused(second[::2], (second if other is None else other)[1::2]))
        assert other is None or not unfused()


@both_dtypes
def test_the_samples_tell_every_formula_apart(dtype):
    z, w = probes.samples(np.dtype(dtype))

    def rounded_product(z, w):
        return z.real * w.real - z.imag * w.imag + 1j * (z.real * w.imag + z.imag * w.real)

    def rounded_magnitude(z):
        small, large = np.sort([abs(z.real), abs(z.imag)], 0)
        return np.sqrt((small / large) ** 2 + 1) * large

    products = [probes.matching([p], rounded_product, z, w) for p in formulas.PRODUCTS]
    assert [p.args for p in products if p] == [formulas.PLAIN_PRODUCT.args]
    magnitudes = probes.simd_candidates(np.absolute, z.dtype)
    assert probes.matching(magnitudes, rounded_magnitude, z).args == (False,)


def test_an_unknown_formula_is_left_to_numpy(monkeypatch):
    monkeypatch.setattr(probes, "simd_formula", lambda ufunc, dtype: None)
    check_bits("z * w + 1", np.complex128)
    assert unfused() == [probes.UNKNOWN_FORMULA]


@pytest.mark.parametrize("without", ["NumPy", "kernels"])
def test_where_only_one_side_has_fma(without):
    dispatched = np._core._multiarray_umath.__cpu_dispatch__
    settings = {
        "NumPy": {"NPY_DISABLE_CPU_FEATURES": " ".join(dispatched)},
        "kernels": {"FUSER_MAGIC_DISABLE_FEATURES": "fma"},
    }
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "every_pair and (w or abs or 2) and not np."]
    done = subprocess.run(command, env=os.environ | settings[without], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@both_dtypes
@pytest.mark.parametrize(
    ("statements", "fuses"),
    [
        ("a * (b + 1), (a + 1) * (b + 1), (a + 1) * b, a * np.conj(b), a * b.conj(), a * -b", True),
        ("c * (b + 1), (1.1 + 2.3j) * (b + 1), k * (b + 1), a[0] * (b + 1), a * (b + 1)[::1], z * (w + 1)", True),
        ("v = b + 1; a * v, a * (u := b + 2), a[:] * (b + 1), a.real * (b + 1)", True),
        ("a * np.fft.fft(b)", False),
        ("np.fft.fft(a) * (b + 1)", False),
        ("v = b + 1; a * np.asarray(v), a * [v][0], a * (lambda: b + 1)(), (lambda p, q: p * q)(a, b + 1)", False),
    ],
)
def test_large_products_follow_numpys_elision_of_temporaries(statements, fuses, dtype):
    check_bits(statements, dtype)
    assert not (fuses and unfused())


@both_dtypes
@pytest.mark.parametrize("statement", ["z[m] *= w[m]", "z[m] *= c", "z[m] **= 2"])
def test_updating_one_selected_element_takes_numpys_scalar_loop(statement, dtype):
    plain, fused = compiled(f"{statement}; z", operands(dtype))
    for mask in (*np.eye(20, 400, dtype=bool), operands(dtype)["m"]):
        assert_same(plain(**operands(dtype) | {"m": mask}), fused(**operands(dtype) | {"m": mask}))
        assert not unfused()
