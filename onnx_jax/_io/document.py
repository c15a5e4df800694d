"""The original model, retained so that saving changes its weights and nothing else."""

import copy
import hashlib
import math
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from google.protobuf.message import Error as ProtobufError
from onnx import AttributeProto, ModelProto, SparseTensorProto, TensorProto, helper, numpy_helper

from onnx_jax._base import dtypes, limits
from onnx_jax._base.errors import ModelError
from onnx_jax._io import locations, role_record
from onnx_jax._io.external_data import DataFiles, Extent
from onnx_jax._io.inline_data import RawData
from onnx_jax._ir.graph import Constant, ConstantKind, Location

TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
_MIN_DETACHED_ELEMENTS = 1024
_ATTRIBUTE_DTYPES = {
    AttributeProto.FLOAT: np.float32,
    AttributeProto.FLOATS: np.float32,
    AttributeProto.INT: np.int64,
    AttributeProto.INTS: np.int64,
}
_PACKED_BITS: dict[int, int] = {
    TensorProto.INT2: 2,
    TensorProto.UINT2: 2,
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.FLOAT6E2M3: 6,
    TensorProto.FLOAT6E3M2: 6,
}


class Document:
    """A model whose large tensors are stored separately, so that no weight is in memory twice.

    Attributes:
        skeleton: The model without the data of its detached tensors.
        blobs: The data of the detached tensors that have not been released, by location.
        external: The locations of the tensors that were stored as external data.
        detached: The locations of all tensors whose data is not in `skeleton`.
        directory: The directory of the model's file, where its exporter's config may be. It is not pickled.
    """

    directory: Path | None = None

    def __init__(self, model: ModelProto, path: Path | None = None, raw_data: RawData | None = None) -> None:
        """`raw_data` is what was detached from `model` while it was parsed."""
        self.directory = path and path.parent
        self.blobs: dict[Location, bytes | memoryview | Extent] = {}
        self.external: set[Location] = set()
        data_files = DataFiles(path)
        initializers = list(model.graph.initializer)  # a message keeps its identity for as long as it is referenced
        payloads = {id(initializers[index]): payload for index, payload in (raw_data or {}).items()}
        for location, tensor in locations.walk_tensors(model):
            if id(tensor) in payloads:
                self.blobs[location] = payloads[id(tensor)]
            elif tensor.data_location == TensorProto.EXTERNAL:
                self.blobs[location] = data_files.locate_tensor(tensor, _count_bytes(tensor))
                self.external.add(location)
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
            elif tensor.HasField("raw_data") and _count_elements(tensor) >= _MIN_DETACHED_ELEMENTS:
                self.blobs[location] = tensor.raw_data
                tensor.ClearField("raw_data")
        self.detached = frozenset(self.blobs)
        try:
            # Clearing a field frees nothing while its message lives, so the remainder is copied to a new message.
            serialized = model.SerializeToString()
            self.skeleton = ModelProto.FromString(serialized)
        except ProtobufError as error:
            raise ModelError(f"the model is nested too deeply or too large for ONNX's format: {error}") from error
        inline_bytes = sum(len(blob) for location, blob in self.blobs.items() if location not in self.external)
        self._size = len(serialized) + data_files.total_bytes + inline_bytes
        self._check_duplicates()
        sparse_constants = (
            self.get_constant(holder, location)
            for location, holder in locations.walk_holders(self.skeleton)
            if isinstance(holder, SparseTensorProto)
        )
        self.check_size(sparse_constants, sum(map(len, self.blobs.values())))

    def _check_duplicates(self) -> None:
        """Reject constants that share a name but differ: which one a runtime uses can depend on their size."""
        holders: dict[Location, Any] = dict(locations.walk_holders(self.skeleton))
        for location, shadowed in locations.find_duplicates(holders):
            pair = [self.get_constant(holders[key], key) for key in (location, shadowed)]
            self.check_size(pair)
            if not _are_bitwise_equal(pair[0].value, pair[1].value):
                is_initializer = location[-2] == "initializer"
                kind, name = ("initializers", location[-1]) if is_initializer else ("constants", location[-3])
                raise ModelError(f"the model has two {kind} named {name!r}, and they differ: delete one")

    def get_data_paths(self) -> set[Path]:
        """Return the external data files. The set is empty after `release_tensors`."""
        return {blob.file.path for blob in self.blobs.values() if isinstance(blob, Extent)}

    def with_skeleton(self, skeleton: ModelProto) -> Self:
        """Return a document for `skeleton` that shares this one's data for the tensors that still lack `raw_data`."""
        shared = {location for location, tensor in locations.walk_tensors(skeleton) if not tensor.HasField("raw_data")}
        document = object.__new__(type(self))
        vars(document).update(vars(self))
        document.skeleton = skeleton
        document.blobs = {location: blob for location, blob in self.blobs.items() if location in shared}
        document.external, document.detached = self.external & shared, self.detached & shared
        return document

    def compute_digest(self, ignored: Collection[Location]) -> bytes:
        """Return a SHA-256 digest of the model, without the values of the tensors at the locations `ignored`."""
        model = copy.deepcopy(self.skeleton)
        role_record.remove_record(model)
        for location, tensor in locations.walk_tensors(model):
            for field in ("raw_data", *TYPED_FIELDS) if location in ignored else ():
                tensor.ClearField(field)
        digest = hashlib.sha256(model.SerializeToString(deterministic=True) + repr(sorted(self.external)).encode())
        for location in self.blobs:
            digest.update(b"" if location in ignored else self.read_payload(location))
        return digest.digest()

    def check_size(self, constants: Iterable[Constant], other_bytes: int = 0) -> None:
        """Reject `constants`, before decoding them, if with `other_bytes` they are far larger than the files."""
        required_bytes = other_bytes + sum(
            math.prod(constant.shape) * constant.dtype.itemsize for constant in constants
        )
        max_bytes = limits.FREE_CONSTANT_BYTES + limits.MAX_CONSTANT_GROWTH * self._size
        if required_bytes > max_bytes:
            raise ModelError(
                f"the model's sparse and shared tensors need {required_bytes:,} bytes once they are expanded, "
                f"over the limit of {max_bytes:,} for a model of {self._size:,} bytes"
            )

    def release_tensors(self, released: Iterable[Location]) -> None:
        """Drop the tensors at `released`, which the caller supplies when saving, and read the others into memory."""
        for location in released:
            self.blobs.pop(location, None)
        self.blobs = {location: bytes(self.read_payload(location)) for location in self.blobs}

    def read_payload(self, location: Location) -> bytes | memoryview:
        """Return the raw bytes of the detached tensor at `location`."""
        blob = self.blobs[location]
        return blob.read().data if isinstance(blob, Extent) else blob

    def get_constant(
        self,
        holder: TensorProto | SparseTensorProto | AttributeProto,
        location: Location,
        kind: ConstantKind = "attribute",
    ) -> Constant:
        """Return the constant that `holder` stores at `location`. It is decoded on first use."""
        if isinstance(holder, AttributeProto):
            value = _decode_attribute(holder)
            return Constant(value.dtype, value.shape, lambda: value, location, kind)
        tensor = holder if isinstance(holder, TensorProto) else holder.values

        def read_value() -> np.ndarray:
            try:
                value = (
                    self._decode_dense(holder, location) if holder is tensor else self._decode_sparse(holder, location)
                )
            except ModelError:
                raise
            except (ValueError, TypeError, IndexError) as error:
                raise ModelError(f"the data of tensor {tensor.name!r} does not fit its shape: {error}") from error
            value.flags.writeable = False
            return value

        try:
            dtype = dtypes.to_numpy_dtype(tensor.data_type)
            limits.check_tensor(holder.dims, dtype.itemsize)
        except ValueError as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from error
        if any(size < 0 for size in holder.dims):
            raise ModelError(f"tensor {tensor.name!r} has the negative shape {list(holder.dims)}")
        if holder is tensor and (location in self.blobs or location not in self.detached):  # else it was released
            self._check_length(tensor, location, dtype)
        return Constant(dtype, tuple(holder.dims), read_value, location, kind)

    def _check_length(self, tensor: TensorProto, location: Location, dtype: np.dtype) -> None:
        required_bytes = _count_bytes(tensor)
        if location in self.blobs or tensor.HasField("raw_data"):
            length = len(self.blobs.get(location, tensor.raw_data))
            is_valid = length == required_bytes
        else:  # the typed fields vary in width, so only a large mismatch is detectable before decoding
            length = tensor.ByteSize()
            is_valid = 16 * length >= required_bytes
        if not is_valid:
            raise ModelError(
                f"the data of tensor {tensor.name!r} does not fit its shape: "
                f"{dtype}{list(tensor.dims)} takes {required_bytes:,} bytes, and there are {length:,}"
            )

    def _decode_dense(self, tensor: TensorProto, location: Location) -> np.ndarray:
        if tensor.data_type == TensorProto.STRING:  # ONNX's own reader pads each string to the longest
            return np.array([text.decode() for text in tensor.string_data], object).reshape(tensor.dims)
        if location not in self.blobs:
            return numpy_helper.to_array(tensor)
        if tensor.data_type in _PACKED_BITS:
            packed = TensorProto(
                data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(self.read_payload(location))
            )
            return numpy_helper.to_array(packed)
        return np.frombuffer(self.read_payload(location), dtypes.to_numpy_dtype(tensor.data_type)).reshape(tensor.dims)

    def _decode_sparse(self, sparse: SparseTensorProto, location: Location) -> np.ndarray:
        values = self.get_constant(sparse.values, (*location, "values")).value
        indices = self.get_constant(sparse.indices, (*location, "indices")).value
        if values.shape != indices.shape[:1] or indices.dtype.kind != "i" or (indices < 0).any():
            raise ValueError("each value of a sparse tensor needs one non-negative index")
        dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
        dense.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
        return dense


