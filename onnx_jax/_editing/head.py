"""`add_head`: append layers to a model's output, so that both train and save as one model."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any, Literal

import jax
import numpy as np
from onnx import ModelProto, helper

from onnx_jax._base import dtypes
from onnx_jax._base.errors import InputError, ModelError, NodeError, format_names
from onnx_jax._editing.composition import Part, connect_inputs, cut_proto, export_base_model, join_models
from onnx_jax._editing.feature_layout import Layout, infer_layout, parse_layout, trace_all_types
from onnx_jax._editing.head_builder import Branch, Features, Pool, Pooling, build_head
from onnx_jax._editing.opset_conversion import find_conflicts, generate_conversions
from onnx_jax._editing.probing import Example, TensorTypes, generate_inputs, get_batch_axis, trace_types
from onnx_jax._io import editing, read
from onnx_jax._io.type_inference import infer_dtypes
from onnx_jax._ir.graph import Graph, ValueType
from onnx_jax._model.inputs import require_positive_integers
from onnx_jax._model.load import to_jax
from onnx_jax._model.model import Model, get_program, replace_trainable_set

Widths = int | Sequence[int] | None


def add_head(
    fn: Model,
    head: Widths | Mapping[str, Widths] | read.Source | Model,
    *,
    pool: Pool | None = None,
    mask: str | Literal[False] | None = None,
    layout: str | None = None,
    normalize: bool = False,
    name: str = "head",
    output: str | None = None,
    example: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Model:
    """Return a model that feeds the outputs of `fn` to a head. It saves as one file, without the parts cut off.

        backbone = to_jax("bert.onnx", outputs="last_hidden_state", trainable=[])
        classifier = add_head(backbone, 3, pool="mean")

    Args:
        fn: The backbone. Its frozen weights stay frozen.
        head: The width of a new linear layer; the widths of several, with Relu between them; None for no layer; a
            dict from output names to any of those; or an ONNX model whose inputs take the outputs of `fn` in order.
        pool: "mean" averages over tokens or pixels, and "first" takes the first token.
        mask: The input that is zero at the positions that the mean leaves out. The default is `attention_mask`, if
            the model has it. False averages all positions.
        layout: The axes of the features for `pool`, such as "NHWC" or "TNC": N is the batch, C the channels, and
            other letters are pooled. By default it is inferred from the graph.
        normalize: Whether to scale each output vector to unit length.
        name: The head's weights and nodes are called `name.*`.
        output: The name of a single new output. The default is "logits", or "embedding" if `head` is None.
        example: Inputs by name, for a model whose declared input types do not determine the shape of its features.
        seed: For the initial weights of new layers.
    """
    program = get_program(fn)
    known = {*(value.name for value in program.document.skeleton.graph.input), *program.pinned, *(example or ())}
    if unknown := [input_name for input_name in program.inputs or () if input_name not in known]:
        raise InputError(f"saving {unknown[0]!r} as an input needs its rank: pass inputs as example={{name: array}}")
    backbone = Part(fn, cut_proto(program, copy.deepcopy(program.document.skeleton), example))
    opset = editing.ensure_standard_opset(backbone.proto)
    if head is not None and not isinstance(head, Number | list | tuple | Mapping):
        options = {"pool": pool, "mask": mask, "layout": layout, "normalize": normalize}
        if unused := [option for option, value in options.items() if value]:
            raise InputError(f"{unused[0]}= applies to new layers, but head is a model")
        model = head if isinstance(head, Model) else to_jax(head)  # type: ignore[arg-type]
        return _attach_model(backbone, model, name, example)

    branches = _parse_branches(head, output)
    if head is None and not (pool or normalize):
        raise InputError("head=None adds no layer, so it needs pool= or normalize=True")
    if len(fn.output_names) != 1:
        raise InputError(
            f"the model has the outputs {format_names(fn.output_names)}: choose one with to_jax(model, outputs=)"
        )
    if isinstance(head, Mapping) and (taken := sorted(editing.collect_value_names(backbone.proto) & head.keys())):
        raise InputError(f"the model has a value {format_names(taken)} already: choose another key in head")
    if pool and layout is None:
        graph, types = trace_all_types(fn, example)
    else:
        graph, types = program.graph, trace_types(fn, program.graph, (), example)
    pooling, mask_name = _plan_pooling(fn, graph, types, pool, mask, layout, example)
    features = _describe_features(backbone, types, pooling)
    proto, weight_names = build_head(features, branches, pooling, normalize=normalize, opset=opset, seed=seed)
    model = replace_trainable_set(to_jax(proto), weight_names)
    connections = dict(zip(model.input_names, [*fn.output_names, mask_name], strict=False))
    return _declare_interface(join_models(backbone, Part(model, proto), connections, name), example)


def _parse_branches(head: Any, output: str | None) -> dict[str, Branch]:
    """Return the layers for each output name."""
    if not isinstance(head, Mapping):
        return {output or ("embedding" if head is None else "logits"): Branch("", _parse_widths(head, "head"))}
    if output is not None:
        raise InputError(f"output={output!r} cannot be combined with a dict as head, whose keys name the outputs")
    if not head or not all(isinstance(key, str) and key for key in head):
        raise InputError(f"the keys of head must be one or more output names, got {list(head)!r}")
    return {key: Branch(f"{key}.", _parse_widths(widths, f"head[{key!r}]")) for key, widths in head.items()}


def _parse_widths(widths: Any, parameter: str) -> list[int]:
    if widths is None:
        return []
    items = list(widths) if isinstance(widths, list | tuple) and widths else [widths]
    for width in items:
        require_positive_integers(**{parameter: width})
    return items


def _plan_pooling(
    fn: Model,
    graph: Graph,
    types: TensorTypes,
    pool: Pool | None,
    mask: str | Literal[False] | None,
    layout: str | None,
    example: Example,
) -> tuple[Pooling | None, str]:
    """Validate the pooling options of `add_head`. Return the pooling and the name of its mask, which may be empty."""
    features = types.get(fn.output_names[0])
    if features is None or not dtypes.is_float(features.dtype) or not features.shape:
        actual = "no tensor" if features is None else f"{features.dtype}{list(features.shape)}"
        raise InputError(f"a head needs float features, got {actual}")
    input_names = get_program(fn).source.graph.inputs  # with the pinned ones
    if mask and mask not in input_names:
        raise InputError(f"mask={mask!r} is not an input of the model: the inputs are {format_names(fn.input_names)}")
    mismatch = InputError(
        f"pool={pool!r}{' with a mask' if mask else ''} does not fit features of rank {features.ndim}. Use None for "
        "[batch, width], 'mean' (which may have a mask), 'first' or None for sequences, and 'mean' for images"
    )
    if pool is None and layout is not None:
        raise InputError(f"layout={layout!r} needs pool=: without it, the head reads the last axis")
    if pool is None and features.ndim <= 3 and not mask:
        return None, ""
    if pool not in ("mean", "first") or features.ndim < 3 or (mask and pool != "mean"):
        raise mismatch
    axes = infer_layout(fn, graph, types, example) if layout is None else parse_layout(layout, features.ndim)
    # The sequence output of a recurrent layer has an axis for its directions, also if there is only one.
    token_axes = [axis for axis in axes.positions if features.shape[axis] != 1] or axes.positions[:1]
    if pool == "first" and len(token_axes) != 1:
        raise mismatch
    if mask is None and pool == "mean" and len(token_axes) == 1 and "attention_mask" in input_names:
        mask = "attention_mask"
    if not mask:
        return Pooling(pool, axes), ""
    return Pooling(pool, axes, _find_mask_order(fn, mask, types, axes)), mask


def _find_mask_order(fn: Model, mask: str, types: TensorTypes, layout: Layout) -> tuple[int, ...]:
    """Return the permutation that puts the batch axis of the input `mask` first."""
    if mask not in types:  # a decoder's call may omit it
        raise InputError(f"example lacks an array for the mask {mask!r}")
    shape, mask_shape = types[fn.output_names[0]].shape, types[mask].shape
    expected = [shape[layout.batch], *(shape[axis] for axis in layout.positions if shape[axis] != 1)]
    for batch_axis in sorted(range(len(mask_shape)), key=lambda axis: axis != get_batch_axis(fn, mask)):
        others = [axis for axis in range(len(mask_shape)) if axis != batch_axis]
        if [mask_shape[batch_axis], *(mask_shape[axis] for axis in others if mask_shape[axis] != 1)] == expected:
            return batch_axis, *others
    raise InputError(
        f"the mask {mask!r} has the shape {list(mask_shape)}, but the features have the batch and position sizes "
        f"{expected}: name another input in mask=, or pass mask=False to average all positions"
    )


def _describe_features(backbone: Part, types: TensorTypes, pooling: Pooling | None) -> Features:
    """Return the type of the backbone's output as its file has it."""
    fn, program, (output,) = backbone.model, get_program(backbone.model), backbone.model.output_names
    dtype: np.dtype | None = types[output].dtype
    if program.compute_dtype is not None and program.compute_dtype == np.float64:
        dtype = infer_dtypes(backbone.proto).get(output, ValueType()).dtype
    batch_size = None
    if declared := program.graph.types.get(output, ValueType()).shape:
        batch_size = declared[pooling.layout.batch if pooling else 0] if len(declared) == types[output].ndim else None
    elif fn.input_names and (declared := program.graph.types.get(first := fn.input_names[0], ValueType()).shape):
        axis = min(get_batch_axis(fn, first), len(declared) - 1)
        is_shared = (
            first in types and types[first].shape[axis] == types[output].shape[pooling.layout.batch if pooling else 0]
        )
        batch_size = declared[axis] if is_shared else None
    return Features(types[output].shape, np.dtype(np.float32) if dtype is None else dtype, batch_size)


