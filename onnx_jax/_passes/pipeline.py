"""Every pass, in the order in which it runs.

`Program` derives the graph for its mode (tied weights, training), and then calls, for each kind of call: `specialize`,
`canonicalize`, at most one of `pad_for_generation`, `rewrite_for_bucket` and `zero_masked_outputs`, then `optimize`,
`split_weight_packing` if the weights are concrete, and `schedule_graph`.
"""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnx_jax._analysis.axes import AxisAnalysis
from onnx_jax._analysis.axes.tokens import TokenFlow
from onnx_jax._analysis.constants import MAX_FOLDED_ELEMENTS
from onnx_jax._analysis.decoder import Decoder
from onnx_jax._analysis.layers import Specs
from onnx_jax._frontend.fused import decompose_fused_node
from onnx_jax._ir.graph import Constant, Graph, Node, eliminate_dead_code
from onnx_jax._ir.pass_manager import Literals, PassManager
from onnx_jax._ops.internal.quantized_weights import QuantizedWeight
from onnx_jax._passes.canonicalize.attention import fuse_attention
from onnx_jax._passes.canonicalize.cse import eliminate_common_subexpressions
from onnx_jax._passes.canonicalize.fusion import fuse_patterns
from onnx_jax._passes.canonicalize.loops import hoist_invariant_state, remove_unused_loop_outputs
from onnx_jax._passes.canonicalize.no_ops import eliminate_no_ops
from onnx_jax._passes.canonicalize.softmax import fuse_flattened_softmax
from onnx_jax._passes.canonicalize.straight_through import add_straight_through_gradients
from onnx_jax._passes.optimize import numerics, prepacking
from onnx_jax._passes.optimize.barriers import insert_barriers
from onnx_jax._passes.optimize.regions import group_regions
from onnx_jax._passes.transforms import bucketing, generation
from onnx_jax._passes.transforms.adapters import Adapter, insert_adapters
from onnx_jax._passes.transforms.batching import Batching, map_over_examples
from onnx_jax._passes.transforms.decoder_defaults import add_defaults
from onnx_jax._passes.transforms.fake_quantization import insert_fake_quantization
from onnx_jax._passes.transforms.float64_promotion import promote_to_float64
from onnx_jax._passes.transforms.range_tracking import Ranges, add_observers


def specialize(
    graph: Graph,
    literals: Literals,
    stored: Specs,
    *,
    overridden: Collection[str],
    observed_ranges: Ranges,
    decoder: Decoder | None,
    absent: Collection[str],
    stage: str,
) -> Graph:
    """Specialize the file's `graph` for one kind of call.

    Args:
        overridden: The initializers that the call passes as inputs.
        observed_ranges: The activation ranges whose bounds become further outputs.
        absent: The inputs of `decoder` that the call omits.
        stage: The stage of `generate`, if any.
    """
    nodes = tuple(node for node in graph.nodes if node.output not in overridden)
    passes = PassManager(replace(graph, inputs=(*graph.inputs, *sorted(overridden)), nodes=nodes), literals, stored)
    passes.run_pass(add_observers, observed_ranges)
    if decoder and stage:
        passes.run_pass(generation.select_stage, decoder, absent, stage)
    elif decoder and absent:
        passes.run_pass(add_defaults, decoder, absent)
    return passes.graph


def canonicalize(graph: Graph, literals: Literals, stored: Specs, *, are_final: bool = True) -> Graph:
    """Convert decomposed and fused patterns in `graph` to layers.

    Unless the roles `are_final`, equal float literals are not merged, since they may be different weights.
    """
    arrays = {name: value for name, value in literals.items() if isinstance(value, np.ndarray)}
    constant_dtypes = {name: array.dtype for name, array in arrays.items()} | {
        name: spec[1] for name, spec in stored.items()
    }
    passes = PassManager(graph, literals, stored)
    passes.run_pass(decompose_fused_operators)
    passes.run_pass(hoist_invariant_state, literals)
    passes.run_pass(eliminate_dead_code)
    passes.run_pass(remove_unused_loop_outputs)
    passes.run_pass(eliminate_no_ops, constant_dtypes)
    passes.run_pass(
        eliminate_common_subexpressions,
        {name: array for name, array in arrays.items() if are_final or array.dtype.kind in "iub"},
    )
    passes.run_pass(fuse_patterns, literals, stored)
    passes.run_pass(fuse_flattened_softmax)
    passes.run_pass(fuse_attention, stored)
    passes.run_pass(add_straight_through_gradients, literals)
    return passes.graph


