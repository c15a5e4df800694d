"""All code that depends on the internals of JAX and XLA, or on their unstable names, but for profiler traces.

When one of these breaks, `test_jax_internals.py` fails.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, Primitive, get_opaque_trace_state, set_current_trace, take_current_trace
from jax.interpreters import ad, batching, mlir, partial_eval

get_trace_state = get_opaque_trace_state
"""Two results compare equal if the same transformations are active."""

evaluate_eagerly = jax.core.eval_context
"""A context in which operations on concrete arrays run at once, also inside a transformation."""
eval_jaxpr = jax.core.eval_jaxpr
use_trace = set_current_trace

with evaluate_eagerly():
    TOP_LEVEL_TRACE_STATE = get_trace_state()


def eliminate_dead_equations(jaxpr: Jaxpr, is_output_used: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Return `jaxpr` for the used outputs, with its constants as leading inputs, and which of those inputs it reads."""
    return partial_eval.dce_jaxpr(partial_eval.convert_constvars_jaxpr(jaxpr), is_output_used)


def get_active_trace() -> Any:
    """Return the innermost trace, for `use_trace` and `is_differentiating_within`."""
    with take_current_trace() as trace:
        return trace


def is_differentiating_within(outer_trace: Any) -> bool:
    """Return whether a `jvp` or a `grad` has begun since `outer_trace` was the innermost trace."""
    trace = get_active_trace()
    while trace is not None and trace is not outer_trace:
        if type(trace).__name__ in ("JVPTrace", "LinearizeTrace"):
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


@jax.jit
def _probe_staging() -> bool:
    return False


def is_staging() -> bool:
    """Return whether a jaxpr is being traced. Arguments cannot tell, since a `jit` may close over all of them."""
    return isinstance(_probe_staging(), jax.core.Tracer)


def is_symbolic_zero(tangent: Any) -> bool:
    """Return whether `tangent` is a symbolic zero."""
    return isinstance(tangent, ad.Zero)


def define_primitive(
    name: str,
    *,
    run: Callable[..., Any] | None = None,
    abstract: Callable[..., Any],
    batch: Callable[..., Any],
    lowerings: Mapping[str, Callable[..., Any]],
    multiple_results: bool = False,
) -> Primitive:
    """Define a JAX primitive. Its params are passed as keywords to all its rules.

    Args:
        name: The primitive's name, without the library's prefix.
        run: The eager implementation. By default, a call outside any `jit` compiles the primitive.
        abstract: The abstract evaluation rule.
        batch: The batching rule. It gets the size of the mapped axis first, and runs even if no operand is mapped.
        lowerings: JAX functions by platform, including one for "default".
        multiple_results: Whether the primitive returns a sequence of arrays.
    """
    result = Primitive(f"onnx_jax_{name}")
    result.multiple_results = multiple_results

    @functools.partial(jax.jit, static_argnums=0)
    def bind(params: tuple[tuple[str, Any], ...], *operands: Any) -> Any:
        return result.bind(*operands, **dict(params))

    result.def_impl(run or jax.disable_jit(False)(lambda *operands, **params: bind(tuple(params.items()), *operands)))
    result.def_abstract_eval(abstract)
    batching.fancy_primitive_batchers[result] = lambda axis, *operands, **params: batch(axis.size, *operands, **params)
    for platform, function in lowerings.items():
        rule = mlir.lower_fun(function, multiple_results=multiple_results)
        mlir.register_lowering(result, rule, None if platform == "default" else platform)
    return result


def define_derivative(target: Primitive, jvp: Callable[..., Any], transpose: Callable[..., Any] | None = None) -> None:
    """Register the rules `jvp` and `transpose` for `target`. Tangents and cotangents may be symbolic zeros."""
    ad.primitive_jvps[target] = jvp
    if transpose:
        ad.primitive_transposes[target] = transpose


def create_zero_tangent(primal: jax.Array) -> Any:
    """Return a symbolic zero tangent for `primal`."""
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def define_bilinear(target: Primitive, gradient: Callable[..., Any], join: Callable[..., Sequence[Any]]) -> None:
    """Register the derivative rules of the bilinear primitive `target`, which has one param.

    Args:
        target: The primitive.
        gradient: `gradient(index, cotangent, other_operand, dtype, param)` transposes it for the operand at `index`.
        join: `join(first, second, param)` is applied to the two tangents if neither is a symbolic zero.
    """

    def transpose(index: int, cotangent: jax.Array, *operands: Any, **params: Any) -> Any:
        return gradient(index, cotangent, operands[1 - index], operands[index].aval.dtype, *params.values())

    ad.defbilinear(target, functools.partial(transpose, 0), functools.partial(transpose, 1))
    product_rule: Callable[..., Any] = ad.primitive_jvps[target]

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        if not any(map(is_symbolic_zero, tangents)):
            tangents = join(*tangents, *params.values())
        return product_rule(primals, tangents, **params)

    define_derivative(target, jvp)


