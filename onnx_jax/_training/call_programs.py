"""The forward and the backward pass of one model call, as separate programs that a bucket of shapes shares."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from onnx_jax._base import dtypes
from onnx_jax._kernels.barrier import add_barrier
from onnx_jax._training.jaxpr_parts import JaxprPart

Arrays = Mapping[str, Any]


def compile_in_background(lowered: jax.stages.Lowered) -> Callable[..., Any]:
    """Return the executable of `lowered`, whose first call waits for it. Tracing the next program can run meanwhile."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(lowered.compile)
    pool.shutdown(wait=False)
    return lambda *arguments: future.result()(*arguments)


class CallPrograms:
    """Compiles `apply(params, frozen, arguments)`, which returns outputs by name, and its VJP for `params`.

    The programs run with x64 enabled, since arguments and residuals may have 64 bits. The backward pass writes
    into one of `spare_gradients`, a list of gradients that are no longer needed: on a CPU, new memory page-faults.
    """

    _backward_part: JaxprPart

    def __init__(self, apply: Callable[[Any, Any, Any], Arrays], spare_gradients: list[Any]) -> None:
        self._apply, self._spare_gradients = apply, spare_gradients
        self._inference = jax.jit(apply)
        self._passes: tuple[Callable[..., Any], Callable[..., Any]] | None = None
        self._vjp_sources: list[int | None] = []
        """For each used leaf of the VJP, its index among the forward program's operands followed by its residuals."""

    def run_inference(self, *operands: Any) -> Arrays:
        with jax.enable_x64(True):
            return self._inference(*operands)

    def run_forward(self, *operands: Any) -> tuple[Arrays, Callable[[Arrays], Any]]:
        """Return the outputs, and the function from the cotangents of the float ones to the gradient."""
        with jax.enable_x64(True):
            forward, backward = self._passes = self._passes or self._compile_passes(operands)
            outputs, residuals = forward(*operands)

        def run_backward(cotangents: Arrays) -> Any:
            with jax.enable_x64(True):
                buffers = self._spare_gradients.pop() if self._spare_gradients else _allocate_like(operands[0])
                return backward(buffers, [*jax.tree.leaves(operands), *residuals], dict(cotangents))

        return outputs, run_backward

    def _compile_passes(self, operands: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
        lowered = jax.jit(self._trace_forward).lower(*operands)
        forward, (outputs, residuals) = compile_in_background(lowered), lowered.out_info
        values = [*jax.tree.leaves(operands), *residuals]
        backward = jax.jit(self._trace_backward, donate_argnums=0, keep_unused=True)
        return forward, compile_in_background(backward.lower(operands[0], values, _select_floats(outputs)))

    def _trace_forward(self, params: Any, frozen: Any, arguments: Any) -> tuple[Arrays, list[Any]]:
        def compute_outputs(params: Any) -> tuple[Arrays, Arrays]:
            outputs = self._apply(params, frozen, arguments)
            return _select_floats(outputs), outputs

        cotangents, vjp, outputs = jax.vjp(compute_outputs, params, has_aux=True)
        # JAX also saves values that only the tangents of a JVP read, such as the zeros of each `where`.
        jaxpr = jax.make_jaxpr(lambda vjp, cotangents: vjp(cotangents))(vjp, cotangents)
        self._backward_part = JaxprPart(jaxpr, range(len(jaxpr.outvars)))
        leaves = jax.tree.leaves(vjp)
        used_leaves = {index: leaves[index] for index in self._backward_part.input_indices if index < len(leaves)}
        # Most leaves are weights. As results, they would be copied at each step.
        operands = jax.tree.leaves((params, frozen, arguments))
        operand_ids = set(map(id, operands))
        residuals = list({id(leaf): leaf for leaf in used_leaves.values() if id(leaf) not in operand_ids}.values())
        indices = {id(value): index for index, value in enumerate((*operands, *residuals))}
        self._vjp_sources = [indices.get(id(leaf)) for leaf in leaves]
        return outputs, list(map(add_barrier, residuals))

    def _trace_backward(self, buffers: Any, values: list[Any], cotangents: Arrays) -> Any:
        vjp_leaves = [None if index is None else values[index] for index in self._vjp_sources]
        operands = self._backward_part.select_operands([*vjp_leaves, *jax.tree.leaves(cotangents)])
        return jax.tree.unflatten(jax.tree.structure(buffers), self._backward_part.evaluate(operands))


def _allocate_like(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype), may_alias=False), tree)


def _select_floats(outputs: Arrays) -> Arrays:
    return {name: value for name, value in outputs.items() if dtypes.is_trainable(value.dtype)}
