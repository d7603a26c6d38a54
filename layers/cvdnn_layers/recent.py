"""The cache that everything of a Net's is kept in: bounded in bytes, and emptied by least recent use."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

Item = TypeVar("Item")
_CLOCK = count()


@dataclass(slots=True)
class _Kept(Generic[Item]):
    item: Item
    nbytes: int
    used: int


class Recent(Generic[Item]):
    """Any thread may `get`. The others need a lock."""

    def __init__(self, max_bytes: int, max_items: int = 1 << 30) -> None:
        self._max_bytes, self._max_items, self._bytes = max_bytes, max_items, 0
        self._kept: dict[Hashable, _Kept[Item]] = {}

    def get(self, key: Hashable) -> Item | None:
        if kept := self._kept.get(key):
            kept.used = next(_CLOCK)
            return kept.item
        return None

    def put(self, key: Hashable, item: Item, nbytes: int) -> Item:
        self._kept[key] = _Kept(item, nbytes, next(_CLOCK))
        self._bytes += nbytes
        return item

    def latest_first(self) -> list[Item]:
        return [kept.item for kept in sorted(self._kept.values(), key=lambda kept: -kept.used)]

    def trim(self, unwanted: Callable[[Item], bool] | None = None) -> None:
        """Come within the bounds, with room to spare so that this is seldom needed. The latest item always stays.

        `unwanted` is asked of each item, the latest first.
        """
        if not unwanted and self._bytes <= self._max_bytes and len(self._kept) <= self._max_items:
            return
        staying, total = dict[Hashable, _Kept[Item]](), 0
        for key, kept in sorted(self._kept.items(), key=lambda pair: -pair[1].used)[: self._max_items]:
            if staying and total + kept.nbytes > self._max_bytes * 3 // 4:
                break
            if not (unwanted and unwanted(kept.item)):
                staying[key], total = kept, total + kept.nbytes
        self._kept, self._bytes = staying, total