class _LinearMapSpec(NamedTuple):
    config: Any
    input_tree: Any
    output_tree: Any
    output_types: tuple[Any, ...]


def define_linear_map(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """Return `forward(config, residuals, tangents)`, which is linear in `tangents`, with `backward` as its transpose.

    The result takes a fourth argument, a pytree with the types that `forward` returns. JAX's `linear_call` has no
    derivative with respect to the residuals, which a Hessian needs.
    """

    def apply_flat(*leaves: Any, spec: Any) -> list[Any]:
        return jax.tree.leaves(forward(spec.config, *spec.input_tree.unflatten(leaves)))

    def batch(_: int, leaves: Sequence[Any], axes: Sequence[int | None], *, spec: Any) -> Any:
        if all(axis is None for axis in axes):
            return linear_primitive.bind(*leaves, spec=spec), [None] * spec.output_tree.num_leaves
        return jax.vmap(functools.partial(apply_flat, spec=spec), tuple(axes))(*leaves), [
            0
        ] * spec.output_tree.num_leaves

    def jvp(primals: Any, tangents: Any, *, spec: Any) -> Any:
        return jax.jvp(
            functools.partial(apply_flat, spec=spec), tuple(primals), tuple(map(ad.instantiate_zeros, tangents))
        )

    def transpose(cotangents: Any, *leaves: Any, spec: Any) -> list[Any]:
        residuals, _ = spec.input_tree.unflatten(leaves)
        cotangents = spec.output_tree.unflatten(map(ad.instantiate_zeros, cotangents))
        gradients = jax.tree.leaves(backward(spec.config, residuals, cotangents))
        pairs = zip(leaves, [None] * (len(leaves) - len(gradients)) + gradients, strict=True)
        return [gradient if ad.is_undefined_primal(leaf) else None for leaf, gradient in pairs]

    def apply_map(config: Any, residuals: Any, tangents: Any, example_outputs: Any) -> Any:
        (leaves, input_tree), (results, output_tree) = (
            jax.tree.flatten((residuals, tangents)),
            jax.tree.flatten(example_outputs),
        )
        spec = _LinearMapSpec(config, input_tree, output_tree, tuple(map(jax.typeof, results)))
        return jax.tree.unflatten(output_tree, linear_primitive.bind(*leaves, spec=spec))

    lowerings = {"default": apply_flat}
    linear_primitive = define_primitive(
        name, abstract=lambda *_, spec: spec.output_types, batch=batch, lowerings=lowerings, multiple_results=True
    )
    define_derivative(linear_primitive, jvp, transpose)
    return apply_map


@jax.jit
def _call_identity(*arrays: jax.Array) -> Any:
    return arrays


def register_cpu_barrier_lowering(identity: Primitive) -> None:
    """Lower the primitive `identity` to a call with row-major operands that XLA's CPU compiler does not inline."""

    def lower(context: mlir.LoweringRuleContext, *operands: Any) -> Any:
        def call_without_inlining(*arrays: jax.Array) -> Any:
            # `jax.export` rejects a layout constraint, and XLA would all-gather a sharded array for it.
            if _is_single_device(context):
                arrays = tuple(with_layout_constraint(array, Layout(tuple(range(array.ndim)))) for array in arrays)
            return set_xla_metadata(_call_identity(*arrays), inlineable="false")

        return mlir.lower_fun(call_without_inlining)(context, *operands)

    mlir.register_lowering(identity, lower, platform="cpu")


def matmul_with_eigen(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return `a @ b`, computed by Eigen: XLA rewrites this convolution to a dot after it assigns dots to YNNPACK."""
    return jax.lax.conv_general_dilated(a[None], b[None], (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))[0]


def register_single_gpu_lowering(target: Primitive, kernel: Callable[..., Any], fallback: Callable[..., Any]) -> None:
    """Lower `target` on CUDA with the library call `kernel`, or with `fallback` when exporting or on several devices.

    `jax.export` rejects such a call, and XLA may not know how to partition it.
    """

    def lower(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        return mlir.lower_fun(kernel if _is_single_device(context) else fallback)(context, *operands, **params)

    mlir.register_lowering(target, lower, platform="cuda")


def _is_single_device(context: mlir.LoweringRuleContext) -> bool:
    module = context.module_context
    return not module.lowering_parameters.for_export and getattr(module.axis_context, "num_devices", 0) == 1


@contextlib.contextmanager
def include_names_in_cache_keys() -> Iterator[None]:
    """Key the persistent cache on name stacks too. Otherwise a cached program has the names it was stored with."""
    from jax._src.config import compilation_cache_include_metadata_in_key  # no public context manager

    with compilation_cache_include_metadata_in_key(True):
        yield


@contextlib.contextmanager
def cache_all_programs() -> Iterator[None]:
    """Store all programs in the persistent cache. JAX skips those under a second, but a model can have many."""
    from jax._src.config import persistent_cache_min_compile_time_secs as threshold  # no public context manager

    with threshold(0.0 if threshold.value == 1 else threshold.value):
        yield
