"""The cache in memory: bounded in items and in bytes, and emptied by least recent use."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

Item = TypeVar("Item")
UNBOUNDED = 1 << 62
_CLOCK = count()


@dataclass(slots=True)
class _Kept(Generic[Item]):
    item: Item
    nbytes: int
    used: int


class Recent(Generic[Item]):
    """Safe from many threads, with no lock for a fork to inherit: a race can only lose an item, which is made again.

    An item may not be None. Unlike `lru_cache` on a method, it ties its owner in no cycle.
    """

    def __init__(self, max_bytes: int = UNBOUNDED, max_items: int = UNBOUNDED) -> None:
        self._max_bytes = max_bytes
        self._max_items = max_items
        self._bytes = 0
        self._kept: dict[Hashable, _Kept[Item]] = {}

    def get(self, key: Hashable) -> Item | None:
        kept = self._kept.get(key)
        if kept is None:
            return None
        kept.used = next(_CLOCK)
        return kept.item

    def put(self, key: Hashable, item: Item, nbytes: int = 0) -> Item:
        """Keep the item, even beyond the bounds until the next `trim`."""
        self._kept[key] = _Kept(item, nbytes, next(_CLOCK))
        self._bytes += nbytes
        return item

    def remember(self, key: Hashable, make: Callable[[], Item]) -> Item:
        """The item of this key, made and kept if there is none. It counts as no bytes."""
        item = self.get(key)
        if item is None:
            item = self.put(key, make())
            self.trim()
        return item

    def latest_first(self) -> list[Item]:
        return [kept.item for _, kept in self._by_use()]

    def trim(self, unwanted: Callable[[Item], bool] | None = None) -> None:
        """Come within the bounds, with bytes to spare so that this is seldom needed. The latest item always stays.

        `unwanted` is asked of each item, the latest first.
        """
        if not unwanted and self._bytes <= self._max_bytes and len(self._kept) <= self._max_items:
            return
        staying: dict[Hashable, _Kept[Item]] = {}
        total = 0
        for key, kept in self._by_use()[: self._max_items]:
            if staying and total + kept.nbytes > self._max_bytes * 3 // 4:
                break
            if not (unwanted and unwanted(kept.item)):
                staying[key] = kept
                total += kept.nbytes
        self._kept = staying
        self._bytes = total

    def _by_use(self) -> list[tuple[Hashable, _Kept[Item]]]:
        snapshot = self._kept.copy()  # another thread may be adding to it
        return sorted(snapshot.items(), key=lambda pair: -pair[1].used)
