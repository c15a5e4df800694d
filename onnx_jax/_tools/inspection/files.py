"""The command's files other than the model: input and output arrays, and custom operators."""

import os
import runpy
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_jax._base import dtypes
from onnx_jax._base.errors import InputError
from onnx_jax._io.document import Document
from onnx_jax._io.read import read_model
from onnx_jax._ir.operator import Operator


def read_inputs(arguments: Iterable[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Load `arguments`: NAME=FILE.npy, FILE.npz with named arrays, or FILE.npy for the next of `names`."""
    named: dict[str, np.ndarray] = {}
    positional = []
    for argument in arguments:
        name, path = _split_argument(argument)
        content = _load_arrays(path)
        if isinstance(content, dict):
            arrays = content
        elif name:
            arrays = {name: content}
        else:
            positional.append(content)
            continue
        for key in named.keys() & arrays.keys():
            raise InputError(f"input {key!r} is passed twice")
        named |= arrays
    remaining = [name for name in names if name not in named]
    if len(positional) > len(remaining):
        raise InputError(f"{len(positional)} arrays have no name, but only {len(remaining)} inputs remain for them")
    return named | dict(zip(remaining, positional, strict=False))


def _split_argument(argument: str) -> tuple[str, str]:
    """Split `[NAME=]FILE` into the input name, which may be empty, and the path."""
    name, _, path = argument.partition("=")
    return (name, path) if path and not os.path.isfile(argument) else ("", argument)


def _load_arrays(path: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or "it is not a complete .npy or .npz file of numbers or text"
        raise InputError(f"cannot read {path!r}: {cause}") from error


def flatten_outputs(values: Mapping[Any, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays in `values` by name, with the items of sequences and maps as NAME/KEY."""
    for name, value in values.items():
        if isinstance(value, list | dict):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            yield from ((f"{name}/{key}", array) for key, array in flatten_outputs(items))
        elif value is not None:
            yield str(name), value


def check_output_path(output: str, model: str, inputs: Iterable[str], operator_files: Iterable[str]) -> None:
    """Raise `InputError` if `output` is a file that the command reads, by any path, symlink or hard link."""
    if not os.path.isfile(output):
        return
    # A pipe can be read only once, and has no directory to hold external data.
    if Path(os.path.expanduser(model)).is_fifo():
        model_paths, data_paths = [], set[Path]()
    else:
        proto, model_path, _ = read_model(model)
        model_paths, data_paths = [str(model_path)], Document(proto, model_path).get_data_paths()
    sources = {
        "the model": model_paths,
        "the model's external data": [str(path) for path in data_paths],
        "the input file": [_split_argument(argument)[1] for argument in inputs],
        "the operator file": list(operator_files),
    }
    for description, paths in sources.items():
        for path in paths:
            if os.path.exists(path) and os.path.samefile(path, output):
                raise InputError(f"--output {output!r} would overwrite {description} {path!r}")


def write_outputs(path: str, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    """Write `arrays` to an .npz file that loads without pickle.

    `np.savez` would mistake an output named "file" for its own parameter.
    """
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays:
                # The name comes from the model, and must not cause path traversal when the archive is extracted.
                member = name.replace("\\", "_").replace("\0", "_").replace("../", "__/").lstrip("/")
                while f"{member}.npy" in archive.NameToInfo:
                    member += "_"
                with archive.open(f"{member}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, _to_npy_dtype(array), allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot write {path!r}: {error.strerror}") from error


def _to_npy_dtype(array: np.ndarray) -> np.ndarray:
    """Return `array` in a dtype that the .npy format can store without pickle."""
    if dtypes.is_string(array.dtype):
        return array.astype(str)
    if array.dtype.isbuiltin == 1:
        return array
    return array.astype(np.float32 if dtypes.is_float(array.dtype) else np.int8)


def read_operators(path: str) -> list[Operator]:
    """Run the Python file at `path`, and return the custom operators at its top level."""
    if not Path(path).is_file():
        raise InputError(f"cannot read {path!r}: there is no such file")
    operators = [value for value in runpy.run_path(path).values() if isinstance(value, Operator)]
    if not operators:
        raise InputError(f"{path!r} defines no operator with onnx_jax.custom_op")
    return operators
