"""Where tokens lie in their sequences, and which keys each may see: what onnxruntime's attention ops work out.

These are no ops of ONNX. The importer's expansions use them, and leave the arithmetic to standard ops.
"""

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.ops.casting import Retyping
from cvdnn_layers.ops.operands import INT64, Flag, OptionalSpec, check_same_type, integers, scalar, specs_of
from cvdnn_layers.symbolic import max_of

LOWEST = np.finfo(np.float32).min


def _sizes(name: str, shape: Array, *ranks: int) -> Shape:
    """The value of an operand that is the shape of another tensor."""
    sizes = tuple(integers(name, shape))
    if len(sizes) not in ranks:
        raise error(f"{name} has shape {sizes}, but its rank must be {' or '.join(map(str, ranks))}")
    return sizes


def _check_integers(name: str, spec: TensorSpec) -> None:
    if spec.dtype.kind not in "iub":
        raise error(f"{name} is {spec.dtype}, but must hold integers")


def _check_range(name: str, numbers: Array, least: int, most: int | Array, why: str) -> None:
    limits = np.broadcast_to(most, numbers.shape)
    wrong = (numbers < least) | (numbers > limits)
    if wrong.any():
        raise error(f"{name} holds {numbers[wrong][0]}, but must be from {least} to {limits[wrong][0]}, {why}")


class Positions(Retyping):
    def result_type(self, *dtypes: np.dtype | None) -> np.dtype:
        return INT64


class AddedToScores(Retyping):
    def result_type(self, *dtypes: np.dtype | None) -> np.dtype:
        return FLOAT32


@register("PaddingMask")
class PaddingMask(AddedToScores):
    """What Attention and MultiHeadAttention add to their scores.

    Operands: the shape of the queries (batch, heads, length, size), that of the new keys, that of all keys, and a mask:

    | Mask's shape           | Holds                                                       |
    | (batch)                | each sequence's length                                      |
    | (2 * batch)            | where each ends, and then where each starts                 |
    | (3 * batch + 2)        | the lengths, and then offsets that hide no key              |
    | (batch, keys)          | a positive number for each key that may be seen             |
    | (batch, queries, keys) | the same, for each query                                    |
    | (batch or 1, 1)        | one value for all keys, which therefore favours none        |
    """

    hidden: float = -10000.0  # what a masked key gets. A key in a causal query's future gets the lowest float
    causal: Flag = 0
    value_inputs = (0, 1, 2)

    def infer(self, q: TensorSpec, new: TensorSpec, k: TensorSpec, mask: OptionalSpec = None) -> list[TensorSpec]:
        batch, _, queries, _ = _sizes("the query", q.value, 4)
        _sizes("the key", new.value, 4)
        keys = _sizes("the key", k.value, 4)[2]
        if mask:
            _check_integers("the mask", mask)
            shapes = [(batch,), (2 * batch,), (3 * batch + 2,), (batch, keys), (batch, queries, keys)]
            if mask.shape not in [*shapes, (batch, 1), (1, 1)]:
                raise error(f"the mask has shape {mask.shape}, but needs one of {', '.join(map(str, shapes))}")
        differs_by_query = self.causal or (mask is not None and mask.rank == 3)
        return self.output((batch if mask else 1, 1, queries if differs_by_query else 1, keys))

    def reference(self, q: Array, new: Array, k: Array, mask: Array | None = None) -> Array:
        added = np.zeros(self.infer(*specs_of(q, new, k, mask))[0].shape, FLOAT32)
        keys = np.arange(k[2])
        if mask is not None:
            np.copyto(added, self.hidden, where=~_unmasked(mask, len(added), keys))
        if self.causal:  # queries count from the end of the past, but the last sees every key, however many are new
            past = k[2] - new[2]
            np.copyto(added[:, :, :-1], LOWEST, where=keys > past + np.arange(q[2] - 1)[:, None])
        return added


def _unmasked(mask: Array, batch: int, keys: Array) -> Array:
    if mask.ndim == 3:
        return mask[:, None] > 0
    if mask.ndim == 2:
        return mask[:, None, None] > 0 if mask.shape == (batch, len(keys)) else np.array(True)
    bounds = mask.reshape(-1, 1, 1, 1)
    starts = bounds[batch:] if len(mask) == 2 * batch else 0
    return (starts <= keys) & (keys < bounds[:batch])


@register("TokenPositions")
class TokenPositions(Positions):
    """The place of each new token in its sequence, as (batch, length).

    Operands: the queries' shape (batch, heads, length, size), and GroupQueryAttention's seqlens_k,
    total_sequence_length and, optionally, query_seqlens. With 3 tokens, seqlens_k = 6 gives 4, 5, 6. A shorter
    sequence is padded at its end, so seqlens_k = 1 gives 0, 1, 2, of which the last is padding.
    """

    value_inputs = (0,)

    def infer(self, q: TensorSpec, last: TensorSpec, total: TensorSpec, real: OptionalSpec = None) -> list[TensorSpec]:
        batch, _, length, _ = _sizes("the query", q.value, 4)
        for name, spec in ("seqlens_k", last), ("query_seqlens", real):
            if spec and spec.size != batch:
                raise error(f"{name} has shape {spec.shape}, but needs one value for each of {batch} sequences")
            if spec:
                _check_integers(name, spec)
        return self.output((batch, length))

    def reference(self, q: Array, last: Array, total: Array, real: Array | None = None) -> Array:
        length = q[2]
        longest = scalar("total_sequence_length", total)
        if longest < length:
            raise error(f"total_sequence_length is {longest}, but there are {length} new tokens")
        _check_range("seqlens_k", last, 0, longest - 1, "below total_sequence_length")
        lengths = last.reshape(-1, 1).astype(INT64) + 1
        counts = np.minimum(lengths, length)
        if real is not None:
            _check_range("query_seqlens", real.reshape(-1, 1), 0, counts, "the number of new tokens")
            counts = real.reshape(-1, 1).astype(INT64)
        return lengths - counts + np.arange(length)


