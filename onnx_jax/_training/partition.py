"""Split a model, or a pytree that holds models, into the arrays that a training step changes and the frozen ones."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from onnx_jax._base import dtypes
from onnx_jax._base.errors import InputError, format_names
from onnx_jax._ir.layer import Embedding
from onnx_jax._model.model import Model, get_program
from onnx_jax._model.quantization import find_ranges, get_values
from onnx_jax._model.static_data import compute_digest
from onnx_jax._model.tracking import track_ranges
from onnx_jax._passes.transforms.range_tracking import get_stored_bounds

ByModel = Sequence[Mapping[str, Any]]


class ModelPartition:
    def __init__(self, fn: Any, training: bool | None, *, shares_tables: bool = True) -> None:
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(fn, is_leaf=lambda leaf: isinstance(leaf, Model))
        self.models = [leaf for leaf in self._leaves if isinstance(leaf, Model)]
        self.modes = [model.replace(training=training).training for model in self.models]
        self.applies_dropout = training is not False
        self._shared = _find_shared_tables(self._leaves) if shares_tables else {}
        trainable = (
            _get_trainable_arrays(leaf, self._shared.get(index, ())) for index, leaf in enumerate(self._leaves)
        )
        self.trained = self._structure.unflatten(trainable)
        """The same pytree with each model replaced by its `params`, and None for every leaf that is no float array."""
        self.statistics: list[dict[str, Any]] = []
        """For each model, its running statistics and the running bounds of its static activation ranges."""
        self.frozen: list[dict[str, Any]] = []
        self._ranges = [find_ranges(model, model.params) for model in self.models]
        for model, mode, ranges in zip(self.models, self.modes, self._ranges, strict=True):
            frozen, values = model.frozen, get_values(model)
            names = get_program(model).get_mode_graph(mode).statistics
            if trained := [name for name in names if name not in frozen]:
                raise InputError(f"{format_names(trained)} cannot be both trained and updated as running statistics")
            bounds = {item.key: get_stored_bounds(item, values) for item in ranges}
            self.statistics.append({name: frozen.pop(name) for name in names} | bounds)
            # 64-bit arrays that JAX would narrow as arguments stay inside the model.
            self.frozen.append({name: value for name, value in frozen.items() if isinstance(value, jax.Array)})
        arrays = jax.tree.leaves((self.trained, self.statistics))
        if not jax.tree.leaves(self.trained):
            raise InputError(
                "there is nothing to train: choose weights with trainable=, add some with lora, "
                "or load a quantized model with dequantize=True"
            )
        if any(jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype for array in arrays):
            raise InputError("float64 weights need jax.config.update('jax_enable_x64', True) to train")

    @property
    def uses_float16(self) -> bool:
        in_arrays = any(array.dtype == np.float16 for array in jax.tree.leaves(self.trained))
        return in_arrays or any(get_program(model).uses_float16 for model in self.models)

    def project_constraints(self, trained: Any) -> Any:
        """Return `trained` with each constrained weight projected back, for example onto probabilities."""

        def project_params(old: Any, new: Any) -> Any:
            constraints = get_program(old).constraints if isinstance(old, Model) else {}
            return (
                {name: constraints[name].project(v) if name in constraints else v for name, v in new.items()}
                if constraints
                else new
            )

        return self._structure.unflatten(map(project_params, self._leaves, self._structure.flatten_up_to(trained)))

    def combine(
        self,
        trained: Any,
        frozen: ByModel,
        statistics: ByModel,
        adjust: Callable[[int, Model], Model] = lambda model_index, model: model,
    ) -> Any:
        """Rebuild the pytree from these arrays, in its own dtypes. `adjust` gets each model's index and the model."""
        model_indices = itertools.count()

        def update_leaf(old: Any, new: Any) -> Any:
            if not isinstance(old, Model):
                return old if new is None else new.astype(old.dtype)
            model_index = next(model_indices)
            arrays = {**frozen[model_index], **statistics[model_index]}
            bounds = {item.key: arrays.pop(item.key) for item in self._ranges[model_index]}
            model = old.replace(params=new, frozen=arrays or None)
            return adjust(model_index, track_ranges(model, self._ranges[model_index], bounds))

        parts = self._structure.flatten_up_to(trained)
        for index, tables in self._shared.items():
            parts[index] = parts[index] | {
                name: parts[owner][owner_name] for name, (owner, owner_name) in tables.items()
            }
        return self._structure.unflatten(map(update_leaf, self._leaves, parts))


def _find_shared_tables(leaves: Sequence[Any]) -> dict[int, dict[str, tuple[int, str]]]:
    """Map the leaf index and the name of each table that an encoder and a decoder share to those of its owner."""
    models = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Model)}
    reads_encoder = {index for index, model in models.items() if any("encoder" in name for name in model.input_names)}
    if not reads_encoder or len(models) < 2:
        return {}
    owners: dict[tuple[Any, ...], tuple[int, str]] = {}
    shared: dict[int, dict[str, tuple[int, str]]] = {}
    for index in sorted(models, key=lambda index: index not in reads_encoder):
        program, params = get_program(models[index]), models[index].params
        tables = (node.inputs[0] for node in program.layers.walk_nodes() if isinstance(node.layer, Embedding))
        for name in dict.fromkeys(name for name in tables if name in params and params[name].ndim == 2):
            key = (params[name].shape, compute_digest(params[name]))
            owner, _ = first = (
                owners.setdefault(key, (index, name)) if index in reads_encoder else owners.get(key, (index, name))
            )
            if get_program(models[owner]) != program:  # two loads of one file are two models
                shared.setdefault(index, {})[name] = first
    return shared


def _get_trainable_arrays(leaf: Any, trained_elsewhere: Collection[str]) -> Any:
    if isinstance(leaf, Model):
        return {name: array for name, array in leaf.params.items() if name not in trained_elsewhere}
    return leaf if isinstance(leaf, jax.Array | np.ndarray) and dtypes.is_trainable(leaf.dtype) else None
