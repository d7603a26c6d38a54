"""TfIdfVectorizer, for integer tokens."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cvdnn_layers.base import FLOAT32, Array, Layer, TensorSpec, error, register
from cvdnn_layers.ops.operands import INT64, Positive


def _keys(grams: Array) -> Array:
    """Each n-gram on the last axis as one value that sorts."""
    return np.ascontiguousarray(grams, INT64).view(f"S{8 * grams.shape[-1]}")[..., 0]


@register("TfIdfVectorizer")
class TfIdfVectorizer(Layer):
    """Counts the pool's n-grams in each row. The pool lists its 1-grams from ngram_counts[0] on, then its 2-grams..."""

    mode: Literal["TF", "IDF", "TFIDF"]
    min_gram_length: Positive
    max_gram_length: int
    max_skip_count: Annotated[int, range(2**31)]
    ngram_counts: Sequence[int]
    ngram_indexes: Sequence[int]
    pool_int64s: Sequence[int]
    weights: Sequence[float] = ()

    def __init__(self, params: Mapping[str, object]) -> None:
        super().__init__(params)
        runs = np.split(np.array(self.pool_int64s, INT64), self.ngram_counts)[1:]
        if sum(map(len, runs)) != len(self.pool_int64s) or any(len(run) % n for n, run in enumerate(runs, 1)):
            raise error(f"ngram_counts is {list(self.ngram_counts)}, but must cut the pool into whole n-grams")
        self._pools = [_keys(run.reshape(-1, n)) for n, run in enumerate(runs, 1)]
        count = sum(map(len, self._pools))
        if len(self.ngram_indexes) != count or min(self.ngram_indexes, default=-1) < 0:
            raise error(f"ngram_indexes must hold an index of 0 or more for each of the pool's {count} n-grams")
        if len(self.weights) not in (0, count):
            raise error(f"weights has {len(self.weights)} values, but the pool has {count} n-grams")

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if x.rank not in (1, 2) or x.dtype.kind != "i":
            raise error(f"the input is {x.dtype} {x.shape}, but must be integers, (tokens,) or (N, tokens)")
        return [TensorSpec((*x.shape[:-1], max(self.ngram_indexes) + 1), FLOAT32)]

    def _steps(self, n: int, rows: Array) -> range:
        """How far apart the tokens of an n-gram may lie."""
        if not rows.size or not self.min_gram_length <= n <= self.max_gram_length:
            return range(0)
        farthest = 1 if n == 1 else min(self.max_skip_count + 1, (rows.shape[1] - 1) // (n - 1))
        return range(1, farthest + 1)

    def reference(self, x: Array) -> Array:
        rows = np.atleast_2d(x)
        first = 0
        counts = np.zeros((len(rows), len(self.ngram_indexes)), INT64)
        for n, pool in enumerate(self._pools, 1):
            order = pool.argsort()
            for step in self._steps(n, rows) if len(pool) else ():
                grams = _keys(sliding_window_view(rows, (n - 1) * step + 1, 1)[..., ::step])
                nearest = order.take(pool.searchsorted(grams, sorter=order), mode="clip")
                is_listed = pool[nearest] == grams
                np.add.at(counts, (is_listed.nonzero()[0], first + nearest[is_listed]), 1)
            first += len(pool)
        y = np.zeros((len(rows), max(self.ngram_indexes) + 1), FLOAT32)
        weights = self.weights if self.mode != "TF" and len(self.weights) else 1
        scores = (counts > 0 if self.mode == "IDF" else counts) * weights
        np.add.at(y.T, list(self.ngram_indexes), scores.T)
        return y.reshape(*x.shape[:-1], y.shape[1])
