"""Prepare a model's file for writing, so that it loads again with the weights that the model had."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnx_jax._analysis.layers import Specs
from onnx_jax._base import dtypes
from onnx_jax._frontend import copies
from onnx_jax._io import editing, locations
from onnx_jax._io.document import Document
from onnx_jax._io.role_record import RecordedRole, compute_checksum, read_record, write_record
from onnx_jax._ir.graph import Location
from onnx_jax._model.program import Program
from onnx_jax._passes.transforms.adapters import write_unmerged_adapters
from onnx_jax._passes.transforms.fake_quantization import requantize_on_host

Values = dict[Location, Any]


def prepare_save(program: Program, trained: Collection[str], weights: Mapping[str, Any]) -> tuple[Document, Values]:
    """Return the document to write and its values by location. If no weight has changed, that is the loaded file.

    Args:
        program: The program that is saved.
        trained: The names of its `params`.
        weights: The values of its `params` and `frozen`.
    """
    document, values = _merge_weights(program, weights)
    model = document.skeleton
    if roles := _collect_roles(program, trained, values):
        write_record(model, roles)
    copies.remove_copies(model, _extract_changed_copies(document, values))
    _redirect_sole_copies(program, values)
    return document.with_skeleton(model), values


def _find_widened_specs(program: Program) -> Specs:
    """Return the file's specs of the arrays that `compute_dtype="float64"` has widened."""
    owners = {name: adapter.weight.name for adapter in program.adapters for name in (adapter.down, adapter.up)}
    stored = {name: program.source.constants[owners.get(name, name)].dtype for name in program.specs}
    wide = (name for name, (_, dtype) in program.specs.items() if dtype == np.float64 != stored[name])
    return {name: (program.specs[name][0], np.dtype(np.float32)) for name in wide}


def _merge_weights(program: Program, weights: Mapping[str, Any]) -> tuple[Document, Values]:
    """Return a copy of the document and its values, with adapters merged, weights requantized and pinned inputs set."""
    values, widened_specs = {**program.literals, **weights}, _find_widened_specs(program)
    values |= {
        name: constraint.project(values[name])
        for name, constraint in program.constraints.items()
        if constraint.is_binding
    }
    floats = {quantization.name: np.asarray(values[quantization.name]) for quantization in program.quantizations}
    for adapter in (adapter for adapter in program.adapters if adapter.merges):
        name, target = adapter.weight.name, floats if adapter.quantization else values
        if adapter.quantization and name not in floats:
            floats[name] = adapter.quantization.dequantize(values)
        target[name] = adapter.merge_into(*map(np.asarray, (target[name], values[adapter.down], values[adapter.up])))
    values |= requantize_on_host(program.requantized_quantizations, floats, values)
    values |= {name: np.asarray(values[name], dtype) for name, (_, dtype) in widened_specs.items()}
    values |= {
        transposed: np.asarray(values[name]).T for transposed, name in (*program.tied.items(), *program.mirrors.items())
    }
    skeleton = copy.deepcopy(program.document.skeleton)
    unmerged = [adapter for adapter in program.adapters if not adapter.merges]
    if unmerged or program.pinned:
        write_unmerged_adapters(skeleton, program.layers, {**program.specs, **widened_specs}, unmerged, values)
        editing.set_defaults(skeleton, program.pinned)
    document = program.document.with_skeleton(skeleton)
    return document, {location: values[name] for name, location in program.locations.items()}


def _collect_roles(program: Program, trained: Collection[str], values: Values) -> dict[str, RecordedRole]:
    """Return the roles to record, or none if no value has changed or loading would infer them all."""
    source, roles, changed = program.source, {}, set()
    for name, classification in program.classifications.items():
        constant = source.constants.get(name)
        if constant is None or not (
            classification.role.is_learned or dtypes.is_trainable(constant.dtype) or classification.checksum
        ):
            continue
        value = values.get(constant.location, program.literals.get(name))
        if value is None:
            continue
        roles[name] = RecordedRole(
            classification.role.is_learned or name in trained, compute_checksum(np.asarray(value))
        )
        original = classification.checksum
        if original is None and constant.location not in program.document.detached and name not in program.copies:
            original = compute_checksum(constant.value)
        if original not in (None, roles[name].checksum):
            changed.add(name)
    if not changed or _are_inferable(program, roles, values):
        return {}
    if source.is_cut:  # roles that were inferred from a part need not hold for the whole graph
        roles = {name: role for name, role in roles.items() if name in changed or name in trained}
    for name, value in program.pinned.items():
        if isinstance(value, np.ndarray) and dtypes.is_trainable(value.dtype):
            roles[name] = RecordedRole(False, compute_checksum(value))
    previous = read_record(program.document.skeleton)
    return {name: role for name, role in previous.items() if name in source.constants} | roles


def _are_inferable(program: Program, roles: Mapping[str, RecordedRole], values: Values) -> bool:
    """Return whether the saved file gets `roles` without a record, which would add to the size of a small file."""
    source = program.source
    if source.is_cut or program.pinned or program.copies or read_record(program.document.skeleton):
        return False
    inferred = source.infer_roles({name: values[key] for name, key in program.locations.items() if key in values})
    return all(inferred[name].role.is_learned == role.is_learned for name, role in roles.items() if name in inferred)


def _extract_changed_copies(document: Document, values: Values) -> dict[str, np.ndarray]:
    """Remove the inserted copies from `values`, and return those that differ from their source initializer."""
    graph, changed = document.skeleton.graph, {}
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for name, source_name in copies.find_inserted_copies(graph).items():
        if (value := values.pop(("node", name), None)) is not None:
            location = locations.locate_initializer((), source_name)
            source = values.get(location)
            source = document.get_constant(initializers[source_name], location).value if source is None else source
            if np.asarray(value).tobytes() != np.asarray(source).tobytes():
                changed[name] = np.asarray(value)
    return changed


def _redirect_sole_copies(program: Program, values: Values) -> None:
    """Store a copy in its source initializer if nothing else reads that, so that each save does not add another."""
    for name, source_name in program.source.sole_copies.items():
        if ("node", name) in values:
            values[locations.locate_initializer((), source_name)] = values.pop(("node", name))
