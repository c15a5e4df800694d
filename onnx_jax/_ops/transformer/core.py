"""Scaled dot-product attention. Queries, keys and values are (batch, heads, length, size)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_jax._base.dtypes import HALF_FLOATS
from onnx_jax._kernels import cudnn
from onnx_jax._kernels.attention import fits_in_cache
from onnx_jax._kernels.dispatch import dispatch_by_platform
from onnx_jax._kernels.pointwise import masked_softmax
from onnx_jax._kernels.precision import Precision
from onnx_jax._kernels.sharding import is_sharded
from onnx_jax._ops.core.common import upcast_half
from onnx_jax._ops.core.context import get_context
from onnx_jax._ops.core.symbolic_shapes import is_symbolic
from onnx_jax._ops.core.values import Tensor
from onnx_jax._ops.linalg import matmul_unrounded

_MAX_GROUP_SIZE, _MIN_KEY_ELEMENTS = 4, 2**16
"""With more query heads for each key head, or fewer keys, the keys are faster as the right operand."""


class AttentionResult(NamedTuple):
    """The output, and the scores after each stage in at least float32. XLA eliminates the unused ones."""

    output: Tensor
    products: Tensor
    capped: Tensor
    masked: Tensor
    probabilities: Tensor


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weigh: Callable[..., Tensor],
    *terms: Tensor,
    keys_as_columns: bool = False,
    by_row: bool = True,
    logits: Callable[[], cudnn.Logits | None] = lambda: None,
) -> Tensor:
    """Return `weigh(query @ key.T, *terms) @ value`. Heads that share keys have a separate axis.

    `weigh` gets the unrounded products. With `by_row` it treats rows independently. `terms` broadcast to the products.
    `logits` returns the equivalent of `weigh` as the scale and bias of a fused kernel, or None if there is none.
    """

    def attend_block(query: Tensor, key: Tensor, value: Tensor, *terms: Tensor) -> Tensor:
        weights = weigh(_multiply_shared(query, key) if keys_as_columns else _multiply_by_keys(query, key), *terms)
        is_wide = weights.dtype == np.float32 and value.dtype in HALF_FLOATS  # the lowering rounds where that pays
        return _multiply_shared(weights if is_wide else weights.astype(value.dtype), value).astype(value.dtype)

    operands, context = (query, key, value, *terms), get_context()
    can_split = by_row and not (context.symbolic or context.is_eager or is_sharded(*operands))
    if not can_split or min(operand.ndim for operand in operands[:3]) < 2:
        return attend_block(*operands)
    precision = Precision.from_dtypes(query.dtype, context.compute_dtype)
    if precision.is_half and cudnn.is_available() and (fused_logits := logits()):
        keys = key.swapaxes(-1, -2) if keys_as_columns else key
        if cudnn.supports_operands(query, keys, value, fused_logits.bias):
            return cudnn.attend(query, keys, value, fused_logits, precision.operand_dtype).astype(value.dtype)
    if fits_in_cache(operands, context.vmap_size):
        return attend_block(*operands)
    return dispatch_by_platform("attention", attend_block, *operands, examples=context.vmap_size)


def _multiply_by_keys(query: Tensor, key: Tensor) -> Tensor:
    """Return `query @ key.mT`. For one token, many keys are the left operand, which XLA reads without a copy."""
    is_grouped = query.ndim == key.ndim > 2 and not is_symbolic((*query.shape, *key.shape)) and key.shape[-3] == 1
    if is_grouped and query.shape[-2] == 1 and query.shape[-3] <= _MAX_GROUP_SIZE and key.size >= _MIN_KEY_ELEMENTS:
        return matmul_unrounded(key.squeeze(-3), query.squeeze(-2), transpose_b=True).swapaxes(-1, -2)[..., None, :]
    return _multiply_shared(query, key.swapaxes(-1, -2))


def _multiply_shared(x: Tensor, shared: Tensor) -> Tensor:
    """Return `x @ shared`. Matrices of `x` that share a right operand are stacked as rows, so it is not repeated."""
    if not (x.ndim == shared.ndim > 2 and shared.shape[-3] == 1):
        return matmul_unrounded(x, shared)
    y = matmul_unrounded(lax.collapse(x, x.ndim - 3, x.ndim - 1), shared.squeeze(-3))
    return y.reshape(*y.shape[:-2], *x.shape[-3:-1], y.shape[-1])


def unpack_heads(x: Tensor, heads: int | None) -> Tensor:
    """Reshape `x` from (batch, length, heads * size) to (batch, length, heads, size)."""
    if x.ndim != 3 or not heads or x.shape[-1] % heads:
        raise ValueError(
            f"cannot split a tensor of shape {list(x.shape)} into {heads or 'an unstated number of'} heads"
        )
    return jnp.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """Convert `x` from (batch, length, heads * size) to (batch, heads, length, size), unless it has rank 4."""
    return jnp.asarray(x) if x.ndim == 4 else unpack_heads(x, heads).swapaxes(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def create_positions(length: int, start: Tensor = 0) -> Tensor:
    """Return `length` consecutive positions from `start`, a scalar or one for each row, as (1 or batch, length)."""
    return jnp.asarray(start).astype(np.int32).reshape(-1, 1) + jnp.arange(length, dtype=np.int32)


def compute_window_mask(queries: Tensor, keys: Tensor, left: int = -1, right: int = -1) -> Tensor:
    """Return which `keys` are within `left` and `right` positions of `queries`. A negative extent is unlimited."""
    offsets = keys[:, None, None, :] - queries[:, None, :, None]
    max_distance = np.iinfo(np.int32).max
    left, right = (max_distance if extent < 0 else min(extent, max_distance) for extent in (left, right))
    return (offsets >= -left) & (offsets <= right)


def compute_length_mask(keys: Tensor, ends: Tensor) -> Tensor:
    """Return a mask of rank 4 that is true for the positions `keys` before the row's element of `ends`."""
    return (keys < ends.astype(np.int32).reshape(-1, 1))[:, None, None, :]


