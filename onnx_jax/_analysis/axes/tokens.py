"""Decide which nodes can run on packed tokens, and how the remaining nodes read their results.

A *token tensor* has the batch and the length once each among its axes. It is *packed* if it is computed for a subset of
the tokens only, and otherwise *dense*. A dense node may read a packed tensor only if the tokens that it reads follow
from the masks, as in a masked sum or a Gather of the first token.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from onnx_jax._analysis.axes.facts import AxisAnalysis, Shape, UnprovedError, UseKind
from onnx_jax._ir.dataflow import find_descendants, get_value_inputs
from onnx_jax._ir.graph import Graph, Node
from onnx_jax._ir.layer import Attention, Linear
from onnx_jax._ir.traits import Trait
from onnx_jax._ops.core.polynomial import MergedSize, get_factors, get_symbols
from onnx_jax._ops.internal.padding import BATCH, LENGTH


class TokenRead(NamedTuple):
    """How a dense node selects tokens of its input at `input_index`."""

    kind: Literal["index", "nonzero", "zero"]
    """By indices or slice bounds, or where the value `gate` is nonzero or zero."""
    input_index: int
    gate: str = ""


@dataclass(frozen=True)
class TokenFlow:
    packed: frozenset[Node]
    reads: dict[Node, TokenRead]
    dependent_values: frozenset[str]
    """The values that depend on a packed one, and are therefore unknown when the tokens are chosen."""


def count_token_axes(shape: Shape) -> tuple[int, int] | None:
    """Return how often the batch and the length occur in `shape`, or None if it has another symbolic size."""
    factors = [factor for size in shape for factor in get_factors(size) if get_symbols(factor)]
    counts = factors.count(BATCH), factors.count(LENGTH)
    return counts if sum(counts) == len(factors) else None


def is_token_major(shape: Shape) -> bool:
    """Return whether `shape` is (batch, length, ...) with no further symbolic size."""
    return shape[:2] == (BATCH, LENGTH) and count_token_axes(shape) == (1, 1)


def is_tokenwise(node: Node, analysis: AxisAnalysis) -> bool:
    """Return whether each token of the outputs of `node` is computed from the same token of its inputs only."""
    values, operator = analysis.values, node.operator
    if node.subgraphs or operator.custom or not analysis.is_pointwise(node) or not _returns_tokens(node, analysis):
        return False
    if operator.type_only and not node.has_trait(Trait.CAST):  # it takes its shape from a dense tensor
        return False
    allowed = {(0, 0), (1, 1), (0, 1), (1, 0)} if operator.elementwise else {(0, 0), (1, 1)}
    shapes = [values[name].shape for name in node.value_inputs]
    return all(count_token_axes(shape) in allowed or is_empty_part(node, shape) for shape in shapes)


def is_empty_part(node: Node, shape: Shape) -> bool:
    """Return whether an input of `shape` contributes nothing to the concatenation `node`, as an empty cache does."""
    return 0 in shape and node.has_trait(Trait.CONCATENATE)


def _returns_tokens(node: Node, analysis: AxisAnalysis) -> bool:
    outputs = [analysis.values.get(name) for name in node.outputs if name]
    return all(output and count_token_axes(output.shape) == (1, 1) for output in outputs)


def _is_self_attention(node: Node, analysis: AxisAnalysis) -> bool:
    total_length = node.get_inputs("total_length")
    uses = [use for use in analysis.uses.get(node, ()) if node.inputs[use.input_index] not in total_length]
    if [use.kind for use in uses] != [UseKind.ATTENTION] or uses[0].spans[0].length != LENGTH:
        return False
    if not _returns_tokens(node, analysis):
        return False
    return all(count_token_axes(analysis.values[name].shape) == (1, 1) for name in node.inputs[:3] if name)


def analyze_token_flow(graph: Graph, analysis: AxisAnalysis, partial_outputs: Collection[str]) -> TokenFlow:
    """Partition `graph` into packed and dense nodes. Raise `UnprovedError` if a layer is needed for all tokens.

    Args:
        analysis: Of `graph`, with the batch and the length tracked.
        partial_outputs: The outputs of which the caller reads a known subset of the tokens.
    """
    candidates = _find_candidates(graph, analysis)
    candidate_outputs = {name for node in candidates for name in node.outputs if name}
    dependent_values = frozenset(find_descendants(graph, candidate_outputs, _get_data_inputs))
    # For each value that must be right at every token, the node that needs it, or None for the caller.
    dense_readers: dict[str, Node | None] = dict.fromkeys(set(graph.outputs).difference(partial_outputs))
    packed, reads = set(), {}
    for node in reversed(graph.nodes):
        dense_outputs = [name for name in node.outputs if name in dense_readers]
        if node in candidates and not dense_outputs:
            packed.add(node)
            continue
        cause = dense_readers[dense_outputs[0]] if node in candidates else node
        if node in candidates and isinstance(node.layer, Linear | Attention):
            if cause is None:
                raise UnprovedError(node, "an output needs its results at masked positions too")
            raise UnprovedError(cause, "it reads the tokens at masked positions too")
        read = _find_token_read(node, analysis, dependent_values)
        for name in _get_data_inputs(node):
            if not read or name != node.inputs[read.input_index]:
                dense_readers.setdefault(name, cause)
        if read:
            reads[node] = read
    packed_values = {name for node in packed for name in node.outputs}
    reads = {node: read for node, read in reads.items() if node.inputs[read.input_index] in packed_values}
    return TokenFlow(frozenset(packed), reads, dependent_values)


def _get_data_inputs(node: Node) -> Collection[str]:
    return node.reads if node.subgraphs else tuple(get_value_inputs(node))


def _find_candidates(graph: Graph, analysis: AxisAnalysis) -> set[Node]:
    """Return the token-wise nodes and self-attentions from the first learned layer on. Mask arithmetic is not."""
    candidates, outputs = set(), set[str]()
    for node in graph.nodes:
        weights = node.get_inputs(*node.layer.weights) if node.layer else ()
        is_learned = any(not analysis.values[name].sources for name in weights)
        follows_layer = is_learned or not outputs.isdisjoint(node.value_inputs)
        if _is_self_attention(node, analysis) or (follows_layer and is_tokenwise(node, analysis)):
            candidates.add(node)
            outputs.update(filter(None, node.outputs))
    return candidates


def _find_token_read(node: Node, analysis: AxisAnalysis, dependent_values: Collection[str]) -> TokenRead | None:
    indices = [index for index, name in enumerate(node.inputs) if name in dependent_values]
    if len(indices) != 1 or node.subgraphs or node.operator.custom or node.output not in analysis.values:
        return None
    (index,), uses = indices, analysis.uses.get(node, [])
    shapes = [analysis.values[name].shape if name else () for name in node.inputs]
    output_counts = count_token_axes(analysis.values[node.output].shape)
    if count_token_axes(shapes[index]) != (1, 1):
        return None
    if any(use.kind in (UseKind.INDEX, UseKind.SLICE) for use in uses):
        return TokenRead("index", 0) if index == 0 and output_counts in ((0, 0), (1, 0)) else None
    is_selection = node.has_trait(Trait.SELECT) and index > 0
    gate_index = 0 if is_selection else 1 - index
    if not is_selection and len(node.inputs) != 2:
        return None
    gate_shape = shapes[gate_index]
    if count_token_axes(gate_shape) not in ((0, 1), (1, 1)) or any(isinstance(n, MergedSize) for n in gate_shape):
        return None
    if isinstance(node.layer, Linear) and node.layer.form == "float":
        contracts_length = len(uses) == 2 and all(shapes[use.input_index][use.axes[0]] == LENGTH for use in uses)
        is_gated = contracts_length and output_counts == (1, 0)
    else:
        is_gated = (is_selection or node.has_trait(Trait.MULTIPLICATION)) and is_tokenwise(node, analysis)
    return TokenRead("zero" if index == 2 else "nonzero", index, node.inputs[gate_index]) if is_gated else None


def find_pooled_token(graph: Graph, analysis: AxisAnalysis) -> tuple[Node, int] | None:
    """Return a Gather that alone reads a token tensor, for the first or last token of each sequence, and its index."""
    for node in reversed(graph.nodes):
        if node.has_trait(Trait.GATHER) and node.attributes.get("axis") == 1:
            data, index = (analysis.values[name] for name in node.inputs)
            is_edge = index.contents is not None and not index.ndim and index.contents.item() in (0, -1)
            is_private = graph.get_sole_consumer(node.inputs[0]) is node
            if is_edge and is_private and is_token_major(data.shape) and data.ndim > 2:
                return node, index.contents.item()  # type: ignore[union-attr]
    return None


def find_tail_nodes(graph: Graph, analysis: AxisAnalysis, reader: Node) -> frozenset[Node]:
    """Return the token-wise nodes whose results reach only `reader`, through other such nodes."""
    tail, outputs = {reader}, set(graph.outputs)
    for node in reversed(graph.nodes):
        consumers = [
            consumer
            for name in filter(None, node.outputs)
            for consumer in graph.consumers[name]
            if name in consumer.value_inputs
        ]
        is_private = tail.issuperset(consumers) and outputs.isdisjoint(node.outputs)
        if is_private and is_tokenwise(node, analysis):
            tail.add(node)
    return frozenset(tail - {reader})
