"""Whole programs of random expressions. Every operation in them is exact, so the results agree bit for bit.

A fused run gives no kind of warning that NumPy does not, and every kind that NumPy gives about a value that is used.
"""

import random
import re
import warnings

import numpy as np
import pytest
from differential import DTYPES, EVERYTHING, LAYOUTS, assert_same, observe, operands

from fuser_magic import last_report

# Each keeps the shape 6 by 35, and keeps clear of what NumPy itself varies in, such as the sign of a tie between zeros.
# An operand written `{?}` may be discarded in part, and so may its warnings.
FORMS = """
    {} + {}  |  {} - {}  |  {} * {}  |  {} / 3  |  {} // {}  |  {} % 3  |  -{}  |  abs({})  |  {} * h  |  n - {}
    {} < {}  |  {} == {}  |  np.where({} > 1, {?}, {?})  |  np.maximum({}, {}) + 0  |  np.clip({}, 1, 3)
    np.sqrt(abs({}))  |  np.floor({} * 0.5)  |  ({} * 1).astype("f4")  |  {} * v  |  {} + u[:, None]  |  {} ** 2
    {}[::-1]  |  {}[:, ::-1]  |  {}.T.reshape(6, 35)  |  np.roll({}, 2, 1)  |  np.roll({}, -1, 0)
    {?}[[5, 0, 1, 1, 3, 2]]  |  np.einsum("ij,j->ij", {}, v)  |  {} / {}  |  np.sqrt({})
    {?}[:, j]  |  np.hstack([{?}[:, :9], {?}[:, 9:]])  |  np.vstack([{?}[2:], {?}[:2]])
    np.pad({?}[1:-1, 1:-1], 1, "edge")  |  np.triu({?})
    {} - ({}.max(1, keepdims=True) + 0)  |  {} * ({} > 0).sum(0)  |  {} + {}.argmin(1)[:, None]
    np.repeat({?}[:, :7], 5, 1)  |  np.tile({?}[:2], (3, 1))  |  {} + rng.random((6, 35), "f4")
"""
FORMS = [form.strip() for line in FORMS.strip().splitlines() for form in line.split("|")]
WRITES = "z = {}", "z[m] = {?}[m]", "z[1:, 3:] = {?}[:-1, 3:]", "z[...] = {}", "z += {}", "z[:, 4] = {?}[:, 0]"
SEEDS = range(400 if EVERYTHING else 40)


def program(choices):
    """What may be discarded stands between `«` and `»`."""
    names = ["a", "b", "x"]

    def filled(form, depth):
        return re.sub(r"\{(\??)\}", lambda hole: ("«{}»" if hole[1] else "{}").format(expression(depth)), form)

    def expression(depth):
        if not depth or choices.random() < 0.15:
            return choices.choice(names)
        return f"({filled(choices.choice(FORMS), depth - 1)})"

    lines = []
    for place in range(choices.randint(1, 4)):
        name, value = f"z{place}", f"{expression(3)} * 1.0"
        write = choices.choice(WRITES) if choices.random() < 0.4 else None
        lines.append(f"{name} = {value}" if write in (None, "z += {}") else f"{name} = «{value}»")
        if write:
            lines.append(filled(write.replace("z", name), 2))
        names.append(name)
    return "; ".join([*lines, f"[{', '.join(f'np.ascontiguousarray({name})' for name in names[3:])}]"])


def quietly(compute):
    with warnings.catch_warnings(action="ignore"):
        return compute()


def drawn(seed):
    """A statement that NumPy accepts, what makes its inputs, NumPy's outcome, and the warnings that must be given."""
    choices = random.Random(seed)
    dtype, layout = choices.choice(DTYPES[1:-2]), choices.choice(list(LAYOUTS))

    def make():
        return operands(np.dtype(dtype), layout, seed) | {"quietly": quietly}

    plain = None
    while plain is None or plain.error:
        marked = program(choices)
        statement = re.sub("[«»]", "", marked)
        plain = observe([statement], make, False)
    used = observe([marked.replace("«", "quietly(lambda: ").replace("»", ")")], make, False)
    assert used.error is None
    return statement, make, plain, used.warnings


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed):
    statement, make, plain, demanded = drawn(seed)
    fused = observe([statement], make, True)
    assert fused.error is None, statement
    assert_same(plain.results, fused.results)
    assert_same(list(plain.inputs.values()), list(fused.inputs.values()))
    assert demanded <= fused.warnings <= plain.warnings, statement
    assert last_report().to_dict()["kernels"], statement


def test_the_programs_demand_each_kind_of_warning():
    demands = [drawn(seed)[-1] for seed in SEEDS]
    for kind in "divide by zero", "overflow", "invalid value":
        assert sum(kind in demanded for demanded in demands) >= 3, kind
    assert sum(not demanded for demanded in demands) >= 3