@register("CacheMask")
class CacheMask(AddedToScores):
    """What GroupQueryAttention adds to its scores: 0 or -inf, as (batch, 1, 1, queries, keys).

    Operands: the result of TokenPositions, seqlens_k, and total_sequence_length.
    """

    causal: Flag = 1
    window: int = -1  # how many keys a query sees, its own among them; -1 for all
    value_inputs = (2,)

    def infer(self, positions: TensorSpec, last: TensorSpec, total: TensorSpec) -> list[TensorSpec]:
        batch, queries = positions.shape
        return self.output((batch, 1, 1, queries, _total(total.value)))

    def reference(self, positions: Array, last: Array, total: Array) -> Array:
        keys = np.arange(_total(total))
        last = np.broadcast_to(last.reshape(-1, 1), positions.shape)
        newest = np.minimum(positions, last) if self.causal else last
        seen = keys <= newest[..., None]
        if self.window > 0:
            oldest = np.minimum(positions - self.window + 1, newest)  # even padding sees one key, or it would be NaN
            seen &= keys >= oldest[..., None]
        return np.where(seen, np.float32(0), np.float32(-np.inf))[:, None, None]


def _total(operand: Array) -> int:
    total: int = scalar("total_sequence_length", operand)
    if operand.dtype.kind not in "iuO" or total < 1:  # objects are Symbols
        raise error(f"total_sequence_length is {total}, but must be a positive integer")
    return total


@register("AppendToCache")
class AppendToCache(Layer):
    """Each sequence's earlier keys or values, then its new ones, and then zeros.

    Operands: the new ones (batch, heads, length, size), the result of TokenPositions, total_sequence_length, and
    optionally the cache. A cache that is longer than the total keeps its length. A layer that shares another's cache
    brings no new ones.
    """

    value_inputs = (2,)
    flops_per_element = 0

    def infer(
        self, new: TensorSpec, positions: TensorSpec, total: TensorSpec, cache: OptionalSpec = None
    ) -> list[TensorSpec]:
        batch, heads, length, size = new.shape
        if (batch, length) not in (positions.shape, (positions.shape[0], 0)):
            raise error(f"the keys or values are for {(batch, length)} tokens, but the queries for {positions.shape}")
        capacity = _total(total.value)
        if cache:
            check_same_type(new, cache)
            if cache.rank != 4 or cache.shape != (batch, heads, cache.shape[2], size):
                raise error(f"the past has shape {cache.shape}, but needs ({batch}, {heads}, any length, {size})")
            capacity = max_of(capacity, cache.shape[2])
        return [TensorSpec((batch, heads, capacity, size), new.dtype)]

    def reference(self, new: Array, positions: Array, total: Array, cache: Array | None = None) -> Array:
        present = np.empty(self.infer(*specs_of(new, positions, total, cache))[0].shape, new.dtype)
        cache = new[:, :, :0] if cache is None else cache
        for item, places in enumerate(positions):
            if not len(places):
                raise error("there is no new token, but each call needs one")
            end = places[-1] + 1
            start = end - new.shape[2]
            if start > cache.shape[2]:
                raise error(f"seqlens_k tells of {start} earlier tokens, but the past holds {cache.shape[2]}")
            if end > present.shape[2]:
                raise error(f"the padded tokens end at {end}, but the cache has room for {present.shape[2]}")
            present[item, :, :start] = cache[item, :, :start]
            present[item, :, start:end] = new[item]
            present[item, :, end:] = 0
        return present


@register("RotaryPositions")
class RotaryPositions(Positions):
    """The row of a table of angles for each token, shaped to broadcast against the tokens' heads.

    Operands: the shape of the tokens, (batch, length, width) or (batch, heads, length, size); the table's shape; and
    the positions, as (batch, length) or as one number from which every sequence counts. The result is
    (batch, length, 1) or (batch, 1, length, 1).
    """

    value_inputs = (0, 1)

    def infer(self, x: TensorSpec, table: TensorSpec, ids: TensorSpec) -> list[TensorSpec]:
        batch, *heads, length, _ = _sizes("the input", x.value, 3, 4)
        _sizes("cos_cache", table.value, 2)
        _check_integers("position_ids", ids)
        if ids.shape != (batch, length) and ids.size != 1:
            raise error(f"position_ids has shape {ids.shape}, but needs {(batch, length)} or a single value")
        return self.output((batch, 1, length, 1) if heads else (batch, length, 1))

    def reference(self, x: Array, table: Array, ids: Array) -> Array:
        [result] = self.infer(*specs_of(x, table, ids))
        batch = x[0]
        length = x[-2]
        if ids.shape != (batch, length):
            ids = np.broadcast_to(ids.item() + np.arange(length), (batch, length))
        _check_range("position_ids", ids, 0, table[0] - 1, "the last row of cos_cache")
        return ids.astype(INT64).reshape(result.shape)
