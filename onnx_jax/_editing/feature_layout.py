"""Infer which axes of a model's output hold the batch, the channels and the positions.

Layers define the meaning of their output's axes, and the other operators carry it along.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from onnx_jax._base.errors import InputError
from onnx_jax._editing.probing import Example, TensorTypes, get_batch_axis, trace_types
from onnx_jax._frontend.fused import decompose_fused_node
from onnx_jax._ir.dataflow import find_descendants
from onnx_jax._ir.graph import Graph, Node
from onnx_jax._ir.layer import Attention, Conv, Embedding, Linear, Norm, Recurrent
from onnx_jax._ir.traits import Trait
from onnx_jax._model.model import Model, get_program

Shape = tuple[int, ...]
Label = Literal["batch", "channel", "conflict", "other"]
"""The meaning of an axis. "conflict" marks the candidates where operands disagree on the channel axis."""
Axis = tuple[tuple[Label, int], ...]
"""The labeled factors of an axis's size, from major to minor. A reshape can merge several axes into one."""
Axes = list[Axis]

_SECOND_DYNAMIC_SIZE = 96


class Layout(NamedTuple):
    """The axes of a feature tensor. A recurrent layer has two channel axes: directions and hidden units."""

    batch: int
    channels: tuple[int, ...]
    positions: tuple[int, ...]


def parse_layout(layout: str, rank: int) -> Layout:
    """Parse a string such as "NHWC": N is the batch, C the channels, and any other letter a position."""
    letters = layout.upper() if isinstance(layout, str) else ""
    if len(letters) != rank or letters.count("N") != 1 or "C" not in letters:
        raise InputError(
            f"layout must have one letter for each of the {rank} axes of the features, with one N for the batch "
            f"and C for the channels, got {layout!r}"
        )
    return _create_layout(rank, letters.index("N"), [axis for axis, letter in enumerate(letters) if letter == "C"])


def _create_layout(rank: int, batch: int, channels: Sequence[int]) -> Layout:
    return Layout(batch, tuple(channels), tuple(axis for axis in range(rank) if axis not in (batch, *channels)))


def trace_all_types(model: Model, example: Example) -> tuple[Graph, TensorTypes]:
    """Return the graph of `model` with its fused operators expanded, and the types that `infer_layout` reads."""
    graph = get_program(model).graph.rewrite_nodes(decompose_fused_node)
    computed = find_descendants(graph, graph.inputs)
    names = (name for node in graph.nodes if node.output in computed for name in (*node.inputs, *node.outputs) if name)
    return graph, trace_types(model, graph, [name for name in names if name in graph.producers], example)


def infer_layout(model: Model, graph: Graph, types: TensorTypes, example: Example) -> Layout:
    """Return the layout of the only output of `model`, or raise an InputError if `graph` does not determine it."""
    program, (output,) = get_program(model), model.output_names
    computed = find_descendants(graph, graph.inputs)
    nodes = [node for node in graph.nodes if node.output in computed]
    shapes = {name: value.shape for name, value in (program.source.used_constants | types).items()}
    inputs, batch_size = _label_inputs(model, shapes)
    learned = find_descendants(graph, program.specs) - computed
    labeler = _Labeler(shapes, inputs, computed, learned)
    for node in nodes:
        labeler.visit(node)

    shape, axes = shapes[output], labeler.get_axes(output)
    channels = [axis for axis in _find_axes(axes, "channel") if not _has_label(axes[axis], "batch")]
    batch = [axis for axis, factors in enumerate(axes) if {label for label, _ in factors} == {"batch"}]
    if not _find_axes(axes, "batch"):
        batch = [axis for axis, size in enumerate(shape) if size == batch_size and axis not in channels]
        batch = batch[:1] if batch_size == 1 else batch
    if len(batch) == 1 and not channels:
        channels = _find_only_static_axis(model, shape, batch[0], example)
    if len(batch) != 1 or not channels:
        missing = "channels" if len(batch) == 1 else "batch"
        examples = "'NTC' or 'NCT'" if len(shape) == 3 else "'NCHW' or 'NHWC'"
        raise InputError(
            f"the graph does not determine which of the {len(shape)} axes of {output!r} holds the {missing}: "
            f"pass layout=, with one letter for each axis, such as {examples}"
        )
    return _create_layout(len(shape), batch[0], channels)


def _label_inputs(model: Model, shapes: Mapping[str, Shape]) -> tuple[dict[str, Axes], int | None]:
    """Return the labels of the inputs that have a batch axis, and the batch size, which the first one defines."""
    batch_axes = {name: get_batch_axis(model, name) for name in model.input_names}
    sizes = {name: shapes[name][axis] for name, axis in batch_axes.items() if len(shapes.get(name, ())) > axis}
    batch_size = next(iter(sizes.values()), None)
    batched = [name for name, size in sizes.items() if size == batch_size]
    return {name: _create_axes(shapes[name], {batch_axes[name]: "batch"}) for name in batched}, batch_size