def _attach_model(backbone: Part, head: Model, name: str, example: Example) -> Model:
    """Join the existing model `head` to `backbone`, and convert either to another opset if they differ."""
    connections = connect_inputs(backbone.model, head)
    proto = cut_proto(get_program(head), export_base_model(head), None)
    if not (conflicts := find_conflicts(backbone.proto, proto)):
        return _declare_interface(join_models(backbone, Part(head, proto), connections, name), example)
    reference = None
    for backbone_proto, head_proto in generate_conversions(backbone.proto, proto):
        try:
            joined = join_models(Part(backbone.model, backbone_proto), Part(head, head_proto), connections, name)
        except ModelError:
            continue
        reference = reference or _compute_reference(joined, backbone.model, head, connections, example)
        if _reproduces_reference(joined, *reference):
            return _declare_interface(joined, example)
    domain, (backbone_version, head_version) = next(iter(conflicts.items()))
    raise ModelError(
        f"the head has opset {head_version} of {domain or 'ai.onnx'!r}, and the backbone has {backbone_version}. "
        "ONNX's converter fails, or changes what the head computes: export both at the same opset"
    )


def _call_for_inference(model: Model, inputs: Mapping[str, Any]) -> list[Any]:
    outputs = model.replace(rng=jax.random.key(0), training=False)(**inputs)
    return list(outputs) if len(model.output_names) > 1 else [outputs]


