"""Operators for decoders: defaults for omitted inputs, and key-value caches of fixed capacity."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx_jax._ir.graph import ValueType
from onnx_jax._ir.layer import Attention
from onnx_jax._ir.operator import Operator
from onnx_jax._ir.traits import Trait
from onnx_jax._ops.core.common import upcast_half
from onnx_jax._ops.core.context import Subgraph
from onnx_jax._ops.core.decomposition import INTERNAL_DOMAIN
from onnx_jax._ops.core.values import Tensor
from onnx_jax._ops.internal.padding import LENGTH, fill_invalid, get_true_size
from onnx_jax._ops.linalg import matmul_unrounded
from onnx_jax._ops.transformer import core, grouped_query, standard
from onnx_jax._ops.transformer.cache import write_in_place


def create_initial_state(tokens: Tensor, *, like: ValueType, batch_axis: int | None) -> Tensor:
    """Return zeros of the declared type `like`. Symbolic axes other than `batch_axis` are empty."""
    shape = [size if isinstance(size, int) else 0 for size in like.shape or ()]
    if batch_axis is not None:
        shape[batch_axis] = tokens.shape[0]
    is_empty_and_static = 0 in shape and isinstance(tokens.shape[0], int)
    return (np if is_empty_and_static else jnp).zeros(shape, like.dtype)


def _get_past_length(past: Tensor, axis: int) -> int:
    return 0 if past is None else past.shape[axis]


def compute_has_past(tokens: Tensor, past: Tensor, *, like: ValueType, axis: int) -> Tensor:
    return np.full((1,) * len(like.shape or ()), _get_past_length(past, axis) != 0)


def create_full_mask(tokens: Tensor, past: Tensor, *, like: ValueType, axis: int) -> Tensor:
    return jnp.ones((tokens.shape[0], _get_past_length(past, axis) + tokens.shape[1]), like.dtype)


def compute_positions(tokens: Tensor, past: Tensor, mask: Tensor = None, *, like: ValueType, axis: int = -2) -> Tensor:
    """Return the index of each token among the unmasked ones, repeated along a leading axis if `like` has rank 3."""
    mask = create_full_mask(tokens, past, like=like, axis=axis) if mask is None else mask
    counts = jnp.cumsum(mask != 0, 1, dtype=np.int32)
    positions = jnp.maximum(counts[:, mask.shape[1] - tokens.shape[1] :] - 1, 0)
    return broadcast_positions(positions, like).astype(like.dtype)


def broadcast_positions(positions: Tensor, like: ValueType) -> Tensor:
    """Repeat `positions` of shape (batch, length) for each component of a multimodal rotary embedding."""
    return jnp.broadcast_to(positions, (*(like.shape or ())[:-2], *positions.shape[-2:]))


def create_count(*, like: ValueType, count: int) -> Tensor:
    return np.full((1,) * len(like.shape or ()), count, like.dtype)


def select_last_tokens(x: Tensor, lengths: Tensor) -> Tensor:
    """Select the last true index along axis 1 of `x`, separately for each row of `lengths`."""
    return jnp.take_along_axis(x, (lengths[:, 0] - 1).reshape(-1, *[1] * (x.ndim - 1)), 1, mode="clip")


def fill_rows(x: Tensor, lengths: Tensor, *, fill: float) -> Tensor:
    """Set `x` to `fill` along axis 1, from each row's own length on."""
    is_valid = jnp.arange(x.shape[1], dtype=np.int32) < lengths[:, :1]
    return fill_invalid(x, is_valid.reshape(*is_valid.shape, *[1] * (x.ndim - 2)), fill=fill)


def select_row_windows(history: Tensor, lengths: Tensor, *, axis: int) -> Tensor:
    """Return the state of a convolution after each row's last token. `history` is its past and input along `axis`."""
    indices = lengths[:, :1] + jnp.arange(history.shape[axis] - lengths.shape[1], dtype=np.int32)
    other_axes = [index for index in range(1, history.ndim) if index != axis]
    return jnp.take_along_axis(history, jnp.expand_dims(indices, other_axes), axis, mode="clip")


def drop_last(buffer: Tensor, *, axis: int) -> Tensor:
    return buffer[(slice(None),) * axis + (slice(-1),)]


