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

# All this arithmetic is exact under the promise, so the comparison is bit for bit.
VALUES = """({x} + {y}) ; ({x} - {y} / 4) ; ({x} * 0.5) ; (k - {x}) ; np.maximum({x}, {y}) ; mix({x}, {y}) ; {x}.copy()
; np.where({x} > 0, {y}, 1) ; ({x} - {y}.max()) ; np.roll({x}, 1, -1) ; ({x} + a[1, 2]) ; ({full} + 1){window}"""
STATEMENTS = """{place} = {full} ; {place} = {full} / 2 ; {place} = {other}{window} ; {place}, {other} = {other}, {full}
; {target}[...] = {part} ; {target}[...] = {part} / 4 ; {target}[...] += {part} / 8 ; {place} *= 0.5 ; {target}[:] = k
; {place}[{other} > 1] = 0 ; {place}[{place} < 0] += 2 ; np.add({part}, 1, out={target}) ; {place}[1, 2] = 5
; v = {target};v -= 1 ; kept.append({target}) ; push({place}, {full}) ; {place} = noisy({other}) + {full}"""
HEADS = "for _ in range(2): ; for _ in range(21): ; for k in range(1, 10): ; if k > 2: ; if a.max() > 7:"
REALIASINGS = "b = a ; box.q = box.p ; c, d = e, e.T ; a, k = a.copy(), 5"


class Writer:
    def __init__(self, chance):
        self.pick, self.chance = chance.choice, chance.random

    def one_of(self, forms, **parts):
        return self.pick(forms.split("; ")).strip().format(**parts)

    def value(self, windows, depth=2):
        if not depth or self.chance() < 0.2:
            return self.pick(PLACES) + self.pick(windows)
        x, y, full = (self.value(of, depth - 1) for of in (windows, windows, WINDOWS[0]))
        return self.one_of(VALUES, x=x, y=y, full=full, window=self.pick(windows))

    def statement(self, depth):
        if depth and self.chance() < 0.2:
            return [self.one_of(HEADS), *(f"    {line}" for line in self.block(self.pick([1, 1, 2, 3]), depth - 1))]
        windows, place = self.pick(WINDOWS), self.pick(PLACES)
        names = {"place": place, "other": self.pick(PLACES), "target": place + self.pick(windows)}
        values = {"part": self.value(windows), "full": self.value(WINDOWS[0]), "window": self.pick(WINDOWS[0])}
        return [self.one_of(STATEMENTS, **names, **values)]

    def block(self, length, depth):
        return [line for _ in range(length) for line in self.statement(depth)]


def test_random_cells():
    counts = Counter()

    @seed(0)
    @settings(max_examples=EXAMPLES, deadline=None, database=None)
    @given(st.integers(0, 2**48))
    def check(number):
        writer = Writer(random.Random(number))
        case = {
            "setup": SETUP,
            "cell": "\n".join(writer.block(writer.pick([2, 3, 5]), 1)),
            "exact": True,
            "any_order": True,
        }
        if writer.chance() < 0.3:  # the second run meets other aliases
            case["again"] = writer.one_of(REALIASINGS)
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
