"""Identifiers, indices and guards as CUDA C++. Subexpressions of sizes get names, to keep the source readable."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterable, Iterator

from fuser_magic.backends.cuda.indices import without_lanes_if_alike
from fuser_magic.loops.ir import Mask
from fuser_magic.symbolic import Atom, Compound, Index, Indicator, Lane, Variable

_FUNCTIONS = {"//": "divide_down", "min": "least", "max": "most"}
_LONGEST = 40


class IndexPrinter:
    def __init__(self) -> None:
        self._counts: dict[Compound, str] = {}  # expressions of sizes alone
        self._unmerged: list[dict[Atom, Index]] = []

    def of(self, index: Index) -> str:
        return self._in_coordinates(index).format(self._atom)

    def condition(self, mask: Mask) -> str:
        def comparison(guard: Index) -> str:
            lesser = Index({monomial: -scale for monomial, scale in guard.terms.items() if scale < 0})
            return f"{lesser.format(self._atom)} < {(guard + lesser).format(self._atom)}"

        return " && ".join(comparison(self._in_coordinates(without_lanes_if_alike(guard))) for guard in mask)

    def counts(self) -> Iterator[str]:
        """The definitions of the names given so far."""
        return (f"const index_t {name} = {_written_out(atom)};" for atom, name in self._counts.items())

    def unmerge(self, counter: Variable, indices: Iterable[Index]) -> Iterator[str]:
        """Delinearises a merged counter, and yields its coordinates' definitions. Remainders in indices then cancel."""
        self._unmerged, whole, indices = [], counter, set(indices)
        while quotients := sorted({a for i in indices for a in i.atoms() if _divides(a, whole)}, key=repr):
            quotient = quotients[0]
            assert isinstance(quotient, Compound)
            divisor, number = quotient.right, len(self._unmerged)
            outer = Variable(f"{counter}_outer{number or ''}", whole.extent.ceil_div(divisor))
            inner = Variable(f"{counter}_inner{number or ''}", divisor)
            count = _enclosed(divisor, self.of(divisor))
            yield f"const index_t {outer} = {whole} / {count}, {inner} = {whole} % {count};"
            self._unmerged.append(rule := {quotient: outer.index, whole: outer.index * divisor + inner.index})
            whole, indices = outer, {index.rewritten(rule.get) for index in indices}

    def _in_coordinates(self, index: Index) -> Index:
        for rule in self._unmerged:
            index = index.rewritten(rule.get)
        return index

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Compound) and not atom.variables:
            return self._counts.setdefault(atom, f"count{len(self._counts)}")
        if isinstance(atom, Indicator):
            return f"({self.condition((atom.guard,))})"
        if isinstance(atom, Compound):
            return _applied(atom, atom.left.format(self._atom), atom.right.format(self._atom))
        return "lane" if isinstance(atom, Lane) else atom.name


def written_out(index: Index) -> str:
    """With no names but the kernel's own sizes and counters."""
    return index.format(_written_out)


def _written_out(atom: Atom) -> str:
    return _applied(atom, written_out(atom.left), written_out(atom.right)) if isinstance(atom, Compound) else atom.name


def _applied(atom: Compound, left: str, right: str) -> str:
    if atom.operator == "//" and atom.left.bounds[0] >= 0:
        return f"({_enclosed(atom.left, left)} / {_enclosed(atom.right, right)})"
    return f"{_FUNCTIONS[atom.operator]}({left}, {right})"


def _enclosed(index: Index, text: str) -> str:
    return text if index.atom or index.constant is not None else f"({text})"


def _divides(atom: Atom, counter: Variable) -> bool:
    if not isinstance(atom, Compound):
        return False
    return atom.operator == "//" and atom.left == counter.index and not atom.right.variables


class Names:
    """Unique identifiers. One from the cell ends in `_`, which no keyword, macro, helper or counter does."""

    def __init__(self, *, anonymous: bool) -> None:
        self.anonymous = anonymous
        self._names: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._numbers = itertools.count()

    def of(self, thing: Hashable, wanted: str = "") -> str:
        if thing not in self._names:
            stem = "" if self.anonymous else "_".join(re.findall(r"[A-Za-z][A-Za-z0-9]*", wanted))[:_LONGEST]
            numbered = (f"{stem}{number if number > 1 else ''}_" for number in itertools.count(1))
            name = next(name for name in numbered if name not in self._taken) if stem else f"v{next(self._numbers)}"
            self._names[thing] = name
            self._taken.add(name)
        return self._names[thing]
