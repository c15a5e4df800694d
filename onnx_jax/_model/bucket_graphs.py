"""What is proved about the calls of one graph that differ only in their batch size and length."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnx_jax._analysis.axes import AxisAnalysis, UnprovedError, Value, analyze_axes
from onnx_jax._analysis.axes.costs import estimate_cost
from onnx_jax._analysis.axes.facts import Shape
from onnx_jax._analysis.axes.tokens import TokenFlow, analyze_token_flow, count_token_axes
from onnx_jax._analysis.layers import Specs
from onnx_jax._ir.graph import Graph, Node, ValueType
from onnx_jax._ir.layer import Linear
from onnx_jax._model.bucket_arrays import Sizes, repeat_edges
from onnx_jax._model.bucket_policy import Bucket
from onnx_jax._ops.core.polynomial import Size, evaluate_size
from onnx_jax._ops.internal.padding import BATCH, LENGTH
from onnx_jax._passes import pipeline
from onnx_jax._passes.transforms import bucketing


class LabeledShapes(NamedTuple):
    shapes: dict[str, Shape]
    """By input, with `BATCH` and `LENGTH` in place of the sizes that a bucket may pad."""
    batch_size: int
    length: int


def label_shapes(types: Mapping[str, ValueType], shapes: Mapping[str, tuple[int, ...]]) -> LabeledShapes:
    """Guess which dynamic axes of the inputs are the batch and the length. A wrong guess only makes the proofs fail."""
    labeled: dict[str, list[Size]] = {name: list(shape) for name, shape in shapes.items()}
    dynamic_axes = [
        (name, axis, label)
        for name, shape in shapes.items()
        for axis, label in enumerate(types[name].shape or [None] * len(shape))
        if not isinstance(label, int) and shape[axis]
    ]

    def label_axes(symbol: Size, is_conventional: Callable[[str, int], bool]) -> int:
        free_axes = [(name, axis, label) for name, axis, label in dynamic_axes if isinstance(labeled[name][axis], int)]
        matches = ((shapes[name][axis], label) for name, axis, label in free_axes if is_conventional(name, axis))
        size, first_label = next(matches, (1, None))
        for name, axis, label in free_axes:
            has_same_label = label == first_label and label not in (None, "?")
            if shapes[name][axis] == size and (has_same_label or is_conventional(name, axis)):
                labeled[name][axis] = symbol
        return size

    batch_size = label_axes(BATCH, lambda name, axis: axis == 0)
    length = label_axes(LENGTH, lambda name, axis: axis == 1 and len(shapes[name]) <= 3)
    return LabeledShapes({name: tuple(shape) for name, shape in labeled.items()}, batch_size, length)


def find_mask_input(types: Mapping[str, ValueType]) -> str:
    """Return the name of the input that marks padding tokens with zero, or an empty string."""
    names = [name for name, declared in types.items() if "mask" in name.lower() and len(declared.shape or "BL") == 2]
    if len(names) > 1:
        return next((name for name in ("decoder_attention_mask", "attention_mask") if name in names), "")
    return names[0] if names else ""


def find_token_outputs(graph: Graph, analysis: AxisAnalysis, leading_shape: Shape) -> tuple[str, ...]:
    """Return the outputs whose first two axes are `leading_shape`, the batch and the length, and others static."""
    shapes = {name: analysis.values[name].shape for name in graph.outputs if name in analysis.values}
    if leading_shape[1:] != (LENGTH,):
        return ()
    return tuple(
        name for name, shape in shapes.items() if shape[:2] == leading_shape and count_token_axes(shape[2:]) == (0, 0)
    )


def label_declared_inputs(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Value]:
    """Label the inputs of `graph` that have `shapes` and a declared dtype."""
    types = {name: declared for name in shapes if (declared := graph.types.get(name)) and declared.dtype is not None}
    labeled = label_shapes(types, {name: shapes[name] for name in types}).shapes
    return {name: Value(shape, np.dtype(types[name].dtype)) for name, shape in labeled.items()}


def find_masked_outputs(graph: Graph, literals: Mapping[str, Any], stored: Specs, mask: str) -> set[str]:
    """Return the outputs that `skip_padding` sets to zero. The file's names for sizes decide where no proof does."""
    declared_shapes = {name: graph.types.get(name, ValueType()).shape or () for name in graph.inputs}
    samples = {name: tuple(n if isinstance(n, int) else 1 for n in shape) for name, shape in declared_shapes.items()}
    inputs = label_declared_inputs(graph, samples)
    analysis = analyze_axes(graph, inputs, literals, stored, BATCH.symbols | LENGTH.symbols)
    labels = {shape[1] for shape in declared_shapes.values() if len(shape) == 2}
    mask_shape = inputs[mask].shape if mask in inputs else ()

    def is_masked(name: str) -> bool:
        if name in analysis.values:
            return len(mask_shape) == 2 and analysis.values[name].shape[:2] == mask_shape
        label = (*(graph.types.get(name, ValueType()).shape or ()), None, None)[1]
        return label in labels and label not in (None, "?") and not isinstance(label, int)

    return set(filter(is_masked, graph.outputs))


