"""Rewrite a graph so that it is exact when its tracked axes are padded at the end.

The invariant is that every padded tensor begins with the true one, and that its padding holds anything, even NaN.
Shape arithmetic keeps the padded sizes. Pointwise nodes preserve the invariant as they are, and each use that the axis
analysis reports is rewritten here or raises `UnprovedError`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnx_jax._analysis.axes import AxisAnalysis, UnprovedError, Use, UseKind, Value
from onnx_jax._frontend.bind import create_standard_node
from onnx_jax._ir.graph import Graph, Node, create_internal_node, eliminate_dead_code
from onnx_jax._ir.operator import Operator
from onnx_jax._ir.traits import Trait
from onnx_jax._ops.core.polynomial import Size, get_symbols
from onnx_jax._ops.internal import decoding, padding
from onnx_jax._ops.internal.attention import ATTENTION, AffineStep


def pad_graph(graph: Graph, analysis: AxisAnalysis, lengths: str, buffers: Mapping[str, int]) -> Graph:
    """Return `graph` for padded inputs, with the new input `lengths` that `_ops.internal.padding` describes.

    Args:
        analysis: Of `graph`, with `padding.LENGTH` tracked and `padding.BATCH` as the batch size.
        buffers: The inputs of size `LENGTH` along the given axis that are caches. Each is passed with one more index
            than the padded length and with finite padding, so that one entry can be appended in place.
    """
    if analysis.failure:
        raise analysis.failure
    views = {name: f"{name}:past" for name in buffers}

    def rewrite_node(node: Node) -> list[Node]:
        return NodeRewriter(graph, analysis, lengths, views, node).rewrite()

    view_nodes = (
        create_internal_node(decoding.DROP_LAST, [name], views[name], axis=axis) for name, axis in buffers.items()
    )
    nodes = (*view_nodes, *graph.rewrite_nodes(rewrite_node).nodes)
    return eliminate_dead_code(replace(graph, inputs=(*graph.inputs, lengths), nodes=nodes))


@dataclass
class NodeRewriter:
    """Rewrites one node. It has a method `rewrite_KIND` for each `UseKind`."""

    graph: Graph
    analysis: AxisAnalysis
    lengths: str
    views: Mapping[str, str]
    """For each buffer, the value that has the padded shape of the original input."""
    original: Node
    added: list[Node] = field(default_factory=list)

    def rewrite(self) -> list[Node]:
        node = self.original
        if not self.views.keys().isdisjoint(node.inputs):
            node = replace(node, inputs=tuple(self.views.get(name, name) for name in node.inputs))
        # Rewrites that replace an input precede those that replace the node.
        uses = sorted(self.analysis.uses.get(self.original, ()), key=lambda use: use.kind is not UseKind.SIZE)
        for use in uses:
            node = getattr(self, f"rewrite_{use.kind.name.lower()}")(node, use)
        return [*self.added, node]

    def get_input(self, index: int) -> Value:
        return self.analysis.values[self.original.inputs[index]]

    def check_sizes(self, sizes: Iterable[Size | None]) -> None:
        for size in filter(None, sizes):
            if not get_symbols(size) <= padding.BATCH.symbols | padding.LENGTH.symbols:
                raise UnprovedError(self.original, f"the size {size} depends on more than the batch size and length")

    def emit(self, operator: Operator, *inputs: str, **attributes: Any) -> str:
        """Add a node before the rewritten one, and return the name of its output."""
        output = f"{self.original.output}:{operator.name}{len(self.added)}"
        self.added.append(create_internal_node(operator, inputs, output, self.original.name, **attributes))
        return output

    def replace_node(self, operator: Operator, *inputs: str, **attributes: Any) -> Node:
        return create_internal_node(operator, inputs, self.original.output, self.original.name, **attributes)

    def get_tracked_sizes(self, index: int, axes: Iterable[int] | None = None) -> padding.SizesByAxis:
        shape = self.get_input(index).shape
        sizes = {axis: shape[axis] for axis in (self.analysis.find_tracked_axes(shape) if axes is None else axes)}
        self.check_sizes(sizes.values())
        return tuple(sizes.items())

    def fill_input(self, node: Node, index: int, fill: float, axes: Iterable[int] | None = None) -> Node:
        """Set the padding of the input at `index` to `fill`, along `axes` or along all tracked axes."""
        sizes = self.get_tracked_sizes(index, axes)
        if not sizes:
            return node
        filled = self.emit(padding.FILL_PADDING, node.inputs[index], self.lengths, sizes=sizes, fill=fill)
        return _with_input(node, index, filled)

    def emit_true_sizes(self, sizes: Any, dtype: np.dtype) -> str:
        sizes = np.asarray(sizes, object)
        self.check_sizes(sizes.flat)
        return self.emit(padding.TRUE_SIZES, self.lengths, sizes=sizes, dtype=dtype)

    def rewrite_size(self, node: Node, use: Use) -> Node:
        if node.operator.label_inputs(node.inputs)[use.input_index][0] == "total_length":  # it sets an output shape
            return node
        value = self.get_input(use.input_index)
        return _with_input(node, use.input_index, self.emit_true_sizes(value.contents, value.dtype))

    def rewrite_position(self, node: Node, use: Use) -> Node:
        if node.get_inputs("key_lengths"):
            raise UnprovedError(self.original, "it aligns the queries with the end of the keys")
        if use.spans and node.operator.type_only:  # it would check the padded length against its table
            return self.replace_node(padding.INDICES, self.lengths, size=use.spans[0].length)
        if not use.spans or not self.analysis.is_tracked(start := use.spans[0].start):
            return node
        self.check_sizes([start])
        self.added.append(replace(node, outputs=(f"{node.output}:padded",)))
        return self.replace_node(padding.SHIFT_RANGE, self.added[-1].output, self.lengths, start=start)

    def rewrite_causal(self, node: Node, use: Use) -> Node:
        return node

    def rewrite_window_state(self, node: Node, use: Use) -> Node:
        (axis,), state = use.axes, (*node.outputs, "")[1]
        if not state:
            return node
        if not (pasts := node.get_inputs("past")):
            raise UnprovedError(self.original, "it returns a state without taking one")
        span = (axis, self.get_input(0).shape[axis], self.analysis.values[state].shape[axis])
        self.check_sizes(span[1:])
        history = create_standard_node("Concat", [*pasts, node.inputs[0]], f"{state}:history", axis=axis)
        window = create_internal_node(padding.SLICE_PADDED, [history.output, self.lengths], state, spans=(span,))
        self.added += history, window
        return replace(node, outputs=(node.outputs[0], ""))

    def rewrite_reduction(self, node: Node, use: Use) -> Node:
        if use.neutral is None:
            raise UnprovedError(self.original, "its result depends on the number of elements that it reduces")
        return self.fill_input(node, use.input_index, use.neutral, use.axes)

    def rewrite_lookup(self, node: Node, use: Use) -> Node:
        return self.fill_input(node, use.input_index, 0, use.axes)

    def rewrite_index(self, node: Node, use: Use) -> Node:
        shape = self.get_input(0).shape
        sizes = tuple(shape[axis] if self.analysis.is_tracked(shape[axis]) else None for axis in use.axes)
        self.check_sizes(sizes)
        is_nd = "axis" not in node.operator.signature.parameters
        indices = self.emit(padding.TRANSLATE_INDICES, node.inputs[1], self.lengths, sizes=sizes, is_nd=is_nd)
        return _with_input(node, 1, indices)

    def rewrite_scatter(self, node: Node, use: Use) -> Node:
        if node.attributes.get("reduction", "none") != "none":
            raise UnprovedError(self.original, "it scatters with a reduction")
        inputs = self.rewrite_index(node, use).inputs
        return self.replace_node(padding.SCATTER_PADDED, *inputs, self.lengths, sizes=self.get_tracked_sizes(1))

    def rewrite_slice(self, node: Node, use: Use) -> Node:
        shape, is_tracked = self.get_input(0).shape, self.analysis.is_tracked
        if not any(is_tracked(start) or not is_tracked(shape[axis]) for axis, start, _ in use.spans):
            return node
        self.check_sizes(size for span in use.spans for size in span[1:])
        return self.replace_node(padding.SLICE_PADDED, node.inputs[0], self.lengths, spans=use.spans)

    def rewrite_concatenation(self, node: Node, use: Use) -> Node:
        (axis,), buffer = use.axes, self.original.inputs[0]
        indices = [index for index in range(len(node.inputs)) if 0 not in self.get_input(index).shape]
        sizes = [self.get_input(index).shape[axis] for index in indices]
        if buffer in self.views and indices == [0, 1] and sizes[1] == 1:
            return self.replace_node(decoding.APPEND_IN_PLACE, buffer, node.inputs[1], self.lengths, axis=axis)
        self.check_sizes(sizes[:-1])
        offsets = tuple(sum(sizes[:index]) for index in range(len(sizes)))
        parts = (node.inputs[index] for index in indices)
        return self.replace_node(padding.CONCATENATE_PADDED, self.lengths, *parts, axis=axis, offsets=offsets)

    def rewrite_branch(self, node: Node, use: Use) -> Node:
        """Give both branches the longer of two rotary tables, as in LongRoPE."""
        readers = [(name, reader) for name in node.outputs for reader in self.graph.consumers[name]]
        results = [branch.outputs for branch in self.original.subgraphs.values()]
        shapes = [[self.analysis.values[name].shape for name in pair] for pair in zip(*results, strict=True)]
        are_tables = all(name in reader.get_inputs("cos", "sin") for name, reader in readers)
        if not are_tables or any(a[1:] != b[1:] or get_symbols(a[0] * b[0]) for a, b in shapes):
            raise UnprovedError(self.original, "the length decides between branches that return different shapes")

        def extend_outputs(branch: Graph) -> Graph:
            nodes = [
                create_internal_node(padding.EXTEND_TABLE, [name], f"{name}:extended", row_count=max(a[0], b[0]))  # type: ignore[type-var]
                for name, (a, b) in zip(branch.outputs, shapes, strict=True)
            ]
            return replace(branch, nodes=(*branch.nodes, *nodes), outputs=tuple(new.output for new in nodes))

        return node.map_subgraphs(extend_outputs) if use is self.analysis.uses[self.original][0] else node

    def rewrite_attention(self, node: Node, use: Use) -> Node:
        key_count = use.spans[0].length
        self.check_sizes([key_count])
        if node.operator is ATTENTION:
            node = self.fill_input(node, 2, 0, [self.get_input(2).ndim - 2])
            is_valid = self.emit(padding.VALIDITY, self.lengths, size=key_count)
            return mask_attention(node, is_valid, self.emit(padding.MINUS_INFINITY))
        if node.get_inputs("key_lengths", "query_lengths", "beams"):
            raise UnprovedError(self.original, "it takes lengths of its own")
        for name in self.original.get_inputs("mask", "attention_bias"):
            shape = self.analysis.values[name].shape
            holds_lengths = shape == self.get_input(0).shape[:1] and "num_heads" in node.attributes
            if shape[-1:] != (key_count,) and not holds_lengths:
                raise UnprovedError(self.original, f"its mask {name!r} does not have one column for each key")
        for name in self.original.get_inputs("total_length"):
            if np.ravel(self.analysis.values[name].contents).tolist() != [key_count]:  # type: ignore[arg-type]
                raise UnprovedError(self.original, "its total_sequence_length is not the number of keys")
        pasts = self.original.get_inputs("past", "past_key", "past_value")
        if all(0 in self.analysis.values[name].shape for name in pasts):
            return self._mask_fused_attention(node, key_count)
        return self._append_to_buffers(node, pasts, key_count)

    def _mask_fused_attention(self, node: Node, key_count: Size) -> Node:
        for index in range(3):
            node = self.fill_input(node, index, 0) if node.inputs[index : index + 1] not in ((), ("",)) else node
        parameters = [*node.operator.signature.parameters]
        if "last_positions" in parameters:  # it already ignores the keys after those
            return node
        index = parameters.index("attention_bias" if "attention_bias" in parameters else "mask")
        is_valid = self.emit(padding.VALIDITY, self.lengths, size=key_count)
        bias = self.emit(decoding.MASK_KEYS, is_valid, node.inputs[0], *node.get_inputs(parameters[index]))
        return _with_input(node, index, bias)

    def _append_to_buffers(self, node: Node, pasts: Sequence[str], key_count: Size) -> Node:
        parameters = [*node.operator.signature.parameters]
        buffers = {view: name for name, view in self.views.items()}
        if "last_positions" in parameters and self.analysis.values[pasts[0]].shape[-2] == key_count:
            return replace(node, attributes={**node.attributes, "is_cached": 1})  # it reads another layer's cache
        if not self.views.keys() >= set(pasts) or key_count != padding.LENGTH + 1:
            raise UnprovedError(self.original, "it does not append one token to an input cache")
        node = replace(node, inputs=tuple(buffers.get(name, name) for name in node.inputs))
        if "last_positions" in parameters:
            return self._separate_cache_writes(node)
        past_length = self.emit_true_sizes(padding.LENGTH, np.dtype(np.int32))
        if "past_length" in parameters:
            attributes = {"past_present_share_buffer": 1} if "past_present_share_buffer" in parameters else {}
            node = _with_input(node, parameters.index("past_length"), past_length)
            return replace(node, attributes={**node.attributes, **attributes})
        node = _with_input(node, parameters.index("past_value") + 1, past_length)
        return replace(node, operator=decoding.IN_PLACE_ATTENTION)

    def _separate_cache_writes(self, node: Node) -> Node:
        """Write the new entries in nodes of their own, so that all layers share the compiled code around those."""
        inputs, operator = dict(node.operator.label_inputs(node.inputs)), decoding.CACHE_ENTRIES
        parameters = ("query", "key", "value", "last_positions", "cos", "sin", "position_ids", "key_gain")
        key, value, indices = (f"{node.output}:{name}" for name in ("key", "value", "indices"))
        entries = create_internal_node(operator, (inputs.get(name, "") for name in parameters), "", node.name)
        self.added.append(replace(entries, outputs=(key, value, indices), attributes=node.attributes))
        for name, entry, present in zip(
            ("past_key", "past_value"), (key, value), (*node.outputs[1:], "", ""), strict=False
        ):
            buffer, inputs[name] = inputs[name], present or f"{entry}:present"
            self.added.append(create_internal_node(decoding.WRITE_IN_PLACE, (buffer, entry, indices), inputs[name]))
        outputs, attributes = (node.output, "", "", *node.outputs[3:]), {**node.attributes, "is_cached": 1}
        return replace(node, inputs=tuple(inputs.values()), outputs=outputs, attributes=attributes)


def _with_input(node: Node, index: int, name: str) -> Node:
    inputs = [*node.inputs, *[""] * (index + 1 - len(node.inputs))]
    inputs[index] = name
    return replace(node, inputs=tuple(inputs))


def mask_attention(node: Node, is_valid: str, minus_infinity: str) -> Node:
    """Return the decomposed attention `node` with one more boolean mask, the value `is_valid`."""
    attributes, term_count = {**node.attributes, "steps": _mask_steps(node.subgraphs["steps"])}, len(node.inputs) - 3
    if affine := attributes["affine"]:
        step = AffineStep("mask", (term_count, term_count + 1), is_inverted=False)
        attributes["affine"] = affine._replace(steps=(*affine.steps, step))
    return replace(node, inputs=(*node.inputs, is_valid, minus_infinity), attributes=attributes)


def _mask_steps(steps: Graph) -> Graph:
    """Give the steps of a decomposed attention the two inputs that `mask_attention` adds. Masked keys weigh zero."""
    is_valid, nodes = f"{steps.inputs[0]}:is_valid", list(steps.nodes)
    index = next(index for index, node in enumerate(nodes) if node.has_trait(Trait.SOFTMAX))
    softmax, outputs = nodes[index], steps.outputs
    masking = create_internal_node(
        padding.FILL_INVALID, [softmax.inputs[0], is_valid], f"{is_valid}:scores", fill=-math.inf
    )
    if any(len(node.inputs) > 1 for node in nodes[index + 1 :]):  # a later term may have NaN in its padding
        nodes.append(create_internal_node(padding.FILL_INVALID, [*outputs, is_valid], f"{is_valid}:weights", fill=0))
        outputs = nodes[-1].outputs
    nodes[index : index + 1] = masking, _with_input(softmax, 0, masking.output)
    return Graph((*steps.inputs, is_valid, f"{is_valid}:fill"), outputs, tuple(nodes))