def _find_only_static_axis(model: Model, shape: Shape, batch_axis: int, example: Example) -> list[int]:
    """Return the one axis that can hold channels, if all the others have size 1 or a size that follows the input."""
    candidates = [axis for axis, size in enumerate(shape) if axis != batch_axis and size > 1]
    if len(candidates) > 1:
        graph = get_program(model).graph
        try:
            resized = trace_types(model, graph, (), None, _SECOND_DYNAMIC_SIZE)[graph.outputs[0]].shape
        except InputError:
            return []
        candidates = [axis for axis in candidates if resized[axis : axis + 1] == (shape[axis],)]
    return candidates if len(candidates) == 1 else []


def _create_axes(shape: Shape, labels: Mapping[int, Label]) -> Axes:
    return [((labels.get(axis, "other"), size),) for axis, size in enumerate(shape)]


def _has_label(factors: Axis, label: Label) -> bool:
    return any(factor_label == label for factor_label, _ in factors)


def _find_axes(axes: Axes, label: Label) -> list[int]:
    return [axis for axis, factors in enumerate(axes) if _has_label(factors, label)]


def _relabel_channels(axes: Axes, label: Label) -> Axes:
    return [tuple((label if old in ("channel", "conflict") else old, size) for old, size in axis) for axis in axes]


def _set_channel_axis(axes: Axes, shape: Shape, axis: int) -> Axes:
    axes = _relabel_channels(axes, "other")
    axes[axis] = (("channel", shape[axis]),)
    return axes


def _resize_axes(axes: Axes, shape: Shape) -> Axes:
    """Fit `axes` to a `shape` of the same rank. A resized axis keeps its label if it has just one."""
    return [
        factors
        if math.prod(size for _, size in factors) == size
        else ((factors[0][0] if len({label for label, _ in factors}) == 1 else "other", size),)
        for factors, size in zip(axes, shape, strict=True)
    ]


