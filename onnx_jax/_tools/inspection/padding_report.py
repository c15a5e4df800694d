"""Describe what the axis analysis proves about padding a model's inputs and packing its tokens."""

import math
from collections.abc import Mapping

from onnx_jax._analysis.axes import UnprovedError
from onnx_jax._analysis.constants import MAX_FOLDED_ELEMENTS
from onnx_jax._analysis.decoder import find_decoder
from onnx_jax._model.bucket_graphs import BucketGraphs, Packing, find_mask_input, label_declared_inputs
from onnx_jax._model.source import Source
from onnx_jax._ops.internal.padding import BATCH, LENGTH
from onnx_jax._passes import pipeline


def describe_padding(file: Source, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Return the findings on shape buckets and token packing, for inputs like `shapes` and no key-value cache."""
    stored = {name: (constant.shape, constant.dtype) for name, constant in file.used_constants.items()}
    small = (name for name, (shape, _) in stored.items() if math.prod(shape) <= MAX_FOLDED_ELEMENTS)
    literals, graph = {name: file.used_constants[name].value for name in small}, file.layers
    if decoder := find_decoder(file.graph):
        absent = decoder.optional - {decoder.mask}
        options = {"overridden": (), "observed_ranges": (), "decoder": decoder, "absent": absent, "stage": ""}
        graph = pipeline.canonicalize(pipeline.specialize(file.graph, literals, stored, **options), literals, stored)  # type: ignore[arg-type]
    shapes = {name: shape for name, shape in shapes.items() if name in graph.inputs}
    inputs = label_declared_inputs(graph, shapes)
    sizes = {label: size for name in inputs for label, size in zip(inputs[name].shape, shapes[name], strict=True)}
    if BATCH not in sizes and LENGTH not in sizes:
        return []
    mask = find_mask_input({name: graph.types[name] for name in inputs})

    def create_graphs(*, skips_padding: bool) -> BucketGraphs:
        return BucketGraphs(graph, literals, stored, inputs, mask, skips_padding)

    graphs = create_graphs(skips_padding=False)
    if isinstance(error := graphs.padded, UnprovedError):
        if BATCH in sizes and not isinstance(graphs.prove_independent_rows(sizes.get(LENGTH, 1)), UnprovedError):
            return [f"Shape buckets: by batch size only, since lengths are stopped by {error}"]
        return [f"Shape buckets: stopped by {error}"]
    axes = " and ".join(name for name, symbol in (("batch size", BATCH), ("length", LENGTH)) if symbol in sizes)
    findings = [f"Shape buckets: by {axes}"]
    if mask and isinstance(graphs.packing, Packing):
        findings.append("Token packing: exact, and on by default")
    elif mask and (packing := create_graphs(skips_padding=True).packing):
        outcome = "with skip_padding=True" if isinstance(packing, Packing) else f"stopped by {packing}"
        findings.append(f"Token packing: {outcome}")
    return findings