class Packing(NamedTuple):
    flow: TokenFlow
    graph: Graph
    liveness_graph: Graph


@dataclass(eq=False)
class BucketGraphs:
    """Each proof is made on first use. Its result is the rewritten graph, or the error that names the obstacle."""

    graph: Graph
    literals: Mapping[str, Any]
    stored: Specs
    inputs: Mapping[str, Value]
    mask: str
    skips_padding: bool
    """Whether the caller reads the token-wise outputs only where the mask is not zero."""
    _row_proofs: dict[int, AxisAnalysis | UnprovedError] = field(default_factory=dict)
    _costs: dict[Any, list[Size]] = field(default_factory=dict)

    @cached_property
    def has_length(self) -> bool:
        return any(LENGTH in value.shape for value in self.inputs.values())

    @cached_property
    def analysis(self) -> AxisAnalysis:
        return analyze_axes(self.graph, self.inputs, self.literals, self.stored, BATCH.symbols | LENGTH.symbols)

    @cached_property
    def partial_outputs(self) -> tuple[str, ...]:
        """The outputs of which the caller reads only some tokens."""
        if not self.skips_padding:
            return ()
        return find_token_outputs(self.graph, self.analysis, self.inputs[self.mask].shape)

    @cached_property
    def padded(self) -> Graph | UnprovedError:
        try:
            return self._rewrite_graph(None)
        except UnprovedError as error:
            return error

    @cached_property
    def packing(self) -> Packing | UnprovedError | None:
        """None if the graph has no linear layer that works token by token."""
        if isinstance(self.padded, UnprovedError):
            return self.padded
        try:
            flow = analyze_token_flow(self.graph, self.analysis, self.partial_outputs)
            if not any(isinstance(node.layer, Linear) for node in flow.packed):
                return None
            liveness_graph = pipeline.build_liveness_graph(self.graph, self.literals, self.stored, self.analysis, flow)
            return Packing(flow, self._rewrite_graph(flow), liveness_graph)
        except UnprovedError as error:
            return error

    def _rewrite_graph(self, flow: TokenFlow | None) -> Graph:
        bucketing.check_paddable(self.graph, self.analysis)
        options = (self.analysis, flow, self.partial_outputs)
        return pipeline.rewrite_for_bucket(self.graph, self.literals, self.stored, *options)

    def prove_independent_rows(self, length: int) -> AxisAnalysis | UnprovedError:
        """Return the analysis which shows that, at `length`, the original graph can run with its last row repeated."""
        if length not in self._row_proofs:
            inputs = {
                name: replace(value, shape=tuple(length if size == LENGTH else size for size in value.shape))
                for name, value in self.inputs.items()
            }
            arguments = (self.graph, inputs, self.literals, self.stored, BATCH.symbols)
            analysis = analyze_axes(*arguments) if self.has_length else self.analysis
            try:
                bucketing.check_independent_rows(self.graph, analysis)
                self._row_proofs[length] = analysis
            except UnprovedError as error:
                self._row_proofs[length] = error
        return self._row_proofs[length]

    def get_graph(self, bucket: Bucket) -> Graph | None:
        """Return the rewritten graph that runs in `bucket`, or None if the original does."""
        if bucket.kind == "original":
            return None
        result = self.packing if bucket.kind == "packed" else self.padded
        assert isinstance(result, Graph | Packing)
        return result if isinstance(result, Graph) else result.graph

    def pad_inputs(self, inputs: Mapping[str, Any], sizes: Sizes) -> dict[str, np.ndarray]:
        return {name: repeat_edges(inputs[name], value.shape, sizes) for name, value in self.inputs.items()}

    def estimate_cost(self, bucket: Bucket, analysis: AxisAnalysis) -> int:
        """Return the cost of a call in `bucket`, in floating-point operations."""
        packing = self.packing if bucket.kind == "packed" else None
        if (key := (id(analysis), bucket.kind == "packed")) not in self._costs:
            packed: Collection[Node] = packing.flow.packed if isinstance(packing, Packing) else ()
            dense = [node for node in self.graph.walk_nodes() if node not in packed]
            self._costs[key] = [estimate_cost(nodes, analysis) for nodes in (dense, packed)]
        layouts = (bucket[1:3], bucket[3:5])
        pairs = zip(self._costs[key], layouts, strict=True)
        return sum(evaluate_size(cost, {"batch": rows, "length": columns}) for cost, (rows, columns) in pairs)
