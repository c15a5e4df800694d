"""Build a graph whose token tensors are in several layouts, with conversions between them where they are needed."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from onnx_jax._analysis.axes import AxisAnalysis
from onnx_jax._analysis.axes.facts import Shape
from onnx_jax._analysis.axes.tokens import count_token_axes, is_empty_part
from onnx_jax._ir.graph import Graph, Node, create_internal_node, eliminate_dead_code
from onnx_jax._ir.operator import Operator
from onnx_jax._ir.traits import Trait
from onnx_jax._ops.core.polynomial import get_factors
from onnx_jax._ops.internal import token_packing
from onnx_jax._ops.internal.padding import BATCH, LENGTH
from onnx_jax._passes.transforms.edge_padding import pad_node

# The graph inputs that define the layouts. Each index is a flat one.
DENSE = "bucket:lengths"
"""The true length in each row, in the format of `_ops.internal.padding`."""
PACKED = "bucket:packed tokens"
"""For each packed token, its index in the dense layout."""

# The graph inputs that go with them.
PACKED_INDICES = "bucket:packed indices"
"""For each dense token, its index in the packed layout, or any valid index if it is not packed."""
SEGMENTS = "bucket:segments"
"""For each packed token, its sequence, as `compute_segment_mask` takes it."""
READ_TOKENS = "bucket:read tokens"
"""For each dense token, whether the caller reads its outputs."""

_LAYOUT_INPUTS = (DENSE, PACKED, PACKED_INDICES, SEGMENTS, READ_TOKENS)

# The layout of a pooled token, which the graph computes.
SELECTED = "bucket:selected tokens"
"""One column with the dense index of each sequence's pooled token."""
SELECTED_PACKED_INDICES = "bucket:selected packed indices"
"""For each pooled token, its index in the packed layout."""


@dataclass
class LayoutBuilder:
    """Collects the nodes that compute the values of `graph` in each layout. Dense values keep their names."""

    graph: Graph
    analysis: AxisAnalysis
    nodes: list[Node] = field(default_factory=list)
    _names: dict[tuple[str, str], str] = field(default_factory=dict)
    """By (value, layout), the value that a node computes in that layout."""
    _emitted: dict[Any, str] = field(default_factory=dict)

    def get_shape(self, name: str) -> Shape:
        return self.analysis.values[name].shape

    def emit(self, operator: Operator, *inputs: str, **attributes: Any) -> str:
        """Add a node unless an equal one exists, and return the name of its output."""
        key = (operator, inputs, repr(attributes))
        if key not in self._emitted:
            self._emitted[key] = f"bucket:{operator.name}{len(self._emitted)}"
            self.nodes.append(create_internal_node(operator, inputs, self._emitted[key], **attributes))
        return self._emitted[key]

    def pad_node(self, node: Node) -> list[Node]:
        """Return the nodes that compute the outputs of `node` in the dense layout."""

        def rewrite_node(node: Node) -> list[Node]:
            outputs = {name: self.analysis.values.get(name) for name in node.outputs if name}
            known = {name: value for name, value in outputs.items() if value and value.contents is not None}
            # Sizes are evaluated from the layout, since the tensor that `node` measures may be packed.
            is_size = node.has_trait(Trait.SIZE_QUERY) or any(value.is_symbolic for value in known.values())
            if not is_size or len(known) < len(outputs):
                return pad_node(self.graph, self.analysis, DENSE, node)
            return [
                create_internal_node(
                    token_packing.EVALUATE_SIZES, [DENSE], name, sizes=value.contents, dtype=value.dtype
                )
                for name, value in known.items()
            ]

        return list(Graph((), (), (node,)).rewrite_nodes(rewrite_node).nodes)

    def convert_value(self, name: str, layout: str, reference: Shape | None = None) -> str:
        """Return the value `name` in `layout`. If it lacks a token axis, it is broadcast as if against `reference`."""
        value = self.analysis.values.get(name)
        if value is None or (name, layout) in self._names:
            return self._names.get((name, layout), name)
        if value.is_symbolic:
            return self.emit(token_packing.EVALUATE_SIZES, layout, sizes=value.contents, dtype=value.dtype)
        if not self.analysis.find_tracked_axes(value.shape):
            return name
        shape = _add_token_axes(value.shape, reference or value.shape)
        if packed := self._names.get((name, PACKED)):
            return self.emit(token_packing.GATHER_TOKENS, packed, PACKED, SELECTED_PACKED_INDICES, shape=shape)
        return self.emit(token_packing.GATHER_TOKENS, name, DENSE, layout, shape=shape)

    def add_tokenwise_node(self, node: Node, layout: str) -> None:
        """Add a copy of the token-wise `node` that runs in `layout`."""
        reference = self.get_shape(node.output)
        inputs = [
            self.convert_value(name, layout, reference) if name in node.value_inputs else name
            for name in node.inputs
            if not name or not is_empty_part(node, self.get_shape(name))
        ]
        self.add_node(replace(node, inputs=tuple(inputs)), layout)

    def add_node(self, node: Node, layout: str) -> None:
        """Add `node`, whose inputs are in `layout` and whose outputs still have their original names."""
        names = {name: f"{name}:{layout}" for name in node.outputs if name}
        self.nodes.append(replace(node, outputs=tuple(names.get(name, "") for name in node.outputs)))
        for name, new_name in names.items():
            self._names[name, layout] = new_name
            if layout == PACKED:
                inputs = (new_name, PACKED, PACKED_INDICES)
                self.nodes.append(
                    create_internal_node(token_packing.GATHER_TOKENS, inputs, name, shape=self.get_shape(name))
                )

    def build_graph(self, outputs: Iterable[str]) -> Graph:
        """Return the graph of `outputs`. Its inputs are those of the original and the layout inputs that it reads."""
        graph = eliminate_dead_code(replace(self.graph, outputs=tuple(outputs), nodes=tuple(self.nodes)))
        return replace(graph, inputs=(*graph.inputs, *(name for name in _LAYOUT_INPUTS if name in graph.captured)))


def _add_token_axes(shape: Shape, reference: Shape) -> Shape:
    """Return `shape` with the batch axis of `reference`, and with its length axis unless `shape` has one."""
    if count_token_axes(shape) in ((1, 1), (1, 2)):
        return shape
    sizes = [1] * (len(reference) - len(shape)) + list(shape)
    for symbol in (BATCH, LENGTH):
        if not any(symbol in get_factors(size) for size in sizes):
            axis = next(axis for axis, size in enumerate(reference) if symbol in get_factors(size))
            sizes[axis] = reference[axis]
    return tuple(sizes)
