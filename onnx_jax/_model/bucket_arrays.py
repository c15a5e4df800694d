"""Convert arrays between their true shapes and those of a bucket. It all runs in NumPy, so nothing is compiled."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_jax._analysis.axes.facts import Shape
from onnx_jax._model.bucket_policy import Bucket, Demand
from onnx_jax._ops.core.polynomial import Size, evaluate_size, get_factors, get_symbols
from onnx_jax._ops.internal.padding import BATCH, LENGTH
from onnx_jax._passes.transforms import token_layouts

Sizes = tuple[int, int]
"""A batch size and a length."""


def repeat_edges(x: Any, shape: Shape, sizes: Sizes) -> np.ndarray:
    """Pad the `BATCH` and `LENGTH` axes of `x`, whose labels are `shape`, to `sizes` with their last elements."""
    x, targets = np.asarray(x), dict[Size, int](zip((BATCH, LENGTH), sizes, strict=True))
    for axis, label in enumerate(shape):
        if targets.get(label, 0) > x.shape[axis]:
            x = x.take(np.arange(targets[label]), axis, mode="clip")
    return x


def create_lengths(demand: Demand, sizes: Sizes) -> np.ndarray:
    """Return the input that defines the dense layout."""
    lengths = np.full(sizes, -1, np.int32)
    lengths[: demand.batch_size] = demand.length
    return lengths


def pack_tokens(is_needed: np.ndarray, demand: Demand, bucket: Bucket) -> dict[str, np.ndarray]:
    """Return the inputs that define the packed layout of the tokens where the boolean matrix `is_needed` is true."""
    assignment = demand.assign_rows(bucket.row_length)
    sequences, columns = np.nonzero(is_needed)
    packed_indices = np.asarray(assignment.starts, np.int32)[:, None] + np.cumsum(is_needed, 1, np.int32) - 1
    tokens, segments = np.full((2, bucket.row_count, bucket.row_length), -1, np.int32)
    tokens.flat[packed_indices[is_needed]] = sequences * bucket.length + columns
    segments.flat[packed_indices[is_needed]] = sequences
    # Spare capacity holds copies of real tokens, which no other token attends to.
    tokens, segments = np.where(tokens < 0, tokens[:, :1], tokens), np.where(tokens < 0, ~segments[:, :1], segments)
    tokens[assignment.row_count :], segments[assignment.row_count :] = tokens[0], segments[0]
    return {
        token_layouts.PACKED: tokens,
        token_layouts.SEGMENTS: segments,
        token_layouts.PACKED_INDICES: repeat_edges(packed_indices * is_needed, (BATCH, LENGTH), bucket[1:3]),
    }


def _unmerge_sizes(shape: Shape, actual_shape: Sequence[int], sizes: Sizes) -> list[list[int]]:
    """Return the factors of each axis for `sizes`. An axis that depends on neither keeps its `actual_shape`."""
    values = {"batch": sizes[0], "length": sizes[1]}
    return [
        [evaluate_size(factor, values) for factor in get_factors(size)]
        if values.keys() & get_symbols(size)
        else [actual]
        for size, actual in zip(shape, actual_shape, strict=True)
    ]


def resize_padding(x: Any, shape: Shape, old_sizes: Sizes, new_sizes: Sizes) -> np.ndarray:
    """Cut `x`, whose labels are `shape`, down from `old_sizes` to `new_sizes`, or extend it with zeros."""
    x = np.asarray(x)
    old_factors, new_factors = (_unmerge_sizes(shape, x.shape, sizes) for sizes in (old_sizes, new_sizes))
    old_shape, new_shape = ([size for axis in factors for size in axis] for factors in (old_factors, new_factors))
    common: tuple[Any, ...] = (*map(slice, map(min, old_shape, new_shape)), ...)
    y = x.reshape(old_shape)[common]
    if y.shape != tuple(new_shape):
        y, part = np.zeros(new_shape, x.dtype), y
        y[common] = part
    return y.reshape([math.prod(factors) for factors in new_factors])


def copy_tokens(source: np.ndarray, source_indices: np.ndarray, sizes: Sizes, indices: np.ndarray) -> np.ndarray:
    """Return zeros whose first two axes are `sizes`, with the tokens at `source_indices` of `source` at `indices`.

    Both are flat indices over the first two axes.
    """
    y = np.zeros((math.prod(sizes), *source.shape[2:]), source.dtype)
    y[indices] = source.reshape(-1, *source.shape[2:])[source_indices]
    return y.reshape(*sizes, *source.shape[2:])
