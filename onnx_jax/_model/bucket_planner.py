"""Decide, call by call, whether a model runs at its true shapes, padded to a bucket, or on packed tokens."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from onnx_jax._analysis.axes import AxisAnalysis
from onnx_jax._ir.graph import Graph
from onnx_jax._ir.layer import Conv
from onnx_jax._model import bucket_arrays
from onnx_jax._model.bucket_graphs import BucketGraphs, Packing
from onnx_jax._model.bucket_policy import Bucket, BucketPolicy, Demand, get_dense_shape
from onnx_jax._model.bucketed_call import BucketedCall, create_bucketed_call
from onnx_jax._passes.transforms import token_layouts

MIN_PACKING_SAVINGS = 10**8
"""The floating-point operations on masked tokens from which it pays to find the tokens that a call needs."""
_MIN_MASKED_SHARE = 0.1
_OPERATIONS_PER_SECOND = {"cpu": 1e11}
_ACCELERATOR_OPERATIONS_PER_SECOND = 2e13
_PADDING_SECONDS = 2e-4
"""The time on the host for padding the inputs and restoring the outputs of one call."""
_BASE_COMPILE_SECONDS = 0.05
_COMPILE_SECONDS_PER_LAYER = 0.018
_COMPILE_SECONDS_PER_CONV = 0.14

RunGraph = Callable[[Graph, dict[str, Any]], Any]
"""Runs a rewritten graph on its inputs, and returns its only output."""


@dataclass(eq=False)
class BucketPlanner:
    """Plans the calls that differ only in their batch size and length."""

    create_graphs: Callable[[], BucketGraphs]
    """Called when the first proof is needed, so a model that sees one shape never pays for one."""
    weight_count: int
    policy: BucketPolicy = field(default_factory=BucketPolicy)
    is_disabled: bool = False
    _compile_seconds: float | None = None
    _liveness_shapes: list[tuple[int, int]] = field(default_factory=list)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    @functools.cached_property
    def graphs(self) -> BucketGraphs:
        return self.create_graphs()

    def can_benefit_from_packing(self, token_count: int) -> bool:
        """Return whether skipping `token_count` tokens can save more time than finding them takes."""
        return 2 * self.weight_count * token_count >= MIN_PACKING_SAVINGS

    def should_pack(self, mask: np.ndarray | None) -> bool:
        """Return whether a call whose mask input is `mask` may run on packed tokens."""
        if mask is None:
            return False
        masked_count = mask.size - np.count_nonzero(mask)
        if masked_count >= _MIN_MASKED_SHARE * mask.size and self.can_benefit_from_packing(int(masked_count)):
            return isinstance(self.graphs.packing, Packing)
        return any(bucket.kind == "packed" for bucket in tuple(self.policy.compiled))

    def claim_original(self, demand: Demand) -> bool:
        """Return whether `demand` has the first shape or an exactly compiled one, and record it if so."""
        original = demand.create_exact_bucket()
        with self._lock:
            is_claimed = not self.policy.compiled or original in self.policy.compiled
            return is_claimed and bool(self.policy.record_bucket(original, demand))

    def record_original(self, demand: Demand) -> None:
        with self._lock:
            self.policy.record_bucket(demand.create_exact_bucket(), demand)

    def plan_call(
        self,
        inputs: Mapping[str, Any],
        demand: Demand,
        read_tokens: np.ndarray | None,
        run_graph: RunGraph | None,
    ) -> BucketedCall | None:
        """Return the call for `inputs`, or None if nothing is proved. It is packed only if there is a `run_graph`."""
        graphs, needed_tokens = self.graphs, None
        with self._lock:
            rows = self._prove_rows(demand)
            needs_rewrite = graphs.has_length or not rows
            can_pad = needs_rewrite and isinstance(graphs.padded, Graph)
            if not (analysis := graphs.analysis if can_pad else rows):
                self.record_original(demand)
                return None
            if run_graph:
                needed_tokens = self._find_needed_tokens(inputs, demand, read_tokens, run_graph)
                demand.token_counts = needed_tokens.sum(1).tolist() if needed_tokens.any() else ()
            estimate_seconds = functools.cache(functools.partial(self._estimate_seconds, analysis, demand))
            dense_kind = "padded" if can_pad else "original"
            options = (bool(rows), estimate_seconds, self._estimate_compile_seconds(analysis))
            bucket = self.policy.select_bucket(demand, dense_kind, *options)  # type: ignore[arg-type]
        return create_bucketed_call(graphs, analysis, bucket, demand, inputs, read_tokens, needed_tokens)

    def _prove_rows(self, demand: Demand) -> AxisAnalysis | None:
        """Return the proof that rows are independent at the length of `demand`, where it holds and can be of use."""
        graphs = self.graphs
        if graphs.has_length:
            originals = (bucket for bucket in self.policy.compiled if bucket.kind == "original")
            batch_sizes = {bucket.batch_size for bucket in originals if bucket.length == demand.length}
            has_larger = max(batch_sizes, default=0) > demand.batch_size
            may_recur = bool(batch_sizes) or not self.policy.compiled
            if not has_larger and (isinstance(graphs.padded, Graph) or not may_recur):
                return None
        proof = graphs.prove_independent_rows(demand.length)
        return proof if isinstance(proof, AxisAnalysis) else None

    def _find_needed_tokens(
        self, inputs: Mapping[str, Any], demand: Demand, read_tokens: np.ndarray | None, run_graph: RunGraph
    ) -> np.ndarray:
        """Return a boolean matrix of the tokens on which the outputs at `read_tokens`, and all others, depend."""
        assert isinstance(self.graphs.packing, Packing)
        graph, sizes = self.graphs.packing.liveness_graph, self._select_liveness_shape(demand)
        true_region = np.s_[: demand.batch_size, : demand.length]
        is_read = np.zeros(sizes, bool)
        is_read[true_region] = False if read_tokens is None or not self.graphs.partial_outputs else read_tokens
        layout_inputs = {
            token_layouts.DENSE: bucket_arrays.create_lengths(demand, sizes),
            token_layouts.READ_TOKENS: is_read,
        }
        return np.asarray(run_graph(graph, self.graphs.pad_inputs(inputs, sizes) | layout_inputs))[true_region]

    def _select_liveness_shape(self, demand: Demand) -> tuple[int, int]:
        sizes = get_dense_shape(demand.batch_size, demand.length)
        for batch_size, length in self._liveness_shapes:
            fits = batch_size >= demand.batch_size and length >= demand.length
            if fits and batch_size * length**2 <= 32 * sizes[0] * sizes[1] ** 2:
                return batch_size, length
        self._liveness_shapes.append(sizes)
        return sizes

    def _estimate_seconds(self, analysis: AxisAnalysis, demand: Demand, bucket: Bucket) -> float:
        speed = _OPERATIONS_PER_SECOND.get(jax.default_backend(), _ACCELERATOR_OPERATIONS_PER_SECOND)
        is_unpadded = bucket == demand.create_exact_bucket()
        return self.graphs.estimate_cost(bucket, analysis) / speed + (0 if is_unpadded else _PADDING_SECONDS)

    def _estimate_compile_seconds(self, analysis: AxisAnalysis) -> float:
        if self._compile_seconds is None:
            self._compile_seconds = _BASE_COMPILE_SECONDS + sum(
                _COMPILE_SECONDS_PER_CONV if isinstance(node.layer, Conv) else _COMPILE_SECONDS_PER_LAYER
                for node in self.graphs.graph.walk_nodes()
                if node.layer and (output := analysis.values.get(node.output)) and output.contents is None
            )
        return self._compile_seconds
