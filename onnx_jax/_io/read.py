"""Parse a model from a path, a directory, an `hf://` address, bytes, an open file or a ModelProto."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import onnx
from onnx import ModelProto

from onnx_jax._base.errors import ModelError
from onnx_jax._io.inline_data import RawData, parse_with_detached_data
from onnx_jax._io.resolve import HubFile, is_hub_address, resolve_local_path

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | ModelProto

_HEADER_BYTES = 256
_MIN_LARGE_FILE_BYTES = 2**22
_EXPORT_HINT = "export the model to ONNX first"
_OTHER_FORMATS = {
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "it is a web page; download the raw file instead",
    rb"PK\x03\x04": f"it is a zip archive, such as a PyTorch checkpoint; {_EXPORT_HINT}",
    rb"\x80[\x02-\x05]": f"it is a pickle, such as a PyTorch checkpoint; {_EXPORT_HINT}",
    rb"\x1f\x8b\x08": "it is compressed with gzip; decompress it first",
    rb"\x89HDF": f"it is an HDF5 file, such as a Keras model; {_EXPORT_HINT}",
    rb"GGUF": f"it is a GGUF file; {_EXPORT_HINT}",
    rb'(?s).{4}\0{4}\{"': f"it is a safetensors file, which holds no graph; {_EXPORT_HINT}",
    rb"(?s).{4}TFL3": f"it is a TensorFlow Lite model; {_EXPORT_HINT}",
    rb"(?s).{4}ORTM": "it is in onnxruntime's .ort format; use the .onnx file that it was converted from",
}


def read_model(source: Source) -> tuple[ModelProto, Path | None, RawData]:
    """Return the arguments of `Document` for `source`. The model is a private, mutable copy."""
    path, raw_data = None, RawData()
    if isinstance(source, ModelProto):
        model = ModelProto()
        model.CopyFrom(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        model = _parse_model(bytes(source), None)
    elif is_hub_address(source):
        hub_file = HubFile(str(source))
        path = hub_file.path
        model, raw_data = _parse_file(path)
        hub_file.download_external_data(model)
    elif isinstance(source, str | os.PathLike):
        path = resolve_local_path(source)
        model, raw_data = _parse_file(path)
    elif hasattr(source, "read"):
        path = _get_file_path(source)
        try:
            content = source.read()
        except (OSError, ValueError) as error:
            raise ModelError(
                f"cannot read {_describe_source(path)}: {error}. Pass a file opened with mode 'rb'"
            ) from error
        model = _parse_model(content.encode() if isinstance(content, str) else content, path)
    else:
        raise ModelError(f"expected a path, bytes, an open file or a ModelProto, got {type(source).__name__}")
    if not model.HasField("graph"):
        raise ModelError(f"{_describe_source(path)} is not an ONNX model: it is empty or holds no graph")
    return model, path, raw_data


def get_file_format(path: Path | None) -> str:
    """Return the serialization format that ONNX assigns to the suffix of `path`."""
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix if path else "") or "protobuf"


def _describe_source(path: Path | None) -> str:
    return repr(str(path)) if path else "the data"


def _get_file_path(file: Any) -> Path | None:
    """Return the path of the open `file`, or None if its name is not one, as for an archive member or a pipe."""
    with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):
        if os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
            return Path(os.fsdecode(file.name)).absolute()
    return None


def _parse_file(path: Path) -> tuple[ModelProto, RawData]:
    try:
        with path.open("rb") as file:
            header = file.peek(_HEADER_BYTES)[:_HEADER_BYTES]
            _reject_other_formats(header, path)  # before a checkpoint of many gigabytes is read
            size = os.fstat(file.fileno()).st_size
            if size > onnx.checker.MAXIMUM_PROTOBUF:
                raise ModelError(
                    f"{_describe_source(path)} is not an ONNX model, which ends at 2 GB without its data files"
                )
            if size < _MIN_LARGE_FILE_BYTES or get_file_format(path) != "protobuf":
                return _parse_model(file.read(), path), {}
            with _wrap_parse_errors(path):
                return parse_with_detached_data(file, size)
    except ModelError:
        raise
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {_describe_source(path)}: {getattr(error, 'strerror', error)}") from error


def _reject_other_formats(header: bytes, path: Path | None) -> None:
    for magic, cause in _OTHER_FORMATS.items():
        # A model starts with its IR version and continues with free text, which may match any magic number.
        if re.match(magic, header) and not re.match(rb"\x08[\x01-\x7f]\x12", header):
            raise ModelError(f"{_describe_source(path)} is not an ONNX model: {cause}")


def _parse_model(content: bytes, path: Path | None) -> ModelProto:
    _reject_other_formats(content[:_HEADER_BYTES], path)
    with _wrap_parse_errors(path):
        return onnx.load_model_from_string(content, get_file_format(path))


@contextlib.contextmanager
def _wrap_parse_errors(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # each of ONNX's four parsers has its own exception type
        cause = "it is cut short, damaged, nested too deeply or in another format"
        raise ModelError(f"{_describe_source(path)} is not an ONNX model: {cause}") from error
