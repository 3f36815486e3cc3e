"""Small programs with views, aliases, writes, helpers and loops leave the same namespace fused as plain."""

import os
import random
from collections import Counter

from cells import Notebook
from hypothesis import given, seed, settings
from hypothesis import strategies as st

EXAMPLES = int(os.environ.get("FUSER_MAGIC_EXAMPLES", 60))
N = 20

SETUP = f"""
from types import SimpleNamespace
whole = rng.integers(-9, 9, ({N + 2}, {N})).astype(float)
a, b, c = rng.integers(-9, 9, (3, {N}, {N})).astype(float)
d, e = whole[:{N}], whole[2:]
box, table, kept, k = SimpleNamespace(p=a.copy(), q=b), {{"r": c.T.copy().T}}, [], 3
def mix(u, v, w=0.5):
    return u * w + v
def push(u, v):
    u[1:] -= v[:-1] / 2
    return u
def noisy(u):
    print(u[0, 1])
    u[0] += 1
    return u[::-1]
"""
PLACES = ["a", "b", "c", "d", "e", "box.p", "box.q", "table['r']"]
# Any two windows of one list have the same shape.
WINDOWS = [
    ["", "", "", ".T", "[::-1]", "[:, ::-1]", "[...]"],
    ["[1:]", "[:-1]", "[:0:-1]", ".T[1:]"],
    ["[1:-1, 1:-1]", "[2:, 1:-1]", "[:-2, 2:]", "[1:-1, :-2]"],
    ["[0]", "[-1]", "[:, 0]", "[k]", "[:, k]", "[k - 1]", f".ravel()[:{N}]"],
    ["[::2]", "[1::2]", f"[:{N // 2}]", f"[k:k + {N // 2}]"],
]


class Writer:
    """All its arithmetic is exact under the promise, so the comparison is bit for bit."""

    def __init__(self, chance):
        self.pick, self.chance = chance.choice, chance.random

    def value(self, windows, depth=2):
        if not depth or self.chance() < 0.2:
            return self.pick(PLACES) + self.pick(windows)
        x, y = self.value(windows, depth - 1), self.value(windows, depth - 1)
        return self.pick([
            *(f"({x} + {y})", f"({x} - {y} / 4)", f"({x} * 0.5)", f"(k - {x})", f"np.maximum({x}, {y})", f"mix({x}, {y})"),
            *(f"np.where({x} > 0, {y}, 1)", f"({x} - {y}.max())", f"np.roll({x}, 1, -1)", f"{x}.copy()", f"({x} + a[1, 2])"),
            f"({self.value(WINDOWS[0], depth - 1)} + 1){self.pick(windows)}",
        ])  # fmt: skip

    def statement(self, depth):
        windows, place, other = self.pick(WINDOWS), self.pick(PLACES), self.pick(PLACES)
        target, part, full = place + self.pick(windows), self.value(windows), self.value(WINDOWS[0])
        if depth and self.chance() < 0.2:
            heads = ["for _ in range(2):", "for _ in range(21):", "for k in range(1, 19, 1 + 8):", "if k > 2:", "if a.max() > 7:"]
            return [self.pick(heads), *(f"    {line}" for line in self.block(self.pick([1, 1, 2, 3]), depth - 1))]
        return [self.pick([
            *(f"{place} = {full}", f"{place} = {full} / 2", f"{place} = {other}{self.pick(WINDOWS[0])}", f"{place}, {other} = {other}, {full}"),
            *(f"{target}[...] = {part}", f"{target}[...] = {part} / 4", f"{target}[...] += {part} / 8", f"{place} *= 0.5", f"{target}[:] = k"),
            *(f"{place}[{other} > 1] = 0", f"{place}[{place} < 0] += 2", f"np.add({part}, 1, out={target})", f"{place}[1, 2] = 5"),
            *(f"v = {target}; v -= 1", f"kept.append({target})", f"push({place}, {full})", f"{place} = noisy({other}) + {full}"),
        ])]  # fmt: skip

    def block(self, length, depth):
        return [line for _ in range(length) for line in self.statement(depth)]


def test_random_programs():
    counts = Counter()

    @seed(0)
    @settings(max_examples=EXAMPLES, deadline=None, database=None)
    @given(st.integers(0, 2**48))
    def check(number):
        writer = Writer(random.Random(number))
        case = {"setup": SETUP, "cell": "\n".join(writer.block(writer.pick([2, 3, 5]), 1)), "exact": True, "any_order": True}
        if writer.chance() < 0.3:  # the second run meets other aliases
            case["again"] = writer.pick(["b = a", "box.q = box.p", "c, d = e, e.T", "a, k = a.copy(), 5"])
        try:
            record = notebook.check(case).record
        except BaseException as error:
            error.add_note(f"{case['cell']}\n# again: {case.get('again')}")
            raise
        counts.update(programs=1, fused=bool(record.launched), wholly=not record.unfused)

    with Notebook() as notebook:
        check()
    print(dict(counts))
    assert counts["fused"] > 0.9 * counts["programs"] and counts["wholly"] > 0.7 * counts["programs"]
