"""Cut a model into two that share its weights, and describe the values at which it can be cut."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_jax._analysis.axes import AxisAnalysis, Value, analyze_axes
from onnx_jax._base import dtypes
from onnx_jax._ir.graph import Node, ValueType, extract_subgraph
from onnx_jax._ir.traits import Trait
from onnx_jax._model.model import Model, get_program
from onnx_jax._model.program import Program
from onnx_jax._model.variant import Variant
from onnx_jax._ops.core.polynomial import Size, create_symbol

BATCH = create_symbol("batch")
_MAX_SEQUENCE_RANK = 3
"""The sizes of inputs with more axes, such as images, stay concrete: a convolution's output size is no polynomial."""


def analyze_rows(program: Program, inputs: Mapping[str, Any]) -> tuple[AxisAnalysis, dict[str, int]]:
    """Analyze `program` along axis 0 of `inputs`, of which only the shapes and dtypes are read.

    Returns the analysis, which all batch sizes and sequence lengths share, and the value of each of its symbols.
    """
    sizes: dict[str, int] = {}

    def label_axis(name: str, axis: int, size: int) -> Size:
        declared = program.signature.types[name].shape
        if (declared and isinstance(declared[axis], int)) or (axis and inputs[name].ndim > _MAX_SEQUENCE_RANK):
            return size
        symbol = f"axis{axis}" if axis else "batch"
        return create_symbol(symbol) if sizes.setdefault(symbol, size) == size else size

    types = {
        name: (tuple(label_axis(name, axis, size) for axis, size in enumerate(value.shape)), np.dtype(value.dtype))
        for name, value in sorted(inputs.items())
    }
    analyses, key = program._cache, ("row analysis", *types.items())
    if key not in analyses:
        graph, literals = program.canonicalize_variant(
            Variant(absent=frozenset(program.graph.inputs).difference(inputs))
        )
        values = {name: Value(*value_type) for name, value_type in types.items()}
        analyses[key] = analyze_axes(graph, values, literals, program.specs, ["batch"])
    return analyses[key], sizes


def draws_random_numbers(model: Model, applies_dropout: bool) -> bool:
    """Return whether a call of `model` may read its key. `applies_dropout` is whether adapter dropout is active."""
    program = get_program(model)
    mode = program.get_mode_graph(model.training)

    def is_active(node: Node) -> bool:
        if not node.has_trait(Trait.DROPOUT):
            return node.operator.random
        is_switched_on = any(np.any(program.static_values.get(name, True)) for name in node.get_inputs("training"))
        return is_switched_on or not node.attributes.get("is_test", 1)

    return (program.has_dropout and (applies_dropout or model.training)) or any(map(is_active, mode.graph.walk_nodes()))


def supports_cut(program: Program) -> bool:
    """Return whether a part of `program` runs alone as it does in the whole. Requantization spans the whole graph."""
    is_requantized = program.quantizations or any(adapter.is_inside for adapter in program.adapters)
    return not is_requantized and program.batch_axis is None


def is_cut_point(program: Program, name: str, dtype: np.dtype) -> bool:
    """Return whether the canonical value `name` is a float result of a top-level node in the file's graph too."""
    return dtypes.is_trainable(dtype) and program.graph.producers.get(name) in program.graph.nodes


def cut_program(program: Program, inputs: Mapping[str, ValueType], outputs: Sequence[str]) -> Program:
    """Return the part of `program` from `inputs` to `outputs`. It also takes the original inputs that it needs."""
    graph = extract_subgraph(replace(program.graph, types={**program.graph.types, **inputs}), tuple(inputs), outputs)
    return replace(program, inputs=graph.inputs, outputs=graph.outputs).with_source(program.source, graph)


def copy_for_planning(program: Program) -> Program:
    """Return `program` with no history of bucket plans. It shares all else that was derived from the fields."""
    copy = replace(program)
    vars(copy).update(vars(program), _cache=program._cache, bucket_planners={})
    return copy


def replace_program(model: Model, program: Program) -> Model:
    """Return a model that runs `program`, a part of the program of `model`, on the arrays of `model`."""
    if program is get_program(model):
        return model
    return Model(replace(model._fixed, program=program), model._params, model._statistics, model._key)
