"""Run one optimized graph, either whole or on prepacked weights."""

import itertools
from collections.abc import Collection, Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from onnx_jax._analysis.layers import Specs
from onnx_jax._analysis.static_values import find_static_values
from onnx_jax._base.dtypes import HALF_FLOATS
from onnx_jax._base.errors import NodeError
from onnx_jax._base.jax_internals import evaluate_eagerly
from onnx_jax._ir.graph import Graph, Node
from onnx_jax._ir.layer import Linear
from onnx_jax._kernels.matmul_cpu import prefers_transposed_copy
from onnx_jax._ops.core.context import CallMode
from onnx_jax._passes import pipeline
from onnx_jax._passes.transforms.batching import Batching
from onnx_jax._runtime import Executor, Options
from onnx_jax._runtime.blocks import describe_constant, describe_node

MAX_PACKED_BYTES = 2**30

BoundExecutor = tuple[Executor, Mapping[str, Any]]
"""An executor and the weights that it takes."""


_unused_numbers = itertools.count()


class _Packing(NamedTuple):
    packer: Executor
    numbers: list[int]
    """The value number of each output of `packer`."""
    remainder: Executor


class Runner:
    """Optimizes the canonical `graph`, and creates its executors. A program's runners share `value_numbers`."""

    def __init__(
        self,
        graph: Graph,
        literals: Mapping[str, np.ndarray],
        stored: Specs,
        tuning: pipeline.Tuning,
        options: Options,
        batching: Batching | None,
        value_numbers: dict[Hashable, int],
        row_count: int | None,
    ) -> None:
        in_double = options.compute_dtype is not None and options.compute_dtype == np.float64
        self._graph, self._literals = pipeline.optimize(graph, literals, stored, tuning, in_double=in_double)
        self._batching = batching
        self._weights, self._options = stored.keys() - graph.inputs, options
        self._value_numbers, self._row_count = value_numbers, row_count
        self._packing: _Packing | bool = True

    @cached_property
    def unpacked_executor(self) -> Executor:
        return self._create_executor(self._graph, self._weights)

    def _create_executor(self, graph: Graph, weights: Collection[str]) -> Executor:
        graph = pipeline.schedule_graph(graph, {*self._literals, *weights}, self._batching)
        return Executor(graph, self._literals, weights, self._options)

    @cached_property
    def control_inputs(self) -> frozenset[str]:
        """The inputs whose values determine a shape or a branch."""
        return find_static_values(self._graph, self._weights, settings=False).intersection(self._graph.inputs)

    def pack_weights(self, weights: Mapping[str, Any], packed_values: dict[int, Any]) -> BoundExecutor:
        """Precompute what depends only on the concrete `weights`, and return the executor for the remainder.

        `packed_values` holds, by value number, what any runner of the program has computed from the same `weights`.
        """
        with evaluate_eagerly():
            if self._packing is True:
                transposed = self._select_transposed(weights)
                packing = self._plan_packing(weights, transposed) if transposed else False
                self._packing = packing or self._plan_packing(weights, ())
            if not isinstance(self._packing, _Packing):
                return self.unpacked_executor, weights
            packer, numbers, remainder = self._packing
            if not packed_values.keys() >= set(numbers):
                for number, value in zip(numbers, packer(weights, {}, set(), CallMode.STAGED), strict=True):
                    packed_values.setdefault(number, value)
        results = dict(zip(packer.graph.outputs, map(packed_values.get, numbers), strict=True))
        return remainder, {**weights, **results}

    def _select_transposed(self, weights: Mapping[str, Any]) -> Collection[Node]:
        """Return the products that are faster with a transposed copy of their matrix."""
        if self._row_count is None or jax.default_backend() != "cpu":
            return ()
        return {
            node
            for node in self._graph.walk_nodes()
            if isinstance(node.layer, Linear)
            and node.layer.form == "float"
            and node.inputs[1] in weights
            and prefers_transposed_copy(
                weights[node.inputs[1]].shape, self._row_count, bool(node.attributes.get("transB"))
            )
        }

    def _plan_packing(self, weights: Mapping[str, Any], transposed: Collection[Node]) -> _Packing | bool:
        computes_in_half = self._options.compute_dtype is not None and self._options.compute_dtype in HALF_FLOATS
        half_weights = {
            name for name, weight in weights.items() if weight.dtype == np.float16 and jax.default_backend() == "cpu"
        }
        packing, remainder = pipeline.split_weight_packing(
            self._graph, self._literals, self._weights, None if computes_in_half else half_weights, transposed
        )
        if not packing.outputs:
            return False
        packer = Executor(
            packing, self._literals, self._weights, Options(self._options.compute_dtype), keep_layouts=True
        )
        try:
            results = jax.eval_shape(lambda weights: packer(weights, {}, set(), CallMode.STAGED), dict(weights))
        except NodeError:  # it may lie in a branch that is never taken; if not, the whole graph reports it
            return False
        if sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(results)) > MAX_PACKED_BYTES:
            return False
        names = {*self._weights, *packing.outputs}
        return _Packing(packer, self._number_outputs(packing), self._create_executor(remainder, names))

    def _number_outputs(self, graph: Graph) -> list[int]:
        """Return a number for each output of `graph`. Equal numbers mean the same function of the same weights."""
        keys: dict[str, Any] = {
            name: (describe_constant(self._literals[name]),) for name in graph.captured if name in self._literals
        }
        for node in graph.nodes:
            node_key = describe_node(node, ()), *(keys.get(name, name) for name in node.reads)
            for index, name in enumerate(node.outputs):
                keys[name] = self._value_numbers.setdefault((node_key, index), next(_unused_numbers))
        return [keys[name] for name in graph.outputs]