def pad_axis(x: Tensor, length: int, fill: float = 0, axis: int = -1) -> Tensor:
    """Extend `axis` of `x` to `length` with `fill`."""
    if x.shape[axis] > length:
        raise ValueError(f"a tensor of shape {list(x.shape)} covers more than the {length} available positions")
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, length - x.shape[axis])
    return jnp.pad(x, widths, constant_values=np.array(fill, x.dtype)) if length > x.shape[axis] else x


def _split_groups(x: Tensor, groups: int) -> Tensor:
    """Reshape `x` from (batch, heads, ...) to (batch, groups, heads per group, ...), keeping broadcast axes."""
    x = x.reshape((1,) * (4 - x.ndim) + x.shape)
    if x.shape[1] == 1:
        return x[:, None]
    if x.shape[1] % groups:
        raise ValueError(f"{x.shape[1]} query heads cannot share {groups} key and value heads")
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])


def multiply_grouped(x: Tensor, shared: Tensor) -> Tensor:
    """Return `x @ shared` for each head, where consecutive heads of `x` use the same head of `shared`."""
    return lax.collapse(_multiply_shared(_split_groups(x, shared.shape[1]), shared[:, :, None]), 1, 3)


def compute_scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    return multiply_grouped(query, key.swapaxes(2, 3)) * _get_scale(query, scale)


def _get_scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def normalize_scores(scores: Tensor, sink: Tensor = None) -> Tensor:
    """Return the softmax of `scores` over the keys. `sink` is each head's score for an extra key without a value."""
    if sink is None:
        return masked_softmax(upcast_half(scores), scores.ndim - 1).astype(scores.dtype)
    column = jnp.broadcast_to(sink.astype(scores.dtype), (*scores.shape[:-1], 1))
    return normalize_scores(jnp.concatenate([scores, column], -1))[..., :-1]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    bias: Tensor = None,
    visible: Tensor = None,
    sink: Tensor = None,
    softmax_dtype: np.dtype | None = None,
    implicit_mask: cudnn.ImplicitMask | None = None,
) -> AttentionResult:
    """Compute attention with the additive `bias` and the mask `visible`.

    A fully masked query has an output and a gradient of zero. `implicit_mask`, if given, is equivalent to `bias` and
    `visible` together, and replaces them in a fused kernel.
    """
    named_terms = {"bias": bias, "visible": visible, "sink": None if sink is None else sink.reshape(-1, 1, 1)}
    terms = {name: term for name, term in named_terms.items() if term is not None}

    def compute_stages(
        products: Tensor, bias: Tensor = None, visible: Tensor = None, sink: Tensor = None
    ) -> list[Tensor]:
        capped = softcap * jnp.tanh(products / softcap) if softcap > 0 else products
        masked = capped if bias is None else capped + jnp.broadcast_to(bias.astype(capped.dtype), capped.shape)
        if visible is not None:
            masked = jnp.where(jnp.broadcast_to(visible, masked.shape), masked, np.array(-np.inf, masked.dtype))
        return [products, capped, masked, normalize_scores(masked.astype(softmax_dtype or masked.dtype), sink)]

    def weigh(products: Tensor, *parts: Tensor) -> Tensor:
        return compute_stages(products * _get_scale(query, scale), **dict(zip(terms, parts, strict=True)))[-1]

    scores = compute_stages(compute_scores(query, key.astype(query.dtype), scale), **terms)
    shared = (operand.astype(query.dtype)[:, :, None] for operand in (key, value))
    grouped, *parts = (_split_groups(operand, key.shape[1]) for operand in (query, *terms.values()))

    def create_logits() -> cudnn.Logits | None:
        if softcap > 0 or sink is not None:
            return None
        if implicit_mask is not None:
            return cudnn.Logits(_get_scale(query, scale), None, 0.0, implicit_mask)
        grouped_terms = dict(zip(terms, parts, strict=True))
        total = grouped_terms.get("bias")
        if visible is not None:
            total = jnp.where(grouped_terms["visible"], grouped_terms.get("bias", 0.0), -np.inf)
        return cudnn.Logits(_get_scale(query, scale), total, 0.0)

    y = compute_attention(grouped, next(shared), next(shared), weigh, *parts, logits=create_logits)
    return AttentionResult(lax.collapse(y, 1, 3), *scores)
