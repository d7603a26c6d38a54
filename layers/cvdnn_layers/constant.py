"""Stored arrays that give up their memory once a packed copy can restore them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from cvdnn_layers.base import Array, TensorSpec

Rebuild = Callable[[], Array]


class Constant:
    """Whatever lives long holds this in the array's place, so that dropping the array frees it.

    Its value never changes, so it needs no lock: at worst, two threads rebuild equal arrays.
    """

    __slots__ = "__weakref__", "_latest", "_source", "spec"
    _by_id: ClassVar[weakref.WeakValueDictionary[int, Constant]] = weakref.WeakValueDictionary()

    def __init__(self, array: Array) -> None:
        self.spec = TensorSpec(array.shape, array.dtype)
        self._source: Array | Rebuild = array
        self._remember(array)

    @classmethod
    def of(cls, array: Array) -> Constant:
        """The one that the array came from, or else a new one. So code that edits a graph may handle plain arrays."""
        array = np.asarray(array)
        known = cls._by_id.get(id(array))
        return known if known and known._latest() is array else cls(array)

    def array(self) -> Array:
        """The same one for as long as anything holds it."""
        source = self._source
        if not callable(source):
            return source
        array = self._latest()
        if array is None:
            array = source()
            self._remember(array)
        return array

    def drop(self, rebuild: Rebuild) -> None:
        """Let go of the array. `rebuild` must give the same bits."""
        self._source = rebuild

    def _remember(self, array: Array) -> None:
        self._latest = weakref.ref(array)
        self._by_id[id(array)] = self

    def __reduce__(self) -> tuple[object, ...]:
        return Constant.of, (self.array(),)
