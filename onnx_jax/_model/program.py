"""A model without its weights' values. Every `replace` of one model shares it, and with it the compiled code."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from onnx import TensorProto

from onnx_jax._analysis.decoder import Decoder, find_decoder
from onnx_jax._analysis.layers import Specs
from onnx_jax._analysis.quantization.scale_bindings import has_quantized_operators
from onnx_jax._analysis.quantization.scale_groups import ScaleAnalysis
from onnx_jax._analysis.roles.classification import Classification, Role
from onnx_jax._analysis.static_values import find_int32_values
from onnx_jax._io import metadata
from onnx_jax._io.document import Document
from onnx_jax._ir.graph import Graph, Location, ValueType
from onnx_jax._ir.operator import Constraint, Operator
from onnx_jax._model.bucket_graphs import find_mask_input, find_masked_outputs
from onnx_jax._model.bucket_planner import BucketPlanner
from onnx_jax._model.inputs import Signature
from onnx_jax._model.runner import Runner
from onnx_jax._model.source import Source
from onnx_jax._model.variant import Variant
from onnx_jax._ops.internal.quantized_weights import QuantizedWeight
from onnx_jax._passes import pipeline
from onnx_jax._passes.pipeline import canonicalize
from onnx_jax._passes.transforms.adapters import Adapter
from onnx_jax._passes.transforms.batching import Batching
from onnx_jax._passes.transforms.range_tracking import Ranges
from onnx_jax._passes.transforms.tied_weights import tie_weights
from onnx_jax._passes.transforms.training_mode import TrainingModeGraph, apply_training_mode, find_running_statistics
from onnx_jax._runtime import Options


def get_runtime_dtype(dtype: np.dtype, compute_dtype: np.dtype | None) -> np.dtype:
    """Return the runtime dtype of an input or a weight that has `dtype` in the file."""
    return compute_dtype if compute_dtype is not None and (dtype, compute_dtype) == (np.float32, np.float64) else dtype


def analyze_scales(source: Source, layers: Graph, mutable: Collection[str]) -> ScaleAnalysis:
    """Analyze the canonical graph `layers` of `source`, given the names of the constants that can change."""
    stored = {name: (constant.shape, constant.dtype) for name, constant in source.used_constants.items()}
    # Saving writes the whole file, so the nodes that `inputs=` or `outputs=` has cut off must stay valid.
    nodes = (
        node for node in source.document.skeleton.graph.node if source.graph.producers.keys().isdisjoint(node.output)
    )
    return ScaleAnalysis(layers, stored, mutable, {name for node in nodes for name in node.input})


@dataclass(frozen=True, eq=False)
class Program:
    """Everything else is derived from the fields, so an edit is a `replace`, and the fields alone are pickled."""

    document: Document
    inputs: tuple[str, ...] | None
    outputs: tuple[str, ...] | None
    ops: tuple[Operator, ...]
    copies: frozenset[str]
    """The weights that the file stores as an Identity of another."""
    pinned: Mapping[str, Any]
    literals: Mapping[str, np.ndarray]
    specs: Specs
    """The shape and the dtype of each array in `params` and `frozen`."""
    classifications: Mapping[str, Classification]
    tied: Mapping[str, str]
    mirrors: Mapping[str, str]
    """Maps each tied weight that `inputs=` or `outputs=` has cut off to its counterpart."""
    compute_dtype: np.dtype | None
    remat: bool
    batch_axis: int | None
    quantizations: tuple[QuantizedWeight, ...]
    """The quantization parameters of the integer weights that are held as floats."""
    adapters: tuple[Adapter, ...] = ()
    skip_padding: bool = False

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._digest == other._digest)

    def __hash__(self) -> int:
        return len(self.specs)

    @cached_property
    def _digest(self) -> bytes:
        settings = (self.inputs, self.outputs, [operator.identity for operator in self.ops], self.specs, self.adapters)
        pins = jax.tree.map(lambda value: (value.dtype, value.shape, value.tolist()), dict(self.pinned))
        options = (
            self.compute_dtype,
            self.remat,
            self.batch_axis,
            self.quantizations,
            *["skip_padding"] * self.skip_padding,
        )
        text = repr((settings, pins, self.tied, self.mirrors, *options, sorted(self.copies)))
        held = {location for name, location in self.locations.items() if name not in self.literals}
        return hashlib.sha256(text.encode() + self.document.compute_digest(held)).digest()

    def with_source(self, source: Source, graph: Graph | None = None) -> Self:
        """Cache `source`, and `graph` if given, so that they are not built again."""
        vars(self).update({"source": source} | ({"graph": graph} if graph else {}))
        return self

    def with_metadata(self, updates: Mapping[str, str | None]) -> "Program":
        """Return a copy with these `metadata_props`, where None deletes a key. It shares the compiled code."""
        program = replace(
            self, document=self.document.with_skeleton(metadata.update_metadata(self.document.skeleton, updates))
        )
        shared = ("source", "graph", "options", "_cache", "bucket_planners", "unpadded_signatures")
        vars(program).update({name: getattr(self, name) for name in shared})
        return program

    def with_adapters(self, adapters: tuple[Adapter, ...], factor_specs: Specs) -> "Program":
        """Return a copy with `adapters`. They are inserted after canonicalization, so it shares those graphs."""
        program = replace(self, specs={**self.specs, **factor_specs}, adapters=adapters)
        vars(program).update(source=self.source, graph=self.graph, layers=self.layers)
        return program

    @cached_property
    def source(self) -> Source:
        return Source(self.document, self.inputs, self.outputs, self.ops, self.copies)

    @cached_property
    def graph(self) -> Graph:
        """The graph before canonicalization."""
        graph = self.source.graph
        # The graph reads a weight that is held as floats as the integers that the file has.
        types = {
            **graph.types,
            **{
                quantization.name: ValueType(quantization.dtype)
                for quantization in self.quantizations
                if quantization.name not in graph.types
            },
        }
        return tie_weights(
            replace(graph, inputs=tuple(n for n in graph.inputs if n not in self.pinned), types=types), self.tied
        )

    @cached_property
    def static_values(self) -> dict[str, Any]:
        return {**self.literals, **self.pinned}

    @cached_property
    def layers(self) -> Graph:
        return canonicalize(self.graph, self.static_values, self.specs)

    @cached_property
    def signature(self) -> Signature:
        defaulted = sorted(self.source.inputs_with_defaults - self.pinned.keys())
        inputs, others = (
            {name: self._get_input_type(name) for name in names} for names in (self.graph.inputs, defaulted)
        )
        return Signature(inputs, others, self.decoder)

    @cached_property
    def decoder(self) -> Decoder | None:
        return find_decoder(self.graph)

    def _get_input_type(self, name: str) -> ValueType:
        declared = self.graph.types.get(name, ValueType())
        if self.batching and name in self.batching.inputs and (shape := declared.shape):
            axis = self.batching.axis
            declared = replace(declared, shape=(*shape[:axis], "?", *shape[axis + 1 :]))
        return replace(
            declared, dtype=None if declared.dtype is None else get_runtime_dtype(declared.dtype, self.compute_dtype)
        )

    @cached_property
    def batching(self) -> Batching | None:
        if (axis := self.batch_axis) is None:
            return None

        def has_axis(declared: ValueType) -> bool:
            sizes = (1,) if declared.shape is None else declared.shape[axis : axis + 1]
            is_tensor = declared.container == "tensor" and not declared.optional
            return is_tensor and any(size == 1 or not isinstance(size, int) for size in sizes)

        return Batching(axis, [name for name in self.graph.inputs if has_axis(self.graph.types.get(name, ValueType()))])

    @cached_property
    def options(self) -> Options:
        return Options(self.compute_dtype, self.remat)

    @cached_property
    def locations(self) -> dict[str, Location]:
        """Where the file stores each value that saving supplies."""
        supplied = {*self.specs, *self.tied, *self.mirrors, *(self.copies & self.literals.keys())}
        return {name: constant.location for name, constant in self.source.constants.items() if name in supplied}

    @cached_property
    def quantized_weights(self) -> dict[str, QuantizedWeight]:
        """The quantization parameters of every learned integer weight for which they are known."""
        if not self.has_quantized_operators:
            return {}
        learned = (
            name for name, classification in self.classifications.items() if classification.role is Role.QUANTIZED
        )
        quantizations = self.scale_analysis.quantizations
        return {name: quantizations[name] for name in learned if name in quantizations} | {
            quantization.name: quantization for quantization in self.quantizations
        }

    @cached_property
    def has_quantized_operators(self) -> bool:
        return has_quantized_operators(self.graph)

    @cached_property
    def scale_analysis(self) -> ScaleAnalysis:
        return analyze_scales(self.source, self.layers, self.specs)

    def add_scale_policy(self, quantization: QuantizedWeight, values: Mapping[str, Any]) -> QuantizedWeight:
        """Return `quantization`, whose integers are in `values`, with the policy for updating its scale."""
        policies = [other.policy for other in self.quantizations if other.scales == quantization.scales]
        return (
            replace(quantization, policy=policies[0])
            if policies
            else self.scale_analysis.add_policy(quantization, values)
        )

    def find_dependents(self, weights: Collection[QuantizedWeight]) -> list[QuantizedWeight]:
        """Return the other weights and biases that must be requantized when the scales of `weights` change."""
        scales = {quantization.scales[0] for quantization in weights if quantization.policy}
        return (
            self.scale_analysis.find_dependents(scales, {quantization.name for quantization in weights})
            if scales
            else []
        )

    @cached_property
    def requantized_quantizations(self) -> tuple[QuantizedWeight, ...]:
        """The weights that are held as floats or have adapters merged into their integers, and their dependents."""
        adapted = {adapter.quantization.name: adapter.quantization for adapter in self.adapters if adapter.quantization}
        weights = {name: replace(quantization, is_dependent=True) for name, quantization in adapted.items()}
        weights |= {quantization.name: quantization for quantization in self.quantizations}
        return (*weights.values(), *self.find_dependents(weights.values()))

    @cached_property
    def has_dropout(self) -> bool:
        return any(adapter.dropout for adapter in self.adapters)

    @cached_property
    def int32_safe_values(self) -> frozenset[str]:
        return find_int32_values(self.graph, self.static_values)

    @cached_property
    def statistics(self) -> tuple[str, ...]:
        return find_running_statistics(self.graph, self.specs)

    @cached_property
    def constraints(self) -> dict[str, Constraint]:
        nodes = [node for node in self.graph.walk_nodes() if node.attribute_inputs]
        constraints = (
            (node, value) for node in nodes for value in node.attributes.values() if isinstance(value, Constraint)
        )
        return {
            name: constraint for node, constraint in constraints for name in node.get_inputs(*constraint.parameters)
        }

    @cached_property
    def uses_float16(self) -> bool:
        dtypes = [self.compute_dtype, *(constant.dtype for constant in self.source.used_constants.values())]
        dtypes += [value_type.dtype for value_type in self.graph.types.values()]
        casts = (node.attributes.get(key) for node in self.graph.walk_nodes() for key in ("to", "output_dtype"))
        is_cast = any(isinstance(target, int) and target == TensorProto.FLOAT16 for target in casts)
        return is_cast or any(dtype is not None and dtype == np.float16 for dtype in dtypes)

    @cached_property
    def _cache(self) -> dict[Any, Any]:
        return {}

    @cached_property
    def mask_input(self) -> str:
        """The name of the attention mask, or an empty string."""
        return find_mask_input({name: self.signature.types[name] for name in self.signature.names})

    @cached_property
    def bucket_planners(self) -> dict[Any, BucketPlanner]:
        return {}

    @cached_property
    def unpadded_signatures(self) -> dict[Any, None]:
        """The variants and input shapes for which direct calls always run the original graph."""
        return {}

    def get_mode_graph(self, training: bool) -> TrainingModeGraph:
        if training not in self._cache:
            self._cache[training] = apply_training_mode(self.graph, self.specs, training)
        return self._cache[training]

    def canonicalize_variant(self, variant: Variant, observed_ranges: Ranges = ()) -> tuple[Graph, dict[str, Any]]:
        """Return the canonical graph of `variant` and its literals."""
        if (key := ("canonical", variant._replace(row_count=None), observed_ranges)) not in self._cache:
            mode, overridden = self.get_mode_graph(variant.training), variant.overridden
            literals = {name: value for name, value in self.static_values.items() if name not in overridden}
            literals |= mode.literals
            graph = variant.rewritten
            if graph is None:
                graph = pipeline.specialize(
                    mode.graph,
                    literals,
                    self.specs,
                    overridden=overridden,
                    observed_ranges=observed_ranges,
                    decoder=self.decoder,
                    absent=variant.absent,
                    stage=variant.stage,
                )
                graph = canonicalize(graph, literals, self.specs)
            self._cache[key] = graph, literals
        return self._cache[key]

    def get_runner(self, variant: Variant, observed_ranges: Ranges = ()) -> Runner:
        """Return the runner for `variant`, whose last outputs are the observations for `observed_ranges`."""
        if (key := (variant, observed_ranges)) not in self._cache:
            graph, literals = self.canonicalize_variant(variant, observed_ranges)
            if self.decoder and variant.stage:
                graph = pipeline.pad_for_generation(graph, literals, self.specs, self.decoder, variant.stage)
            elif self.skip_padding and not variant.rewritten and self.mask_input in graph.inputs:
                outputs = find_masked_outputs(graph, literals, self.specs, self.mask_input) & {*self.graph.outputs}
                graph = pipeline.zero_masked_outputs(graph, literals, self.specs, self.mask_input, sorted(outputs))
            tuning = pipeline.Tuning(self.adapters, self.requantized_quantizations, variant.applies_dropout)
            batching = self.batching and Batching(
                self.batching.axis, [n for n in self.batching.inputs if n in graph.inputs]
            )
            value_numbers = self._cache.setdefault("value numbers", {})
            self._cache[key] = Runner(
                graph, literals, self.specs, tuning, self.options, batching, value_numbers, variant.row_count
            )
        return self._cache[key]