def _are_bitwise_equal(first: np.ndarray, second: np.ndarray) -> bool:
    contents = [array.tolist() if array.dtype == object else array.tobytes() for array in (first, second)]
    return (first.dtype, first.shape, contents[0]) == (second.dtype, second.shape, contents[1])


def _count_elements(tensor: TensorProto) -> int:
    return math.prod(tensor.dims[: limits.MAX_RANK])


def _count_bytes(tensor: TensorProto) -> int:
    itemsize = dtypes.to_numpy_dtype(tensor.data_type).itemsize if tensor.data_type in dtypes.ELEMENT_TYPES else 1
    return -(-_count_elements(tensor) * _PACKED_BITS.get(tensor.data_type, 8 * itemsize) // 8)


def _decode_attribute(attribute: AttributeProto) -> np.ndarray:
    value = helper.get_attribute_value(attribute)
    if attribute.type in _ATTRIBUTE_DTYPES:
        return np.array(value, _ATTRIBUTE_DTYPES[attribute.type])
    if attribute.type not in (AttributeProto.STRING, AttributeProto.STRINGS):
        raise ModelError(f"attribute {attribute.name!r} should hold a constant, but has no tensor, number or string")
    return np.array(value.decode() if isinstance(value, bytes) else [text.decode() for text in value], object)
