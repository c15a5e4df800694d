"""Shape buckets and token packing: calls of many shapes share a few compiled programs, and skip their padding."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from onnx_jax._analysis.axes import Value
from onnx_jax._base.errors import NodeError
from onnx_jax._ir.graph import Graph, eliminate_dead_code
from onnx_jax._ir.layer import Quantize
from onnx_jax._model.bucket_graphs import BucketGraphs, label_shapes
from onnx_jax._model.bucket_planner import BucketPlanner
from onnx_jax._model.bucket_policy import Demand
from onnx_jax._model.bucketed_call import BucketedCall
from onnx_jax._model.program import Program
from onnx_jax._model.variant import Variant
from onnx_jax._ops.core.context import CallMode

if TYPE_CHECKING:
    from onnx_jax._model.model import Model

_MAX_TABLE_SIZE = 4096


def plan_bucketed_call(
    model: "Model",
    inputs: Mapping[str, Any],
    used_outputs: Collection[str] | None = None,
    masked_positions_unused: bool = False,
    remaining_call_count: float | None = None,
) -> BucketedCall | None:
    """Plan a call of `model` for a caller that compiles its own programs. Return None if no padding is proved exact.

    The plan depends on earlier ones for the same model, since it prefers their keys.

    Args:
        inputs: Concrete arrays by name.
        used_outputs: The names of the outputs that the caller reads, by default all.
        masked_positions_unused: Whether the caller reads no output where the mask is zero, as with `skip_padding`.
        remaining_call_count: See `Demand`.
    """
    program, x64 = model._fixed.program, jax.config.jax_enable_x64
    with jax.enable_x64(True):
        values = program.signature.bind((), inputs, x64)
        variant = model._select_variant(values)
        if not _supports_buckets(program, variant, values):
            return None
        outputs = tuple(name for name in program.graph.outputs if used_outputs is None or name in used_outputs)
        mask = np.asarray(values[program.mask_input]) != 0 if program.mask_input in values else None
        skips_padding = mask is not None and (masked_positions_unused or program.skip_padding)
        planner, demand = _get_planner(program, variant, values, outputs, skips_padding, is_direct=False)
        demand.remaining_call_count = remaining_call_count
        run_graph = functools.partial(_run_graph, model, variant, x64) if planner.should_pack(mask) else None
        plan = planner.plan_call(values, demand, mask if skips_padding else None, run_graph)
    # Only the original graph reports the activation ranges that training keeps up to date.
    return None if plan and plan.rewrite.graph and _has_static_ranges(program) else plan


def run_direct_call(model: "Model", variant: Variant, values: dict[str, Any], x64: bool) -> Sequence[Any]:
    """Return the outputs of `model` for the converted inputs `values`, from a bucket where that is proved exact."""
    program = model._fixed.program
    signature = _get_signature(variant, values)
    if signature in program.unpadded_signatures or not _supports_buckets(program, variant, values):
        return model._execute(variant, values, CallMode.DIRECT, x64)
    planner, demand = _get_direct_planner(program, variant, values)
    mask = np.asarray(values[program.mask_input]) != 0 if program.mask_input in values else None
    should_pack = planner.should_pack(mask)
    if planner.is_disabled or (not should_pack and planner.claim_original(demand)):
        if mask is None or not planner.can_benefit_from_packing(mask.size):
            _insert_bounded(program.unpadded_signatures, signature, None)
        return model._execute(variant, values, CallMode.DIRECT, x64)
    try:
        run_graph = functools.partial(_run_graph, model, variant, x64) if should_pack else None
        plan = planner.plan_call(values, demand, mask if program.skip_padding else None, run_graph)
        if plan and plan.bucket != demand.create_exact_bucket():
            results = model._execute(
                variant._replace(rewritten=plan.rewrite.graph), plan.arguments, CallMode.DIRECT, x64
            )
            outputs = plan.restore(dict(zip(plan.rewrite.output_names, results, strict=True)))
            return [jax.tree.map(_to_device, outputs[name]) for name in plan.rewrite.output_names]
    except NodeError:
        # An error must describe the caller's own inputs. If they cause none, the padded shapes did.
        results = model._execute(variant, values, CallMode.DIRECT, x64)
        planner.is_disabled = True
        return results
    return model._execute(variant, values, CallMode.DIRECT, x64)


def record_compiled_shapes(program: Program, variant: Variant, values: Mapping[str, Any]) -> None:
    """Make direct calls with the shapes of `values` use the program that was compiled for exactly those."""
    if _supports_buckets(program, variant, values):
        planner, demand = _get_direct_planner(program, variant, values)
        planner.record_original(demand)
        _insert_bounded(program.unpadded_signatures, _get_signature(variant, values), None)


def _has_static_ranges(program: Program) -> bool:
    """Return whether `program` quantizes an activation with a stored scale."""
    return program.has_quantized_operators and any(
        isinstance(node.layer, Quantize)
        and node.layer.is_quantizing
        and program.specs.keys() & node.get_inputs(node.layer.scale)
        for node in program.layers.walk_nodes()
    )


def _to_device(x: np.ndarray) -> Any:
    return x if x.dtype == object else jax.device_put(x)


def _get_signature(variant: Variant, values: Mapping[str, Any]) -> tuple[Any, ...]:
    return variant, *values, *[getattr(value, "shape", None) for value in values.values()]


def _insert_bounded(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= _MAX_TABLE_SIZE:
        table.clear()
    table[key] = value


def _supports_buckets(program: Program, variant: Variant, values: Mapping[str, Any]) -> bool:
    def is_host_readable(value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return value.dtype != object
        return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.committed

    has_side_effects = variant.applies_dropout or program.get_mode_graph(variant.training).statistics
    is_supported = not (has_side_effects or variant.overridden or program.batching) and jax.process_count() == 1
    return is_supported and all(map(is_host_readable, values.values()))


def _run_graph(model: "Model", variant: Variant, x64: bool, graph: Graph, inputs: dict[str, Any]) -> Any:
    return model._execute(variant._replace(rewritten=graph), inputs, CallMode.DIRECT, x64)[0]


def _get_direct_planner(program: Program, variant: Variant, values: Mapping[str, Any]) -> tuple[BucketPlanner, Demand]:
    skips_padding = program.skip_padding and program.mask_input in values
    return _get_planner(program, variant, values, program.graph.outputs, skips_padding, is_direct=True)


def _get_planner(
    program: Program,
    variant: Variant,
    values: Mapping[str, Any],
    outputs: tuple[str, ...],
    skips_padding: bool,
    *,
    is_direct: bool,
) -> tuple[BucketPlanner, Demand]:
    """Return the planner for the calls that differ from this one only in their batch size and length, and its sizes."""
    names = [name for name in program.signature.names if name in values]
    labeled = label_shapes(program.signature.types, {name: values[name].shape for name in names})
    inputs = {name: Value(shape, np.dtype(values[name].dtype)) for name, shape in labeled.shapes.items()}

    def create_graphs() -> BucketGraphs:
        graph, literals = program.canonicalize_variant(variant)
        graph = eliminate_dead_code(replace(graph, outputs=outputs))
        return BucketGraphs(graph, literals, program.specs, inputs, program.mask_input, skips_padding)

    key = (variant, outputs, skips_padding, is_direct, *((value.shape, value.dtype) for value in inputs.values()))
    if (planner := program.bucket_planners.get(key)) is None:
        planner = BucketPlanner(create_graphs, sum(math.prod(shape) for shape, _ in program.specs.values()))
        _insert_bounded(program.bucket_planners, key, planner)
    return planner, Demand(labeled.batch_size, labeled.length)
