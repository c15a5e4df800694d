"""onnxruntime's GroupQueryAttention, whose cache holds a different number of tokens for each batch entry."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx_jax._ir.layer import Attention
from onnx_jax._kernels.cudnn import ImplicitMask
from onnx_jax._ops.core.common import is_absent
from onnx_jax._ops.core.context import concretize, is_static
from onnx_jax._ops.core.registry import MICROSOFT, operator
from onnx_jax._ops.core.values import Tensor
from onnx_jax._ops.normalization import rms_norm
from onnx_jax._ops.transformer import core
from onnx_jax._ops.transformer.cache import tensor_scatter
from onnx_jax._ops.transformer.rotary import rotary_embedding


@operator(
    "GroupQueryAttention",
    domain=MICROSOFT,
    layer=Attention(mask_convention="grouped_query"),
    settings=("total_length", "last_positions", "position_ids", "query_lengths"),
    state=("cos", "sin", "key_scale", "value_scale"),
    weights=("sink", "query_gain", "key_gain"),
)
def group_query_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_key: Tensor,
    past_value: Tensor,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor = None,
    sin: Tensor = None,
    position_ids: Tensor = None,
    attention_bias: Tensor = None,
    sink: Tensor = None,
    key_scale: Tensor = None,
    value_scale: Tensor = None,
    query_gain: Tensor = None,
    key_gain: Tensor = None,
    query_lengths: Tensor = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    is_cached: int = 0,
) -> tuple[Tensor, ...]:
    """Attend with shared key and value heads. The cache holds floats, and may have spare capacity for new tokens."""
    if (k_quant_type, v_quant_type) != ("NONE", "NONE"):
        raise ValueError("a quantized key-value cache is not supported: export the model with a float cache")
    query, key, value = _split_operands(query, key, value, num_heads, kv_num_heads)
    length, capacity = query.shape[2], 0 if past_key is None else past_key.shape[2]
    # `generate` sets `is_cached`: the cache already holds the new entries, and its spare capacity is finite.
    if is_cached:
        total = capacity
    elif capacity or is_static(total_length):
        total = concretize(total_length).item()
    else:
        total = length
    ends = jnp.asarray(last_positions).astype(np.int32).reshape(-1) + 1
    starts = ends - (jnp.minimum(ends, length) if query_lengths is None else query_lengths.reshape(-1))
    queries = core.create_positions(length, starts)

    if do_rotary and position_ids is None:
        position_ids = jnp.where(queries < ends[:, None], queries, jnp.minimum(queries, len(cos) - 1))
    elif do_rotary and length == total and query_lengths is None:  # a first prompt counts on from the first id
        position_ids = core.create_positions(length, position_ids.reshape(-1)[0])
    rotation = (cos, sin, position_ids, rotary_interleaved) if do_rotary else None
    query = _normalize_and_rotate(query, query_gain, q_norm_epsilon or qk_norm_epsilon, rotation)

    cached_count = starts if key.size else ends  # a layer that reads another's cache brings no keys
    if sliding_window_cache:
        capacity = capacity or max(local_window_size, 0)  # an omitted past starts the smallest valid cache
        first_position = _count_evicted(cached_count, capacity, local_window_size)
    else:
        first_position, capacity = jnp.zeros_like(ends), jax.core.max_dim(capacity, total)
    may_overflow = sliding_window_cache or query_lengths is not None  # new rows may reach past the cache's end
    buffer_length = capacity + length if may_overflow else capacity
    if is_cached:
        key, value = past_key, past_value
    else:
        key = _normalize_and_rotate(key, key_gain, k_norm_epsilon or qk_norm_epsilon, rotation) if key.size else key
        key = _write_entries(past_key, key, cached_count - first_position, buffer_length)
        value = _write_entries(past_value, value, cached_count - first_position, buffer_length)

    keys = core.create_positions(buffer_length, first_position)
    left_extent = local_window_size - 1 if local_window_size > 0 else -1
    window_mask = core.compute_window_mask(queries, keys, left_extent, 0 if causal else -1)
    visible = core.compute_length_mask(keys, ends) & window_mask
    if attention_bias is not None and sliding_window_cache:
        attention_bias = jnp.take_along_axis(attention_bias, keys[:, None, None], 3, mode="clip")
    if sink is None and smooth_softmax == 1:
        sink = np.zeros(1, query.dtype)
    bias = None if attention_bias is None else core.pad_axis(attention_bias[..., :buffer_length], buffer_length)
    is_first_prompt = buffer_length == length and not may_overflow
    implicit_mask = ImplicitMask(bool(causal), ends) if is_first_prompt and bias is None and left_extent < 0 else None
    result = core.attend(
        query,
        key,
        value,
        scale=scale or None,
        softcap=softcap,
        bias=bias,
        visible=visible,
        sink=sink,
        implicit_mask=implicit_mask,
    )

    if may_overflow:
        new_first = _count_evicted(ends, capacity, local_window_size) if sliding_window_cache else first_position
        rows = core.create_positions(capacity, new_first - first_position)
        key, value = (_select_rows(cache, rows, ends - first_position) for cache in (key, value))
    scores = result.probabilities if qk_output == 2 else jnp.where(visible, result.masked, 0)
    return core.merge_heads(result.output), key, value, scores[..., :total].astype(query.dtype)


def compute_cache_entries(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    last_positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor,
    key_gain: Tensor,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    rotary_interleaved: int = 0,
    **_: Any,
) -> tuple[Tensor, ...]:
    """Return the key and the value that `group_query_attention` caches for one token, and each row's cache index."""
    key, value = _split_operands(query, key, value, num_heads, kv_num_heads)[1:]
    indices = jnp.maximum(last_positions, 0).astype(np.int32).reshape(-1)
    position_ids = indices[:, None] if position_ids is None else position_ids
    rotation = (cos, sin, position_ids, rotary_interleaved) if do_rotary else None
    return _normalize_and_rotate(key, key_gain, k_norm_epsilon or qk_norm_epsilon, rotation), value, indices


