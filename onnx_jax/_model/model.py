"""The callable that `to_jax` returns."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from onnx import ModelProto

from onnx_jax._base.errors import DataDependenceError, InputError, NodeError, suggest_names
from onnx_jax._base.jax_internals import evaluate_eagerly
from onnx_jax._io import buffers, write
from onnx_jax._io.document import Document
from onnx_jax._io.metadata import get_metadata
from onnx_jax._ir.graph import Location
from onnx_jax._model import buckets, state, summary
from onnx_jax._model.calls import get_call_kind, split_key_across_vmap
from onnx_jax._model.outputs import Outputs, convert_output, narrow_to_int32
from onnx_jax._model.program import Program
from onnx_jax._model.runner import BoundExecutor
from onnx_jax._model.saving import prepare_save
from onnx_jax._model.static_data import StaticData
from onnx_jax._model.variant import Rewrite, Variant
from onnx_jax._model.weights import Trainable, conform_weight, copy_array, select_trainable
from onnx_jax._ops.core.context import CallMode
from onnx_jax._passes.transforms.adapters import list_factor_names
from onnx_jax._passes.transforms.range_tracking import Ranges, collect_bounds
from onnx_jax._runtime import Cache

Arrays = Mapping[str, Any]
_UNCHANGED: Any = object()


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """An ONNX model as an immutable JAX function, and a pytree whose leaves are its `params`.

    A random key is a leaf too, and so are the running statistics once they can change. Their gradient is zero, and
    weight decay leaves their values unchanged. An optimizer that adds noise does change them: give it `params` alone,
    as `fit` does.
    """

    __slots__ = ("__weakref__", "_fixed", "_key", "_last_applied", "_packed", "_params", "_ready", "_statistics")

    def __init__(self, fixed: StaticData, params: Arrays, statistics: Arrays, key: jax.Array | None) -> None:
        self._fixed, self._params, self._statistics, self._key = fixed, params, statistics, key
        self._ready: dict[Variant, BoundExecutor] = {}
        self._packed: dict[int, Any] = {}
        self._last_applied: Model | None = None

    @classmethod
    def create(cls, program: Program, arrays: Arrays, trained: Collection[str], like: "Model | None" = None) -> "Model":
        """Return a model whose `params` are the `trained` ones of `arrays`, with the key and the mode of `like`."""
        frozen = {name: array for name, array in arrays.items() if name not in trained}
        model = cls(
            StaticData(program, frozen), {name: arrays[name] for name in arrays if name not in frozen}, {}, None
        )
        return model.replace(rng=like.rng if like else None, training=like.training if like else False)

    @property
    def input_names(self) -> list[str]:
        return list(self._fixed.program.signature.names)

    @property
    def output_names(self) -> list[str]:
        return list(self._fixed.program.graph.outputs)

    @property
    def params(self) -> dict[str, Any]:
        """The trainable weights by ONNX name, in the file's own shapes."""
        return dict(self._params)

    @property
    def frozen(self) -> dict[str, Any]:
        """The other arrays: frozen and quantized weights, running statistics."""
        return {**self._fixed.frozen, **self._decode_statistics()}

    @property
    def training(self) -> bool:
        """Whether BatchNorm and Dropout train, whatever the file says. Set it with `replace(training=True)`."""
        return self._fixed.training

    @property
    def rng(self) -> jax.Array | None:
        """The random key that `replace(rng=...)` or `fit` has set."""
        return None if self._key is None else state.decode_key(self._key, self._fixed.key_kind)

    @property
    def tied(self) -> dict[str, str]:
        """Each matrix that the file stores as the transpose of an embedding table, and that table."""
        return dict(self._fixed.program.tied)

    @property
    def metadata(self) -> dict[str, str]:
        """The file's `metadata_props`, where exporters keep class names and alphabets."""
        return get_metadata(self._fixed.program.document.skeleton)

    @property
    def cache(self) -> Cache:
        """The compiled programs: see `entries`, set `limit`, or `clear()` them."""
        return self._fixed.program.options.cache

    def compile(self, /, *args: Any, **kwargs: Any) -> Self:
        """Compile ahead for direct calls. Each input is given as a shape, or as anything that has a `shape`."""
        program = self._fixed.program
        x64 = jax.config.jax_enable_x64
        with jax.enable_x64(True):
            values = program.signature.bind_placeholders(args, kwargs, x64)
            executor, weights = self._prepare(variant := self._select_variant(values), x64)
            key = jax.random.key(0) if self._key is None and executor.is_random else self.rng
            executor.compile(weights, values, key)
            buckets.record_compiled_shapes(program, variant, values)
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model on inputs given by position or by ONNX name."""
        return self._call(args, kwargs)[0]

    def call_and_update(self, /, *args: Any, **kwargs: Any) -> tuple[Any, "Model"]:
        """Return the outputs, and a copy of the model that has the new running statistics in `frozen`."""
        outputs, statistics, _ = self._call(args, kwargs)
        return outputs, self.replace(frozen=statistics) if statistics else self

    def _call(self, args: Sequence[Any], kwargs: Arrays, ranges: Ranges = ()) -> tuple[Any, Arrays, Arrays]:
        """Return the outputs, the new running statistics, and the observed bounds of the activation `ranges`."""
        program, log = self._fixed.program, self._fixed.log
        ranges = self._fixed.tracked_ranges if log else ranges
        names = program.graph.outputs
        x64 = jax.config.jax_enable_x64
        call = get_call_kind()
        with jax.enable_x64(True):
            values = program.signature.bind(args, kwargs, x64)
            try:
                variant = self._select_variant(values)
                if call is CallMode.DIRECT and not ranges and not log:
                    results = buckets.run_direct_call(self, variant, values, x64)
                else:
                    results = self._execute(variant, values, call, x64, ranges)
            except NodeError as error:
                disagreement = program.signature.describe_size_conflict(values)
                if disagreement is None or isinstance(error, DataDependenceError):
                    raise
                raise InputError(f"{disagreement}, and {error}") from error
            results = self._convert_results(results, names, call, x64)
        statistics = dict(zip(program.get_mode_graph(self.training).statistics, results[len(names) :], strict=False))
        bounds = collect_bounds(ranges, results[len(names) + len(statistics) :], self._fixed.frozen)
        if log:
            log.record_statistics(self._conform_arrays(statistics, x64))
            log.record_bounds(self._fixed.running_bounds, bounds)
        return results[0] if len(names) == 1 else Outputs(results[: len(names)], names), statistics, bounds

    def _call_rewritten(self, rewrite: Rewrite, arguments: Arrays) -> dict[str, Any]:
        """Return the outputs by name for `arguments`, which are the padded inputs and those that `rewrite` adds."""
        program, x64, call = self._fixed.program, jax.config.jax_enable_x64, get_call_kind()
        inputs = {name: value for name, value in arguments.items() if name in program.signature.types}
        if rewrite.graph is None:
            outputs = self(**inputs)
            return dict(zip(self.output_names, outputs if isinstance(outputs, Outputs) else [outputs], strict=True))
        with jax.enable_x64(True):
            values = program.signature.bind((), inputs, x64)
            variant = self._select_variant(values)._replace(rewritten=rewrite.graph)
            results = self._execute(variant, {**arguments, **values}, call, x64)
            names = rewrite.output_names
            return dict(zip(names, self._convert_results(results, names, call, x64), strict=True))

    def _convert_results(self, results: Sequence[Any], names: Sequence[str], call: CallMode, x64: bool) -> list[Any]:
        """Convert `results`, which begin with the outputs `names`, to what the caller gets."""
        results = [convert_output(result, call is CallMode.DIRECT and not x64) for result in results]
        if call is not CallMode.DIRECT and not x64:
            results[: len(names)] = (
                narrow_to_int32(result) if name in self._fixed.program.int32_safe_values else result
                for name, result in zip(names, results, strict=False)
            )
        return results

    def apply(self, params: Arrays, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model with these values for some or all of its `params`."""
        model, last = self.replace(params=params), self._last_applied
        if last is not None and all(last._params[name] is value for name, value in model._params.items()):
            model = last  # its weights are packed already
        results = model(*args, **kwargs)
        if model._ready:
            self._last_applied = model
        return results

    def replace(
        self,
        *,
        params: Arrays | None = None,
        frozen: Arrays | None = None,
        rng: Any = _UNCHANGED,
        training: bool | None = None,
        trainable: Trainable | None = None,
        metadata: Mapping[str, str | None] | None = None,
    ) -> "Model":
        """Return a changed copy, which shares the compiled code.

        Args:
            params: New values for some of `params`.
            frozen: New values for some of `frozen`.
            rng: A random key, or None for none.
            training: Whether BatchNorm and Dropout train.
            trainable: Which weights are `params` from now on, as in `to_jax`. It applies after the new values.
            metadata: Entries of `metadata` to set. None deletes an entry.
        """
        if trainable is not None:
            model = self.replace(params=params, frozen=frozen, rng=rng, training=training, metadata=metadata)
            program = self._fixed.program
            names = select_trainable(
                trainable, program.source, program.classifications, list_factor_names(program.adapters)
            )
            return replace_trainable_set(model, {program.tied.get(name, name) for name in names})
        fixed, statistics, key = self._fixed, self._statistics, self._key
        if metadata is not None:
            fixed = replace(fixed, program=fixed.program.with_metadata(metadata))
        program = fixed.program
        if training is not None and bool(training) != fixed.training:
            fixed = replace(fixed, training=bool(training))
        if frozen is not None or training is not None:
            arrays = self._validate_arrays("frozen", {**fixed.frozen, **statistics}, {} if frozen is None else frozen)
            running = [name for name in program.statistics if name not in self._params]
            # `get_mode_graph` raises if the model cannot run in this mode.
            if program.get_mode_graph(fixed.training).statistics or not arrays.keys().isdisjoint(running):
                arrays = {name: fixed.frozen[name] for name in running if name not in statistics} | arrays
                statistics = {
                    **statistics,
                    **state.encode_statistics({n: arrays[n] for n in running if n in arrays}),
                }
            if arrays:
                rest = {name: array for name, array in {**fixed.frozen, **arrays}.items() if name not in statistics}
                fixed = replace(fixed, frozen=rest)
        same_weights = params is None and frozen is None and fixed is self._fixed
        if rng is not _UNCHANGED:
            fixed = replace(fixed, key_kind=None if rng is None else state.get_key_kind(rng))
            key = None if rng is None else state.encode_key(rng)
        updated = (
            self._params
            if params is None
            else {**self._params, **self._validate_arrays("params", self._params, params)}
        )
        model = type(self)(fixed, updated, statistics, key)
        if same_weights:
            model._ready, model._packed = self._ready, self._packed
        return model

    def to_onnx(self) -> ModelProto:
        """Return the original model with the current weights."""
        return write.to_proto(*self._prepare_save())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_onnx()` to a file. The write is atomic: an interruption leaves the old file intact."""
        write.save_model(*self._prepare_save(), Path(path).expanduser())

    def _prepare_save(self) -> tuple[Document, dict[Location, Any]]:
        weights = self._collect_weights(jax.config.jax_enable_x64)
        if _has_tracer(weights):
            raise InputError("a model cannot be saved inside a JAX transformation: return its weights first")
        with evaluate_eagerly(), jax.enable_x64(True):
            return prepare_save(self._fixed.program, self._params, weights)

    def _decode_statistics(self) -> dict[str, Any]:
        specs = self._fixed.program.specs
        return state.decode_statistics(self._statistics, {name: specs[name][1] for name in self._statistics})

    def _validate_arrays(self, kind: str, current: Arrays, new: Arrays) -> dict[str, Any]:
        if not isinstance(new, Mapping):
            raise InputError(f"{kind} must be a dict from names to arrays, got {type(new).__name__}")
        for name in new.keys() - current.keys():
            if name in self._fixed.program.specs:
                other = "frozen" if kind == "params" else "params"
                raise InputError(f"{name!r} is not in {kind} but in {other}: set it with replace({other}=...)")
            raise InputError(f"there is no {name!r} in {kind}. {suggest_names(str(name), current)}")
        return self._conform_arrays(new, jax.config.jax_enable_x64)

    def _conform_arrays(self, arrays: Arrays, x64: bool) -> dict[str, Any]:
        specs = self._fixed.program.specs
        return {
            name: value
            if isinstance(value, jax.Array) and (value.shape, value.dtype) == specs[name]
            else conform_weight(name, value, specs[name], x64)
            for name, value in arrays.items()
        }

    def _collect_weights(self, x64: bool) -> dict[str, Any]:
        # Tree utilities may have put anything into the leaves.
        weights = {**self.frozen, **self._conform_arrays(self._params, x64)}
        return weights | self._fixed.log.batch_statistics if self._fixed.log else weights

    def _select_variant(self, provided_names: Collection[str]) -> Variant:
        fixed, names = self._fixed, self._fixed.program.signature.names
        applies_dropout = (
            fixed.training or bool(fixed.log and fixed.log.applies_dropout)
        ) and fixed.program.has_dropout
        return Variant(
            fixed.training,
            applies_dropout,
            frozenset(provided_names).difference(names),
            frozenset(names).difference(provided_names),
        )

    def _prepare(self, variant: Variant, x64: bool, ranges: Ranges = ()) -> BoundExecutor:
        if not ranges and (ready := self._ready.get(variant)):
            return ready
        runner, weights = self._fixed.program.get_runner(variant, ranges), self._collect_weights(x64)
        if ranges or variant.overridden or _has_tracer(weights):
            return runner.unpacked_executor, {
                name: array for name, array in weights.items() if name not in variant.overridden
            }
        if not all(map(buffers.is_immutable, (*self._params.values(), *self._statistics.values()))):
            return runner.unpacked_executor, weights  # an in-place edit of a leaf would make the packed copy stale
        return self._ready.setdefault(variant, runner.pack_weights(weights, self._packed))

    def _execute(
        self, variant: Variant, inputs: Arrays, call: CallMode, x64: bool, ranges: Ranges = ()
    ) -> Sequence[Any]:
        executor, weights = self._prepare(variant, x64, ranges)
        values, known = dict(inputs), set()
        if call is CallMode.STAGED:
            # The caller's program is compiled for the values that it closes over, so they may as well be static.
            steering = self._fixed.program.get_runner(variant, ranges).control_inputs
            known = {name for name in steering if _is_concrete_tensor(values[name])}
            values |= {name: np.asarray(values[name]) for name in known}
        key = self._derive_call_key((weights, values), call) if executor.is_random else None
        return executor(weights, values, known, call, key)

    def _derive_call_key(self, arguments: Any, call: CallMode) -> jax.Array | None:
        key, log = self.rng, self._fixed.log
        if key is None and call is CallMode.STAGED:
            return None
        if key is None:
            key = jax.random.key(int.from_bytes(os.urandom(7)))
        with jax.enable_x64(False):
            key = log.derive_key(key) if log else key
            return key if call is CallMode.DIRECT else split_key_across_vmap(key, arguments, is_fresh=self._key is None)

    def tree_flatten_with_keys(self) -> tuple[Sequence[tuple[Any, Any]], StaticData]:
        keys = map(jax.tree_util.GetAttrKey, ("params", "statistics", "rng"))
        return tuple(zip(keys, (self._params, self._statistics, self._key), strict=True)), self._fixed

    @classmethod
    def tree_unflatten(cls, fixed: StaticData, children: Sequence[Any]) -> Self:
        return cls(fixed, *children)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __repr__(self) -> str:
        return summary.format_text(
            self._fixed.program, self._params, [*self._fixed.frozen, *self._statistics], self.training
        )

    def _repr_html_(self) -> str:
        return summary.format_html(
            self._fixed.program, self._params, [*self._fixed.frozen, *self._statistics], self.training
        )


def get_program(model: Model) -> Program:
    if not isinstance(model, Model):
        raise InputError(f"expected a model from to_jax, got {type(model).__name__}")
    return model._fixed.program


def prepare_executor(model: Model, variant: Variant, x64: bool) -> BoundExecutor:
    return model._prepare(variant, x64)


def replace_trainable_set(model: Model, names: Collection[str]) -> Model:
    """Return a copy of `model` whose `params` are the arrays `names`, which may so far have been literals."""
    program, x64 = get_program(model), jax.config.jax_enable_x64
    new = {name: copy_array(value, x64) for name, value in program.literals.items() if name in names}
    if new:
        literals = {name: value for name, value in program.literals.items() if name not in new}
        specs = {**program.specs, **{name: (value.shape, value.dtype) for name, value in new.items()}}
        program = replace(program, literals=literals, specs=specs).with_source(program.source)
    return Model.create(program, model.params | model.frozen | new, names, like=model)


def _has_tracer(arrays: Arrays) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in arrays.values())


def _is_concrete_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)
