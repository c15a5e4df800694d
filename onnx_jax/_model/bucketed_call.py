"""One call of a model, with its inputs and outputs converted to and from the shapes of a bucket."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from onnx_jax._analysis.axes import AxisAnalysis
from onnx_jax._model import bucket_arrays
from onnx_jax._model.bucket_graphs import BucketGraphs
from onnx_jax._model.bucket_policy import Bucket, Demand
from onnx_jax._model.variant import Rewrite
from onnx_jax._ops.internal.padding import BATCH, LENGTH
from onnx_jax._passes.transforms import token_layouts

if TYPE_CHECKING:
    from onnx_jax._model.model import Model


@dataclass(frozen=True, eq=False)
class BucketedCall:
    """`restore(apply(model, arguments))` equals the outputs of `model` for the true inputs."""

    bucket: Bucket
    rewrite: Rewrite
    arguments: dict[str, np.ndarray]
    """The padded inputs, and those that define the layouts. Their shapes depend only on `key`."""
    _graphs: BucketGraphs
    _analysis: AxisAnalysis
    _demand: Demand
    _read_tokens: np.ndarray | None
    """Which tokens of the token-wise outputs the caller reads, or None for all."""
    _packed_indices: np.ndarray | None

    @property
    def key(self) -> Hashable:
        """Calls with equal keys can share one compiled program."""
        return self._graphs, self.bucket

    def apply(self, model: "Model", arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the bucket-shaped outputs by name. It can be traced and differentiated, and depends only on `key`."""
        return model._call_rewritten(self.rewrite, arguments)

    def restore(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Convert some of the outputs of `apply` to NumPy arrays of the true shapes, with zeros at unread tokens."""
        return {name: self._convert_output(name, value, is_restoring=True) for name, value in outputs.items()}

    def pad_cotangents(self, cotangents: Mapping[str, Any]) -> dict[str, Any]:
        """Apply the transpose of `restore`, which gives zeros for the padding."""
        return {name: self._convert_output(name, value, is_restoring=False) for name, value in cotangents.items()}

    def _convert_output(self, name: str, output: Any, *, is_restoring: bool) -> Any:
        """Convert each array in `output`, which may be a map or labels, from the bucket's shape or to it."""
        bucket, demand, order = self.bucket, self._demand, 1 if is_restoring else -1
        sizes, shape = (bucket[1:3], (demand.batch_size, demand.length)), self._analysis.values[name].shape
        if self._read_tokens is not None and bucket.kind != "original" and name in self._graphs.partial_outputs:
            return jax.tree.map(lambda x: self._copy_read_tokens(np.asarray(x), order), output)
        return jax.tree.map(lambda x: bucket_arrays.resize_padding(x, shape, *sizes[::order]), output)

    def _copy_read_tokens(self, x: np.ndarray, order: int) -> np.ndarray:
        """Copy the tokens that are read from the bucket's layout to the true one, or back if `order` is -1."""
        assert self._read_tokens is not None
        bucket, (sequences, columns) = self.bucket, np.nonzero(self._read_tokens)
        batch_size, length = self._read_tokens.shape
        if self._packed_indices is not None:
            bucket_layout = bucket[3:5], self._packed_indices[sequences, columns]
        else:
            has_batch = self._analysis.values[self._graphs.mask].shape == (BATCH, LENGTH)
            bucket_layout = (
                (bucket.batch_size if has_batch else batch_size, bucket.length),
                sequences * bucket.length + columns,
            )
        (_, source_indices), target = (bucket_layout, ((batch_size, length), sequences * length + columns))[::order]
        return bucket_arrays.copy_tokens(x, source_indices, *target)


def create_bucketed_call(
    graphs: BucketGraphs,
    analysis: AxisAnalysis,
    bucket: Bucket,
    demand: Demand,
    inputs: Mapping[str, Any],
    read_tokens: np.ndarray | None,
    needed_tokens: np.ndarray | None,
) -> BucketedCall:
    """Pad `inputs` to `bucket`. `needed_tokens` are those to pack, and include the `read_tokens` of the outputs."""
    arguments, graph = graphs.pad_inputs(inputs, bucket[1:3]), graphs.get_graph(bucket)
    layout_inputs = {token_layouts.DENSE: bucket_arrays.create_lengths(demand, bucket[1:3])} if graph else {}
    if bucket.kind == "packed" and needed_tokens is not None:
        layout_inputs |= bucket_arrays.pack_tokens(needed_tokens, demand, bucket)
    packed_indices = layout_inputs.get(token_layouts.PACKED_INDICES)
    arguments |= {name: array for name, array in layout_inputs.items() if graph and name in graph.inputs}
    rewrite = Rewrite(graph, graphs.graph.outputs)
    return BucketedCall(bucket, rewrite, arguments, graphs, analysis, demand, read_tokens, packed_indices)