def decompose_fused_operators(graph: Graph) -> Graph:
    return graph.rewrite_nodes(decompose_fused_node)


def canonicalize_for_roles(graph: Graph, constants: Mapping[str, Constant]) -> Graph:
    """Return the canonical graph from which the roles of `constants` are classified."""
    small = {
        name: constant.value for name, constant in constants.items() if math.prod(constant.shape) <= MAX_FOLDED_ELEMENTS
    }
    stored = {name: (constant.shape, constant.dtype) for name, constant in constants.items()}
    return canonicalize(graph, small, stored, are_final=False)


def pad_for_generation(graph: Graph, literals: Literals, stored: Specs, decoder: Decoder, stage: str) -> Graph:
    """Rewrite the canonical `graph` of a `stage` of `generate` for padded inputs."""
    passes = PassManager(graph, literals, stored)
    passes.run_pass(generation.pad_stage, literals, stored, decoder, stage)
    return passes.graph


def rewrite_for_bucket(
    graph: Graph,
    literals: Literals,
    stored: Specs,
    analysis: AxisAnalysis,
    flow: TokenFlow | None,
    partial_outputs: Collection[str],
) -> Graph:
    """Rewrite the canonical `graph` for padded inputs, and for packed tokens if there is a `flow`."""
    passes = PassManager(graph, literals, stored)
    passes.run_pass(bucketing.rewrite_for_bucket, analysis, flow, partial_outputs)
    return passes.graph


def build_liveness_graph(
    graph: Graph, literals: Literals, stored: Specs, analysis: AxisAnalysis, flow: TokenFlow
) -> Graph:
    """Return the graph that finds the tokens which a packed call of the canonical `graph` needs."""
    passes = PassManager(graph, literals, stored)
    passes.run_pass(bucketing.build_liveness_graph, analysis, flow)
    return passes.graph


def zero_masked_outputs(graph: Graph, literals: Literals, stored: Specs, mask: str, outputs: Collection[str]) -> Graph:
    """Apply `skip_padding` to the `outputs` of the canonical `graph`, for calls that run at their true shapes."""
    passes = PassManager(graph, literals, stored)
    passes.run_pass(bucketing.zero_masked_outputs, mask, outputs)
    return passes.graph


class Tuning(NamedTuple):
    adapters: Sequence[Adapter]
    quantizations: Sequence[QuantizedWeight]
    """The quantization parameters of the integer weights that are held as floats."""
    applies_dropout: bool


def optimize(
    graph: Graph, literals: Literals, stored: Specs, tuning: Tuning, *, in_double: bool
) -> tuple[Graph, Literals]:
    """Apply `tuning` to the canonical `graph` and optimize it. Return the result and its literals."""
    passes = PassManager(graph, literals, stored)
    passes.run_pass(insert_adapters, stored, tuning.adapters, applies_dropout=tuning.applies_dropout)
    passes.run_pass(insert_fake_quantization, tuning.quantizations, tuning.adapters)
    if in_double:
        passes.run_pass(promote_to_float64, passes.literals, stored)
    passes.run_pass(numerics.preserve_subnormals, passes.literals)
    passes.run_pass(prepacking.fold_batch_norms, {*passes.literals, *stored} - {*passes.graph.inputs})
    passes.run_pass(numerics.guard_discarded_values, passes.literals)
    passes.run_pass(numerics.preserve_rounding)
    passes.run_pass(insert_barriers)
    return passes.graph, passes.literals


def split_weight_packing(
    graph: Graph,
    literals: Literals,
    weights: Collection[str],
    converted: Container[str] | None,
    transposed: Container[Node],
) -> tuple[Graph, Graph]:
    """Split the optimized `graph` into a part that packs the constant `weights` once, and the remainder."""
    passes = PassManager(graph, literals, weights)
    passes.run_pass(prepacking.pack_weights, {*literals, *weights}, converted, transposed)
    return prepacking.split_packing(passes.graph, weights, literals)


def schedule_graph(graph: Graph, constants: Collection[str], batching: Batching | None) -> Graph:
    """Run the passes that must come last, because they move nodes into subgraphs."""
    passes = PassManager(graph, {}, constants)
    passes.run_pass(group_regions, constants)
    if batching:
        passes.run_pass(map_over_examples, batching)
    return passes.graph