def append_in_place(buffer: Tensor, entry: Tensor, lengths: Tensor, *, axis: int) -> Tensor:
    return write_in_place(buffer, entry.astype(buffer.dtype), get_true_size(LENGTH, lengths), axis)


def mask_keys(is_valid: Tensor, query: Tensor, mask: Tensor = None) -> Tensor:
    """Return the boolean or additive `mask` of a fused attention, with the keys that are not valid masked as well."""
    mask = np.zeros((1, 1, 1, 1), query.dtype) if mask is None else mask
    return fill_invalid(mask, is_valid, fill=0 if mask.dtype == bool else -np.inf)


def attend_in_place(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    key_buffer: Tensor,
    value_buffer: Tensor,
    past_length: Tensor,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """The standard Attention for one token, whose key and value are written to the buffers at `past_length`."""
    key, value = (
        write_in_place(buffer, core.split_heads(entry, attributes.get("kv_num_heads")), past_length)
        for buffer, entry in ((key_buffer, key), (value_buffer, value))
    )
    return standard.attention(query, key, value, mask, None, None, past_length + 1, **attributes)


def attend_to_cache(
    query: Tensor, keys: Tensor, values: Tensor, *operands: Tensor, steps: Subgraph, alpha: float, factor_count: int
) -> Tensor:
    """Decomposed attention of one query per head, on caches of shape (batch, key-value heads, length, size).

    `operands` are `factor_count` scalar factors of the keys, followed by the terms that `steps` takes.
    """
    scaled = upcast_half(query) * alpha
    for factor in operands[:factor_count]:
        scaled = scaled * upcast_half(factor).reshape(())
    # With the cache as the left operand, XLA reads it without a transposed copy.
    grouped = scaled.astype(keys.dtype).reshape(len(query), keys.shape[1], -1, keys.shape[3])
    scores = matmul_unrounded(keys, grouped, transpose_b=True).swapaxes(2, 3).reshape(*query.shape[:3], -1)
    (weights,) = steps(scores.astype(query.dtype), *operands[factor_count:])
    return core.multiply_grouped(weights.astype(values.dtype), values).astype(weights.dtype)


_SHAPE_INPUTS = ("tokens", "past")
APPEND_IN_PLACE = Operator(append_in_place, "AppendInPlace", INTERNAL_DOMAIN, traits=Trait.IN_PLACE)
CACHED_ATTENTION = Operator(attend_to_cache, "CachedAttention", INTERNAL_DOMAIN, layer=Attention())
CACHE_ENTRIES = Operator(grouped_query.compute_cache_entries, "CacheEntries", INTERNAL_DOMAIN)
COUNT = Operator(create_count, "Count", INTERNAL_DOMAIN)
DROP_LAST = Operator(drop_last, "DropLast", INTERNAL_DOMAIN)
FILL_ROWS = Operator(fill_rows, "FillRows", INTERNAL_DOMAIN)
FULL_MASK = Operator(create_full_mask, "FullMask", INTERNAL_DOMAIN, type_only=_SHAPE_INPUTS)
HAS_PAST = Operator(compute_has_past, "HasPast", INTERNAL_DOMAIN, type_only=_SHAPE_INPUTS)
INITIAL_STATE = Operator(create_initial_state, "InitialState", INTERNAL_DOMAIN, type_only=_SHAPE_INPUTS)
IN_PLACE_ATTENTION = Operator(
    attend_in_place, "InPlaceAttention", INTERNAL_DOMAIN, traits=Trait.IN_PLACE, layer=Attention()
)
LAST_TOKENS = Operator(select_last_tokens, "LastTokens", INTERNAL_DOMAIN)
MASK_KEYS = Operator(mask_keys, "MaskKeys", INTERNAL_DOMAIN, type_only=("query",))
POSITIONS = Operator(compute_positions, "Positions", INTERNAL_DOMAIN, type_only=_SHAPE_INPUTS)
ROW_WINDOWS = Operator(select_row_windows, "RowWindows", INTERNAL_DOMAIN)
WRITE_IN_PLACE = Operator(write_in_place, "WriteInPlace", INTERNAL_DOMAIN, traits=Trait.IN_PLACE)
