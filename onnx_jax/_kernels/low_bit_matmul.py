"""Matrix products with a packed low-bit matrix. A dequantized copy, if one is needed, is live for one product only."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_jax._base.jax_internals import define_derivative, define_primitive, is_symbolic_zero
from onnx_jax._kernels import matmul_cpu
from onnx_jax._kernels.barrier import add_barrier, add_joint_barrier
from onnx_jax._kernels.precision import Precision, dot_default
from onnx_jax._kernels.scopes import CPU_MATMUL_PRECISION, tracing_defaults
from onnx_jax._kernels.sharding import unify_varying_axes

_MAX_WORDS_PER_BLOCK = 4
"""Bounds the size of the fused expression, which has one term for each quantized value of a block."""
_MAX_FUSED_ROWS = 4


class PackedMatrix(NamedTuple):
    words: jax.Array
    """The packed values: 32-bit words of shape (word, block, column), low bits first."""
    scales: jax.Array
    """float32, of shape (block, column)."""
    zero_points: jax.Array
    """float32, of the same shape as `scales`, or a single element."""


def pack_matrix(quantized_bytes: jax.Array, scales: jax.Array, zero_points: jax.Array) -> PackedMatrix:
    """Pack `quantized_bytes`, of shape (column, block, byte). `scales` and `zero_points` are (column, block)."""
    column_count, _, block_bytes = quantized_bytes.shape
    words_per_block = next(divisor for divisor in range(_MAX_WORDS_PER_BLOCK, 0, -1) if block_bytes // 4 % divisor == 0)
    words = lax.bitcast_convert_type(quantized_bytes.reshape(column_count, -1, words_per_block, 4), np.uint32)

    def to_block_major(x: jax.Array) -> jax.Array:
        return (jnp.repeat(x.T, block_bytes // 4 // words_per_block, 0) if x.size > 1 else x).astype(np.float32)

    return PackedMatrix(words.transpose(2, 1, 0), to_block_major(scales), to_block_major(zero_points))


class _Params(NamedTuple):
    bits: int
    is_transposed: bool
    precision: Precision


def packed_matmul(x: jax.Array, matrix: PackedMatrix, bits: int, precision: Precision) -> jax.Array:
    """Return `x @ matrix` in float32. `x` has one column for each `bits`-wide value in a column of `matrix`."""
    return _packed_matmul_p.bind(
        *unify_varying_axes((x.astype(np.float32), *matrix)), params=_Params(bits, False, precision)
    )


def _dequantize(matrix: PackedMatrix, bits: int) -> jax.Array:
    words, scales, zero_points = matrix
    shifts = jnp.arange(0, 32, bits, dtype=np.uint32)[:, None]
    fields = words.swapaxes(0, 1)[:, :, None] >> shifts & np.uint32(2**bits - 1)
    quantized = fields.astype(np.int32).astype(np.float32)
    return ((quantized - zero_points[:, None, None]) * scales[:, None, None]).reshape(-1, words.shape[-1])


def _dequantize_and_multiply(x: jax.Array, *matrix: jax.Array, params: _Params) -> jax.Array:
    with tracing_defaults(params.precision.matmul_precision):
        return dot_default(
            x, _dequantize(PackedMatrix(*matrix), params.bits), params.precision, False, params.is_transposed
        )


def _lower_default(*operands: jax.Array, params: _Params) -> jax.Array:
    # Without the barrier, the backward pass would keep the forward pass's dequantized copy live.
    return _dequantize_and_multiply(*lax.optimization_barrier(operands), params=params)


def _lower_cpu(x: jax.Array, *matrix: jax.Array, params: _Params) -> jax.Array:
    with tracing_defaults(CPU_MATMUL_PRECISION):
        # Without the barrier, XLA dequantizes the matrix early, or hoists it out of a loop, and keeps the result live.
        x, *matrix_arrays = add_joint_barrier(x, *matrix)
        if isinstance(row_count := x.shape[0], int) and row_count <= _MAX_FUSED_ROWS and not params.is_transposed:
            return _multiply_fused(x, PackedMatrix(*matrix_arrays), params.bits)
        dequantized = add_barrier(_dequantize(PackedMatrix(*matrix_arrays), params.bits))
        return matmul_cpu.dot(x, dequantized, params.precision, transpose_b=params.is_transposed)


def _multiply_fused(x: jax.Array, matrix: PackedMatrix, bits: int) -> jax.Array:
    """Return `x @ matrix` without a dequantized copy, for an `x` with few rows.

    Each bit field is masked without a shift, and its input is scaled down to match. Only the top field is shifted.
    """
    words, scales, zero_points = matrix
    words_per_block, block_count, _ = words.shape
    low_shifts = range(0, 32 - bits, bits)
    x = x.reshape(len(x), block_count, words_per_block, -1)
    scaled = add_barrier(x * np.array([*(0.5**shift for shift in low_shifts), 1], np.float32), force=True)
    terms = [-zero_points * add_barrier(x.sum((2, 3)), force=True)[..., None]]
    inputs = jnp.split(scaled.reshape(len(x), block_count, -1), words_per_block, 2)
    terms += map(_multiply_word, jnp.unstack(lax.bitcast_convert_type(words, np.int32)), inputs)
    # XLA does not vectorize the expression if it is fused with the sum over blocks.
    block_sums = add_barrier(functools.reduce(operator.add, terms) * scales, force=True)
    if len(x) == 1:
        return matmul_cpu.multiply_row(jnp.ones((1, block_count), np.float32), block_sums[0])
    return block_sums.sum(1)


@jax.jit
def _multiply_word(word: jax.Array, inputs: jax.Array) -> jax.Array:
    """Return the sum of the bit fields of `word`, each times its scaled input along the last axis of `inputs`."""
    bits = 32 // inputs.shape[2]
    *low_shifts, top_shift = range(0, 32, bits)
    fields = [
        *(word & np.int32(2**bits - 1 << shift) for shift in low_shifts),
        lax.shift_right_logical(word, np.int32(top_shift)),
    ]
    pairs = zip(fields, jnp.split(inputs, len(fields), 2), strict=True)
    return functools.reduce(operator.add, (field.astype(np.float32) * x for field, x in pairs))


def _abstract_eval(x: Any, words: Any, *_: Any, params: _Params) -> Any:
    words_per_block, block_count, column_count = words.shape
    row_count = words_per_block * block_count * 32 // params.bits
    return x.update(shape=(x.shape[0], row_count if params.is_transposed else column_count))


def _batch_rule(_: int, operands: Sequence[jax.Array], axes: Sequence[int | None], *, params: _Params) -> Any:
    if any(axis is not None for axis in axes[1:]):
        return jax.vmap(functools.partial(_dequantize_and_multiply, params=params), tuple(axes))(*operands), 0
    if axes[0] is None:
        return _packed_matmul_p.bind(*operands, params=params), None
    x = jnp.moveaxis(operands[0], axes[0], 0)
    y = _packed_matmul_p.bind(lax.collapse(x, 0, 2), *operands[1:], params=params)
    return y.reshape(*x.shape[:2], y.shape[-1]), 0


def _jvp_rule(primals: Any, tangents: Any, *, params: _Params) -> Any:
    (x, words, *quantization), (x_tangent, _, *quantization_tangents) = primals, tangents
    terms = [] if is_symbolic_zero(x_tangent) else [_packed_matmul_p.bind(x_tangent, *primals[1:], params=params)]
    if not all(map(is_symbolic_zero, quantization_tangents)):
        dense_tangents = [
            jnp.zeros_like(primal) if is_symbolic_zero(tangent) else tangent
            for primal, tangent in zip(quantization, quantization_tangents, strict=True)
        ]
        multiply = functools.partial(_dequantize_and_multiply, x, words, params=params)
        terms.append(jax.jvp(multiply, quantization, dense_tangents)[1])
    return _packed_matmul_p.bind(*primals, params=params), functools.reduce(operator.add, terms)


def _transpose_rule(cotangent: Any, _: Any, *matrix: jax.Array, params: _Params) -> Any:
    if is_symbolic_zero(cotangent):
        return None, None, None, None
    transposed_params = params._replace(is_transposed=not params.is_transposed)
    return _packed_matmul_p.bind(cotangent, *matrix, params=transposed_params), None, None, None


_packed_matmul_p: Any = define_primitive(
    "packed_product",
    abstract=_abstract_eval,
    batch=_batch_rule,
    lowerings={"cpu": _lower_cpu, "default": _lower_default},
)
define_derivative(_packed_matmul_p, _jvp_rule, _transpose_rule)