def _normalize_and_rotate(heads: Tensor, gain: Tensor, epsilon: float, rotation: tuple[Any, ...] | None) -> Tensor:
    """`rotation` is the cosines, the sines, the position ids, and whether the pairs are interleaved."""
    heads = heads if gain is None else rms_norm(heads, gain, epsilon=epsilon)[0]
    if rotation is None:
        return heads
    cos, sin, position_ids, interleaved = rotation
    return rotary_embedding(
        heads, cos, sin, position_ids, interleaved=interleaved, rotary_embedding_dim=2 * cos.shape[-1]
    )


def _split_operands(query: Tensor, key: Tensor, value: Tensor, heads: int, groups: int) -> list[Tensor]:
    if key is None:
        return jnp.split(core.split_heads(query, heads + 2 * groups), [heads, heads + groups], 1)
    return [core.split_heads(query, heads), core.split_heads(key, groups), core.split_heads(value, groups)]


def _write_entries(past: Tensor, new: Tensor, starts: Tensor, buffer_length: int) -> Tensor:
    """Return a cache of `buffer_length` rows: `past` up to the index in `starts`, then `new`, then zeros."""
    if is_absent(past):
        return tensor_scatter(jnp.zeros((*new.shape[:2], buffer_length, new.shape[3]), new.dtype), new, starts)
    is_valid = core.compute_length_mask(core.create_positions(past.shape[2]), starts).swapaxes(2, 3)
    return tensor_scatter(core.pad_axis(jnp.where(is_valid, past, 0), buffer_length, axis=2), new, starts)


def _select_rows(cache: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """Return `rows` of each batch entry of `cache`, with zeros from the index in `ends` on."""
    selected = jnp.take_along_axis(cache, rows[:, None, :, None], 2, mode="clip")
    return jnp.where(core.compute_length_mask(rows, ends).swapaxes(2, 3), selected, 0)


def _count_evicted(count: Tensor, capacity: int, window: int) -> Tensor:
    """Return how many of `count` tokens a sliding cache has evicted. When full, it evicts all outside `window`."""
    if not 0 < window <= capacity:
        raise ValueError(
            f"sliding_window_cache=1 requires past_key with at least local_window_size={window} rows, got {capacity}"
        )
    step = capacity - window + 1
    return (jnp.maximum(count - capacity, 0) + step - 1) // step * step
