"""Whole programs of random expressions. Every operation in them is exact, so the results agree bit for bit."""

import random

import numpy as np
import pytest
from differential import DTYPES, EVERYTHING, LAYOUTS, assert_same, observe, operands

from fuser_magic import last_report

# Each keeps the shape 6 by 35, and keeps clear of what NumPy itself varies in, such as the sign of a tie between zeros.
FORMS = """
    {} + {}  |  {} - {}  |  {} * {}  |  {} / 3  |  {} // {}  |  {} % 3  |  -{}  |  abs({})  |  {} * h  |  n - {}
    {} < {}  |  {} == {}  |  np.where({} > 1, {}, {})  |  np.maximum({}, {}) + 0  |  np.clip({}, 1, 3)
    np.sqrt(abs({}))  |  np.floor({} * 0.5)  |  ({} * 1).astype("f4")  |  {} * v  |  {} + u[:, None]  |  {} ** 2
    {}[::-1]  |  {}[:, ::-1]  |  {}.T.reshape(6, 35)  |  np.roll({}, 2, 1)  |  np.roll({}, -1, 0)
    {}[[5, 0, 1, 1, 3, 2]]  |  np.einsum("ij,j->ij", {}, v)
    {}[:, j]  |  np.hstack([{}[:, :9], {}[:, 9:]])  |  np.vstack([{}[2:], {}[:2]])  |  np.pad({}[1:-1, 1:-1], 1, "edge")
    {} - ({}.max(1, keepdims=True) + 0)  |  {} * ({} > 0).sum(0)  |  {} + {}.argmin(1)[:, None]  |  np.triu({})
    np.repeat({}[:, :7], 5, 1)  |  np.tile({}[:2], (3, 1))  |  {} + rng.random((6, 35), "f4")
"""
FORMS = [form.strip() for line in FORMS.strip().splitlines() for form in line.split("|")]
WRITES = "{} = {}", "{}[m] = ({})[m]", "{}[1:, 3:] = ({})[:-1, 3:]", "{}[...] = {}", "{} += {}", "{}[:, 4] = ({})[:, 0]"


def program(choices):
    names = ["a", "b", "x"]

    def expression(depth):
        if not depth or choices.random() < 0.15:
            return choices.choice(names)
        form = choices.choice(FORMS)
        return f"({form.format(*(expression(depth - 1) for _ in range(form.count('{}'))))})"

    lines = []
    for place in range(choices.randint(1, 4)):
        lines.append(f"z{place} = {expression(3)} * 1.0")
        if choices.random() < 0.4:
            lines.append(choices.choice(WRITES).format(f"z{place}", expression(2)))
        names.append(f"z{place}")
    return "; ".join([*lines, f"[{', '.join(f'np.ascontiguousarray({name})' for name in names[3:])}]"])


@pytest.mark.parametrize("seed", range(400 if EVERYTHING else 20))
def test_a_random_program(seed):
    choices = random.Random(seed)
    dtype, layout = choices.choice(DTYPES[1:-2]), choices.choice(list(LAYOUTS))

    def make():
        return operands(np.dtype(dtype), layout, seed)

    plain = None
    while plain is None or plain.error:
        statement = program(choices)
        plain = observe([statement], make, False)
    fused = observe([statement], make, True)
    assert fused.error is None, statement
    assert_same(plain.results, fused.results)
    assert_same(list(plain.inputs.values()), list(fused.inputs.values()))
    assert fused.warnings <= plain.warnings, statement
    assert last_report().to_dict()["kernels"], statement
