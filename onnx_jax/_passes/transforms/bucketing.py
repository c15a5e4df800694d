"""Rewrite a canonical graph for inputs that are padded to a bucket, and optionally for packed tokens."""

from collections.abc import Collection
from dataclasses import replace

from onnx_jax._analysis.axes import AxisAnalysis, UnprovedError, UseKind
from onnx_jax._analysis.axes.tokens import TokenFlow, TokenRead, find_pooled_token, find_tail_nodes
from onnx_jax._ir.graph import Graph, Node, create_internal_node
from onnx_jax._ir.layer import Attention
from onnx_jax._ir.traits import Trait
from onnx_jax._ops.core.polynomial import get_symbols
from onnx_jax._ops.internal import token_packing
from onnx_jax._passes.transforms.packed_attention import add_packed_attention, describe_masking, emit_visible_keys
from onnx_jax._passes.transforms.token_layouts import (
    DENSE,
    PACKED,
    PACKED_INDICES,
    READ_TOKENS,
    SELECTED,
    SELECTED_PACKED_INDICES,
    LayoutBuilder,
)


def check_paddable(graph: Graph, analysis: AxisAnalysis) -> None:
    """Raise `UnprovedError` if the analysis failed, or if padding would change a random draw or an output."""
    if analysis.failure:
        raise analysis.failure
    for node in graph.walk_nodes():
        output = analysis.values.get(node.output)
        if output and analysis.find_tracked_axes(output.shape) and _draws_random_numbers(node, analysis):
            raise UnprovedError(node, "its random numbers depend on the shape")
    for name in filter(graph.producers.__contains__, graph.outputs):
        output = analysis.values.get(name)
        if output is None or analysis.holds_tracked_sizes(output):
            raise UnprovedError(graph.producers[name], f"the output {name!r} is unknown or holds an input's size")
        if any(analysis.is_tracked(size) and get_symbols(size) - analysis.tracked for size in output.shape):
            raise UnprovedError(graph.producers[name], f"the shape of the output {name!r} is unknown")


def _draws_random_numbers(node: Node, analysis: AxisAnalysis) -> bool:
    if not node.operator.random or not node.has_trait(Trait.DROPOUT):
        return node.operator.random
    if "is_test" in node.attributes:
        return not node.attributes["is_test"]
    flags = [analysis.values[name].contents for name in node.get_inputs("training")]
    return any(flag is None or flag.any() for flag in flags)


def check_independent_rows(graph: Graph, analysis: AxisAnalysis) -> None:
    """Raise `UnprovedError` unless `graph` needs no rewrite for inputs whose last row is repeated."""
    check_paddable(graph, analysis)
    for node, uses in analysis.uses.items():
        if not all(use.kind is UseKind.LOOKUP or use.is_idempotent for use in uses):
            raise UnprovedError(node, "it combines examples, or reads their number or index")


def rewrite_for_bucket(
    graph: Graph,
    analysis: AxisAnalysis,
    flow: TokenFlow | None,
    partial_outputs: Collection[str],
) -> Graph:
    """Return `graph` for padded inputs, with new inputs from `token_layouts`.

    The token-wise layers before a pooled first or last token run on that token only.

    Args:
        flow: The nodes to run on packed tokens, if any.
        partial_outputs: The outputs of which only some tokens are read. They are packed if there is a `flow`.
    """
    check_paddable(graph, analysis)
    builder = LayoutBuilder(graph, analysis)
    pooling, index = find_pooled_token(graph, analysis) or (None, 0)
    tail = find_tail_nodes(graph, analysis, pooling) if pooling else frozenset()
    if pooling:
        builder.nodes += (
            create_internal_node(token_packing.LOCATE_COLUMN, [DENSE], SELECTED, index=index),
            create_internal_node(token_packing.TAKE_FLAT, [PACKED_INDICES, SELECTED], SELECTED_PACKED_INDICES),
        )
    for node in graph.nodes:
        if node in tail:
            builder.add_tokenwise_node(node, SELECTED)
        if node is pooling:  # in a row of one token, the indices 0 and -1 both select it
            builder.nodes.append(
                replace(node, inputs=(builder.convert_value(node.inputs[0], SELECTED), node.inputs[1]))
            )
        elif flow is None or node not in flow.packed:
            builder.nodes += builder.pad_node(node)
        elif isinstance(node.layer, Attention):
            add_packed_attention(builder, node)
        else:
            builder.add_tokenwise_node(node, PACKED)
    return builder.build_graph(
        builder.convert_value(name, PACKED) if flow and name in partial_outputs else name for name in graph.outputs
    )


def build_liveness_graph(graph: Graph, analysis: AxisAnalysis, flow: TokenFlow) -> Graph:
    """Return a graph that computes which dense tokens must be packed, from the padded inputs and `READ_TOKENS`.

    These are the tokens that the caller or a dense node reads, and all keys that they can attend to. So the result
    follows from what the model does with its masks, whatever their names, values and conventions are.
    """
    builder = LayoutBuilder(graph, analysis)
    builder.nodes += (new for node in graph.nodes for new in builder.pad_node(node))
    reads = [READ_TOKENS, *(_emit_read_tokens(builder, node, read) for node, read in flow.reads.items())]
    visible_keys: dict[object, str] = {}
    for node in graph.nodes:
        is_attention = node in flow.packed and isinstance(node.layer, Attention)
        if is_attention and (key := describe_masking(node)) not in visible_keys:
            visible_keys[key] = emit_visible_keys(builder, node, flow.dependent_values)
    flags = (*reads, *dict.fromkeys(visible_keys.values()))
    return builder.build_graph([builder.emit(token_packing.PROPAGATE_READS, DENSE, *flags, read_count=len(reads))])


def _emit_read_tokens(builder: LayoutBuilder, node: Node, read: TokenRead) -> str:
    """Add the nodes that mark the tokens which the dense `node` reads, and return the name of the result."""
    if read.kind != "index":
        options = {"shape": builder.get_shape(read.gate), "is_inverted": read.kind == "zero"}
        return builder.emit(token_packing.MARK_GATE, read.gate, DENSE, **options)
    # The same selection, applied to the indices of the tokens.
    source, nodes = node.inputs[read.input_index], builder.pad_node(node)
    names = {name: f"{name}:token indices" for part in nodes for name in part.outputs}
    names[source] = builder.emit(token_packing.TOKEN_INDICES, DENSE, shape=builder.get_shape(source))
    builder.nodes += (replace(part.rename_inputs(names), outputs=(names[part.output],)) for part in nodes)
    return builder.emit(token_packing.MARK_INDICES, names[node.output], DENSE)


def zero_masked_outputs(graph: Graph, mask: str, outputs: Collection[str]) -> Graph:
    """Set `outputs`, which have the shape (batch, length, ...), to zero where the input `mask` is zero."""
    nodes = {
        name: create_internal_node(token_packing.ZERO_MASKED_TOKENS, [name, mask], f"{name}:unmasked")
        for name in outputs
    }
    new_outputs = tuple(nodes[name].output if name in nodes else name for name in graph.outputs)
    return replace(graph, outputs=new_outputs, nodes=(*graph.nodes, *nodes.values()))