def _reshape_axes(axes: Axes, shape: Shape) -> Axes | None:
    """Distribute the factors of `axes` over `shape` in row-major order. Return None if the sizes do not divide."""
    factors = [factor for axis in axes for factor in axis if factor != ("other", 1)]
    runs = itertools.groupby(factors, key=lambda factor: factor[0])
    pending = [(label, math.prod(size for _, size in run)) for label, run in runs]
    reshaped: Axes = []
    for remaining in shape:
        taken = [pending.pop(0)] if remaining == 1 and pending and pending[0][1] == 1 else []
        while remaining > 1 and pending:
            label, size = pending.pop(0)
            if size == 0 or (remaining % size and size % remaining):
                return None
            if size > remaining:
                pending.insert(0, (label, size // remaining))
            taken += [(label, min(size, remaining))] if size > 1 else []
            remaining //= min(size, remaining)
        reshaped.append(tuple(taken) or (("other", 1),))
    return reshaped


def _merge_axes(operands: Sequence[Axes], shape: Shape) -> Axes:
    """Combine the labels of `operands` that broadcast to `shape`."""
    merged, channel_axes = _create_axes(shape, {}), set()
    for operand in operands:
        aligned = list(zip(range(len(shape) - 1, -1, -1), reversed(operand), strict=False))
        full = {axis: factors for axis, factors in aligned if math.prod(size for _, size in factors) == shape[axis]}
        for axis, factors in full.items():
            if not _has_label(merged[axis], "batch") and any(label != "other" for label, _ in factors):
                merged[axis] = factors
        channel_axes.add(frozenset(axis for axis, factors in full.items() if _has_label(factors, "channel")))
    # An operand may cover only some of the channel axes, as the statistics of a group norm do.
    if (channel_axes and frozenset().union(*channel_axes) not in channel_axes) or _find_axes(merged, "conflict"):
        return _relabel_channels(merged, "conflict")
    return merged


class _Labeler:
    """Propagates axis labels through the nodes of a graph, in topological order."""

    def __init__(
        self, shapes: Mapping[str, Shape], inputs: dict[str, Axes], computed: Collection[str], learned: Collection[str]
    ) -> None:
        self._shapes, self._axes, self._computed, self._learned = shapes, inputs, computed, learned

    def get_axes(self, name: str) -> Axes:
        return self._axes.get(name) or _create_axes(self._shapes.get(name, ()), {})

    def visit(self, node: Node) -> None:
        if not node.value_inputs or node.subgraphs or node.operator.custom:
            return
        for name in node.outputs:
            if not (shape := self._shapes.get(name)):
                continue
            axes = self._label_layer(node, shape) if node.layer else self._label_operator(node, shape)
            if axes is None or len(axes) != len(shape):
                continue
            axes = _resize_axes(axes, shape)
            if not _find_axes(axes, "channel") and (axis := self._find_channel_hint(node, shape)) is not None:
                axes = _set_channel_axis(axes, shape, axis)
            self._axes[name] = axes

    def _label_layer(self, node: Node, shape: Shape) -> Axes | None:
        layer, rank = node.layer, len(shape)
        assert layer is not None
        x = self.get_axes("".join(node.get_inputs(layer.x[0])) or node.inputs[0])
        if isinstance(layer, Conv):
            axes = _create_axes(shape, {0: "batch"})
            axes[0] = x[0] if x and _has_label(x[0], "batch") else axes[0]
            return _set_channel_axis(axes, shape, -1 if node.attributes.get("channels_last") else 1)
        if isinstance(layer, Recurrent):
            # The sequence output is [time, directions, batch, hidden], and the states lack the time axis.
            batch_first = node.attributes.get("layout")
            batch, directions = (0, rank - 2) if batch_first else (rank - 2, rank - 3)
            axes = _create_axes(shape, {batch: "batch", rank - 1: "channel"})
            axes[directions] = (("channel" if shape[directions] > 1 else "other", shape[directions]),)
            return axes
        if isinstance(layer, Linear):
            return self._label_product(node, layer, shape)
        if isinstance(layer, Embedding):
            table = node.get_inputs(*layer.kernels)[0]
            source = self.get_axes(table)
            axis = node.attributes.get("axis", node.attributes.get("gather_axis", 0)) % max(len(source), 1)
            axes = [*source[:axis], *x, *source[axis + 1 :]]
            is_lookup = table not in self._computed and (len(source), axis) == (2, 0)
            return _set_channel_axis(axes, shape, -1) if is_lookup else axes
        if isinstance(layer, Attention) and len(x) == rank:
            return x if _find_axes(x, "channel") else _set_channel_axis(x, shape, -1)
        return x

    def _label_product(self, node: Node, layer: Linear, shape: Shape) -> Axes | None:
        left_name, right_name = node.get_inputs(layer.x[0])[0], node.get_inputs(*layer.kernels)[0]
        left, right = self.get_axes(left_name), self.get_axes(right_name)
        if len(left) < 2 or len(right) < 2:
            return None
        rows = left[-1 if node.attributes.get("transA") else -2]
        if right_name not in self._computed:  # a packed matrix may have any rank
            leading = _merge_axes([left[:-2]], shape[:-2])
            return _set_channel_axis([*leading, rows, rows], shape, -1)
        columns = right[-2 if node.attributes.get("transB") else -1]
        axes = [*_merge_axes([left[:-2], right[:-2]], shape[:-2]), rows, columns]
        # A stored matrix on the left may mix channels or, as in a graph convolution, positions.
        if left_name in self._learned and not _has_label(columns, "channel"):
            return _set_channel_axis(axes, shape, -2)
        return axes

    def _label_operator(self, node: Node, shape: Shape) -> Axes | None:
        source_shape, source = self._shapes.get(node.inputs[0], ()), self.get_axes(node.inputs[0])
        if node.has_trait(Trait.TRANSPOSE):
            return [source[axis] for axis in node.attributes.get("perm") or reversed(range(len(source)))]
        if node.has_trait(Trait.RESHAPE):
            return _reshape_axes(source, shape)
        if node.has_trait(Trait.CONTRACTION):
            return None
        if node.operator.elementwise or node.has_trait(Trait.BROADCAST | Trait.SELECT | Trait.ARITHMETIC):
            return _merge_axes([self.get_axes(name) for name in node.value_inputs], shape)
        if node.has_trait(Trait.CONCATENATE):
            operands = [self.get_axes(name) for name in node.value_inputs]
            return _merge_axes([_resize_axes(axes, shape) for axes in operands if len(axes) == len(shape)], shape)
        is_permutation = node.operator.rearranges and sorted(shape) == sorted(source_shape)
        if (is_permutation and not node.has_trait(Trait.IDENTITY)) or node.has_trait(Trait.REDUCTION):
            # The sizes tell which axes remain, unless several selections of axes have them.
            select = itertools.permutations if is_permutation else itertools.combinations
            selections = select(range(len(source)), len(shape))
            matches = [axes for axes in selections if tuple(source_shape[axis] for axis in axes) == shape]
            results = {tuple(source[axis] for axis in axes) for axes in matches}
            if results:
                return list(results.pop()) if len(results) == 1 else None
        return source

    def _find_channel_hint(self, node: Node, shape: Shape) -> int | None:
        """Return the axis that a pool, a norm or a learned vector treats as channels. Any other layer outranks it."""
        layer, rank = node.layer, len(shape)
        if node.has_trait(Trait.POOLING) or (isinstance(layer, Norm) and layer.running):
            return 1 if rank > 1 else None
        if isinstance(layer, Norm):
            return -1 if node.attributes.get("axis") in (-1, rank - 1) else None
        for name in node.value_inputs if node.has_trait(Trait.MULTIPLICATION | Trait.ADDITION) else ():
            sizes = self._shapes.get(name, ()) if name in self._learned else ()
            if len(axes := [axis - len(sizes) for axis, size in enumerate(sizes) if size > 1]) == 1:
                return axes[0]
        return None