def _compute_reference(
    joined: Model, backbone: Model, head: Model, connections: Mapping[str, str], example: Example
) -> tuple[dict[str, Any], list[Any]]:
    """Return inputs for `joined`, and the outputs that the separate `backbone` and `head` compute from them."""
    added = [name for name in joined.input_names if name not in backbone.input_names]
    sources = dict(zip((name for name in head.input_names if name not in connections), added, strict=True))
    failure = None
    for inputs in generate_inputs(joined, example):
        try:
            outputs = _call_for_inference(backbone, {name: inputs[name] for name in inputs if name not in added})
            values = {
                **get_program(backbone).pinned,
                **inputs,
                **dict(zip(backbone.output_names, outputs, strict=True)),
            }
            head_inputs = {
                name: values[source] for name, source in {**sources, **connections}.items() if source in values
            }
            # A head's declared sizes do not bind once it is joined.
            return inputs, _call_for_inference(_remove_input_shapes(head, backbone), head_inputs)
        except NodeError as error:
            if example is not None:
                raise
            failure = failure or error
    raise InputError(f"pass inputs as example={{name: array}}, to verify the conversion between opsets: {failure}")


def _remove_input_shapes(head: Model, backbone: Model) -> Model:
    """Return a copy of `head` that takes inputs of any shape, and has the options that `backbone` imposes."""
    program, options = get_program(head), get_program(backbone)
    types = {name: replace(declared, shape=None) for name, declared in program.graph.types.items()}
    relaxed = replace(program, batch_axis=options.batch_axis, compute_dtype=options.compute_dtype)
    relaxed.with_source(program.source, replace(program.graph, types=types))
    return Model.create(relaxed, head.params | head.frozen, head.params)


def _reproduces_reference(model: Model, inputs: Mapping[str, Any], expected: Sequence[Any]) -> bool:
    try:
        actual = _call_for_inference(model, inputs)
    except NodeError:
        return False
    actual_leaves, expected_leaves = jax.tree.leaves(actual), jax.tree.leaves(expected)
    if len(actual_leaves) != len(expected_leaves):
        return False
    for actual_leaf, expected_leaf in zip(actual_leaves, expected_leaves, strict=True):
        result, reference = np.asarray(actual_leaf), np.asarray(expected_leaf)
        if result.shape != reference.shape:
            return False
        if not dtypes.is_float(reference.dtype):
            is_close = np.array_equal(result, reference)
        else:
            is_half = reference.itemsize < 4 or get_program(model).compute_dtype in list(dtypes.HALF_FLOATS)
            result, reference = result.astype(np.float64), reference.astype(np.float64)
            tolerance = (2e-2 if is_half else 1e-4) * np.abs(reference[np.isfinite(reference)]).max(initial=0)
            is_close = np.allclose(result, reference, rtol=0, atol=tolerance, equal_nan=True)
        if not is_close:
            return False
    return True


def _declare_interface(model: Model, example: Example) -> Model:
    """Return `model` with a type and a rank for each inner value that has become an output."""
    program = get_program(model)
    skeleton: ModelProto = program.document.skeleton
    if not (undeclared := [value for value in skeleton.graph.output if value.type.WhichOneof("value") is None]):
        return model
    types, dtypes = trace_types(model, program.graph, (), example), infer_dtypes(skeleton)
    for value in (value for value in undeclared if value.name in types):
        dtype = dtypes.get(value.name, ValueType()).dtype
        element_type = helper.np_dtype_to_tensor_dtype(types[value.name].dtype if dtype is None else dtype)
        value.type.CopyFrom(helper.make_tensor_type_proto(element_type, [None] * types[value.name].ndim))
    return Model.create(replace(program), model.params | model.frozen, model.params, like=model)
