"""Matrix products in the layouts for which XLA's CPU runtime has its fastest kernels."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from onnx_jax._base.jax_internals import matmul_with_eigen
from onnx_jax._kernels.barrier import add_barrier, add_joint_barrier, is_large, materialize_transpose
from onnx_jax._kernels.precision import Precision

_MAX_THIN_SIZE = 64
"""A product with a dimension this small is memory-bound, so a layout or dtype conversion costs more than it saves."""
_FEW_ROWS = 8
_CACHE_ELEMENTS = 2**18
_UNCACHED_ELEMENTS = 2**20
"""From this size of the right operand on, Eigen is faster for few rows too."""


@functools.cache
def has_only_avx2() -> bool:
    """Return whether the CPU has AVX2 but not AVX-512.

    On such a CPU, Eigen's kernels are 10% faster than XLA's default ones, and the bfloat16 kernels are half as fast.
    """
    extensions = np.show_config("dicts")["SIMD Extensions"].get("found", ())
    return "X86_V3" in extensions and "X86_V4" not in extensions


def prefers_transposed_rhs(row_count: int, dtype: np.dtype) -> bool:
    """Return whether to store the right operand transposed, for a left operand of `row_count` rows.

    The product then uses it as its left operand, which XLA does not repack on each call.
    """
    return (
        dtype == np.float32 and not jax.export.is_symbolic_dim(row_count) and _FEW_ROWS <= row_count <= _MAX_THIN_SIZE
    )


def prefers_transposed_copy(shape: tuple[int, ...], row_count: int, transpose_b: bool) -> bool:
    """Return whether to transpose a right operand that is stored with `shape`, and that is not in the cache.

    One row reads it 25% to 55% faster if its longer axis is the contiguous one, whichever axis it contracts.
    A few rows read it up to twice as fast with `transpose_b`, since XLA then does not repack it.
    """
    if len(shape) != 2 or math.prod(shape) < _CACHE_ELEMENTS:
        return False
    return shape[0] >= 2 * shape[1] if row_count == 1 else row_count <= _FEW_ROWS and not transpose_b


def dot(
    a: jax.Array, b: jax.Array, precision: Precision, transpose_a: bool = False, transpose_b: bool = False
) -> jax.Array:
    """Return `a @ b`. `transpose_a` and `transpose_b` say that the operand is stored transposed."""
    if precision.result_dtype == np.float16:  # a CPU has no float16 kernels, so rounding the operands gains nothing
        a, b, precision = a.astype(np.float32), b.astype(np.float32), precision.with_widened_operands
    rows, depth = a.shape[-2:][:: -1 if transpose_a else 1]
    columns = b.shape[-2 if transpose_b else -1]
    result_size = math.prod((*a.shape[:-2], rows, columns))
    if any(map(jax.export.is_symbolic_dim, (a.size, b.size))) or not (is_large(a) or is_large(b)):
        a, b = (operand.astype(precision.operand_dtype).astype(precision.accumulator_dtype) for operand in (a, b))
        return _dot_general(a, b, transpose_a, transpose_b)
    min_size = min(rows, depth, columns)
    if not (a.dtype == b.dtype and min_size <= _MAX_THIN_SIZE and max(a.size, b.size, result_size) >= _CACHE_ELEMENTS):
        a, b = (operand.astype(precision.operand_dtype) for operand in (a, b))
    if a.dtype != jnp.bfloat16 or min_size == 1 or has_only_avx2():
        a, b = (operand.astype(precision.accumulator_dtype) for operand in (a, b))
    if rows == 1 and a.ndim == 2 and columns > 1:
        return multiply_row(a.reshape(1, depth), b, transpose_b)
    if a.dtype == np.float32 and a.ndim == 2 and min_size > 1:
        # XLA repacks the right operand on each call, so make it the smaller one.
        if transpose_b and not transpose_a and rows <= _MAX_THIN_SIZE and rows < columns:
            uses_eigen = has_only_avx2() and rows > _FEW_ROWS
            y = matmul_with_eigen(b, materialize_transpose(a)) if uses_eigen else b @ a.T
            # Without a barrier, XLA folds the transpose of a small `y` into the product, which swaps the operands back.
            return materialize_transpose(add_barrier(y, force=b.size >= _CACHE_ELEMENTS))
        if has_only_avx2() and not transpose_b and (rows > _FEW_ROWS or b.size >= _UNCACHED_ELEMENTS):
            return matmul_with_eigen(materialize_transpose(a) if transpose_a else a, b)
    # The bfloat16 kernels accept no transposed operand. Use the operand order that copies fewer elements.
    is_bfloat16 = a.dtype == jnp.bfloat16
    copied = (transpose_a and is_bfloat16) * a.size + (transpose_b and is_bfloat16) * b.size
    copied_if_swapped = (
        (not transpose_b) * b.size + (is_bfloat16 and not transpose_a) * a.size + (1 + is_bfloat16) * result_size
    )
    if copied_if_swapped < copied:
        return materialize_transpose(_dot_general(b, a, not transpose_b, not transpose_a))
    return _dot_general(a, b, transpose_a, transpose_b)


def multiply_row(a: jax.Array, b: jax.Array, transpose_b: bool = False) -> jax.Array:
    """Return `a @ b` for an `a` of one row, between barriers. Fused with another operation, it is 30 times slower."""
    row, b = (add_barrier(operand, force=True) for operand in (a[0], b))
    return add_barrier(b @ row if transpose_b else row @ b, force=True)[None]


def _dot_general(a: jax.Array, b: jax.Array, transpose_a: bool, transpose_b: bool) -> jax.Array:
    if a.dtype != jnp.bfloat16:
        return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)
    a = materialize_transpose(a) if transpose_a else a
    # If XLA folded an adjacent transpose into this product, it would have no kernel for it at run time.
    y = jnp.matmul(
        *add_joint_barrier(a, materialize_transpose(b) if transpose_b else b), preferred_element_type=np.float32
    )
    return add_barrier(y, force=True)
