"""The cell's names as C++ identifiers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable

_LONGEST = 40


class Names:
    """A name from the cell ends in `_`, which no keyword, macro, helper or counter does."""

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
