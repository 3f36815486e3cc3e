"""Union-find."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class DisjointSets(Generic[T]):
    def __init__(self) -> None:
        self._sets: dict[T, list[T]] = {}

    def members(self, item: T) -> list[T]:
        return self._sets.setdefault(item, [item])

    def find(self, item: T) -> T:
        return self.members(item)[0]

    def union(self, first: T, second: T) -> None:
        larger, smaller = sorted((self.members(first), self.members(second)), key=len, reverse=True)
        if larger is not smaller:
            larger.extend(smaller)
            self._sets.update(dict.fromkeys(smaller, larger))
