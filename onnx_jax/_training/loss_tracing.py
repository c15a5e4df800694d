"""Trace a function of a model and a batch with each model call left out, and split it around those calls.

The first part computes the inputs of all calls. The second computes the result from their outputs. Both see the true
shapes of the batch, and neither contains the model, so they are quick to compile for each shape.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnx_jax._base import dtypes
from onnx_jax._base.jax_internals import get_trace_state
from onnx_jax._model.call_log import CallLog
from onnx_jax._model.model import Arrays, Model, get_program
from onnx_jax._model.outputs import Outputs
from onnx_jax._model.tracking import attach_call_log
from onnx_jax._ops.core.polynomial import evaluate_size, get_symbols
from onnx_jax._training.jaxpr_parts import ExecutableCache, JaxprPart
from onnx_jax._training.submodels import analyze_rows

LANGUAGE_LOSS = "loss"
"""The only output of a call that `causal_lm_loss` has recorded."""


class NotSeparable(Exception):
    """The model calls cannot run apart from the function around them."""


class CallSite(NamedTuple):
    model_index: int
    constant_inputs: Mapping[str, np.ndarray]
    output_types: Mapping[str, jax.ShapeDtypeStruct]


class CallInputs(NamedTuple):
    arrays: Arrays
    label_sources: Arrays
    """Empty unless the call is one of `causal_lm_loss`."""


@jax.tree_util.register_pytree_with_keys_class
class RecordingModel(Model):
    """A model whose calls go to the `CallRecorder` that is its log."""

    __slots__ = ()

    def _call(self, args: Sequence[Any], kwargs: Arrays, ranges: Any = ()) -> tuple[Any, Arrays, Arrays]:
        outputs, names = self._record_call(args, kwargs, {}), get_program(self).graph.outputs
        return outputs[names[0]] if len(names) == 1 else Outputs(map(outputs.get, names), names), {}, {}

    def record_language_loss(self, inputs: Arrays, label_sources: Arrays) -> jax.Array:
        return self._record_call((), inputs, label_sources)[LANGUAGE_LOSS]

    def _record_call(self, args: Sequence[Any], kwargs: Arrays, label_sources: Arrays) -> Arrays:
        assert isinstance(self._fixed.log, _RecordingLog)
        return self._fixed.log.recorder.record_call(self, self._fixed.log.model_index, args, kwargs, label_sources)


class _RecordingLog(CallLog):
    def __init__(self, recorder: "CallRecorder", model_index: int) -> None:
        super().__init__(applies_dropout=False)
        self.recorder, self.model_index = recorder, model_index


class CallRecorder:
    """Lives for one trace. Calls return the next of `outputs`, or zeros if those are None."""

    def __init__(self, outputs: Sequence[Arrays] | None) -> None:
        self._outputs, self._trace_state = outputs, get_trace_state()
        self._models: dict[int, Model] = {}
        self._calls: dict[Any, tuple[Any, Arrays]] = {}
        self.sites: list[CallSite] = []
        self.inputs: list[CallInputs] = []

    def wrap_model(self, model_index: int, model: Model) -> Model:
        self._models[model_index] = model = attach_call_log(model, _RecordingLog(self, model_index))
        return RecordingModel(model._fixed, model._params, model._statistics, model._key)

    def record_call(
        self, model: Model, model_index: int, args: Sequence[Any], kwargs: Arrays, label_sources: Arrays
    ) -> Arrays:
        """Return the outputs of a call by name. A repeated call, as in a loss and its metrics, is recorded once."""
        if get_trace_state() != self._trace_state or not _is_same_function(model, self._models[model_index]):
            raise NotSeparable
        signature, x64 = get_program(model).signature, jax.config.jax_enable_x64
        with jax.enable_x64(True):
            values = signature.bind(args, kwargs, x64)
        provided = dict(zip(signature.names, args, strict=False)) | dict(kwargs)
        # These are converted on the host, since a compiled program would narrow 64-bit results.
        traced = {name: value for name, value in provided.items() if isinstance(value, jax.Array)}
        constants = {name: value for name, value in values.items() if name not in traced}
        if not values.keys() <= {*signature.names} or not all(type(c) is np.ndarray for c in constants.values()):
            raise NotSeparable
        key = model_index, *((name, id(value)) for name, value in (*provided.items(), *label_sources.items()))
        if key not in self._calls:
            types = {LANGUAGE_LOSS: jax.ShapeDtypeStruct((), jnp.result_type(float))}
            site = CallSite(model_index, constants, types if label_sources else _infer_output_types(model, values))
            outputs = self._create_outputs(site)
            self.sites.append(site)
            self.inputs.append(CallInputs(traced, label_sources))
            self._calls[key] = provided, outputs  # holding the inputs keeps their ids unique
        return self._calls[key][1]

    def _create_outputs(self, site: CallSite) -> Arrays:
        if self._outputs is None:
            return jax.tree.map(jnp.zeros_like, dict(site.output_types))
        outputs = self._outputs[len(self.sites)]
        if any(outputs[name].shape != output_type.shape for name, output_type in site.output_types.items()):
            raise NotSeparable  # the function differs between its two traces
        return outputs


def _is_same_function(model: Model, original: Model) -> bool:
    arrays, original_arrays = (jax.tree.leaves((m._params, m._statistics)) for m in (model, original))
    has_same_arrays = [*map(id, arrays)] == [*map(id, original_arrays)]
    return has_same_arrays and model._fixed.frozen is original._fixed.frozen and model.training == original.training


def _infer_output_types(model: Model, inputs: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the types that a call under `jit` gives. The model is traced only if the axis analysis lacks one."""
    program = get_program(model)
    names = program.graph.outputs
    analysis, sizes = analyze_rows(program, inputs)
    values = [analysis.values.get(name) for name in names]
    if all(value and all(get_symbols(size) <= sizes.keys() for size in value.shape) for value in values):
        types = {}
        for name in names:
            value = analysis.values[name]
            dtype = np.dtype(np.float64) if _is_widened(value.dtype, program.compute_dtype) else value.dtype
            if name in program.int32_safe_values and dtype == np.int64:
                dtype = jax.dtypes.canonicalize_dtype(dtype)
            types[name] = jax.ShapeDtypeStruct(tuple(int(evaluate_size(size, sizes)) for size in value.shape), dtype)
    else:
        original = Model(replace(model._fixed, log=None), model._params, model._statistics, None)
        results = jax.eval_shape(lambda: original(**inputs))
        types = dict(zip(names, results if len(names) > 1 else [results], strict=True))
    if not all(isinstance(t, jax.ShapeDtypeStruct) and _is_canonical(t.dtype) for t in types.values()):
        raise NotSeparable
    return types


def _is_widened(dtype: np.dtype, compute_dtype: np.dtype | None) -> bool:
    return compute_dtype is not None and (dtype, compute_dtype) == (np.float32, np.float64)


def _is_canonical(dtype: np.dtype) -> bool:
    return jax.dtypes.canonicalize_dtype(dtype) == dtype


@dataclass(frozen=True)
class LossGradients:
    params: dict[int, Any]
    """By leaf index, for the params that the loss reads outside the model calls."""
    outputs: list[dict[str, Any]]
    """For each call, the cotangents of its used float outputs."""


class SplitFunction:
    """`function(recorder, params, context)` for one signature of `context`, a pytree that holds the batch.

    The function passes its models through `recorder.wrap_model`. Raises NotSeparable if the input of a call depends on
    `params` or on another call.
    """

    def __init__(
        self, function: Callable[[CallRecorder, Any, Any], Any], params: Any, context: Any, cache: ExecutableCache
    ) -> None:
        self.sites: list[CallSite] = []

        def trace_function(params: Any, outputs: Any, context: Any) -> tuple[Any, list[CallInputs]]:
            recorder = CallRecorder(outputs)
            result = function(recorder, params, context)
            self.sites = recorder.sites
            return result, recorder.inputs

        jax.eval_shape(trace_function, params, None, context)  # finds the calls and the types of their outputs
        output_types = [dict(site.output_types) for site in self.sites]
        jaxpr, (result, inputs) = jax.make_jaxpr(trace_function, return_shape=True)(params, output_types, context)
        self._result_tree: Any = jax.tree.structure(result)
        self._inputs_tree: Any = jax.tree.structure(inputs)
        result_count = len(jax.tree.leaves(result))
        self._result_part = JaxprPart(jaxpr, range(result_count))
        self._inputs_part = JaxprPart(jaxpr, range(result_count, len(jaxpr.outvars)))

        self._param_count = len(jax.tree.leaves(params))
        self._output_keys = [(index, name) for index, types in enumerate(output_types) for name in sorted(types)]
        context_start = self._param_count + len(self._output_keys)
        reads_trained_values = any(index < context_start for index in self._inputs_part.input_indices)
        is_narrowed = self._inputs_part.takes_narrowed_arrays or self._result_part.takes_narrowed_arrays
        if not self.sites or len(self.sites) != len(output_types) or reads_trained_values or is_narrowed:
            raise NotSeparable
        self._variable_indices = [index for index in self._result_part.input_indices if index < context_start]
        self._cache = cache
        self._executables: dict[str, Callable[..., list[Any]]] = {}

    def get_used_outputs(self, call_index: int) -> tuple[str, ...]:
        keys = (
            self._output_keys[index - self._param_count]
            for index in self._variable_indices
            if index >= self._param_count
        )
        return tuple(name for index, name in keys if index == call_index)

    def compute_inputs(self, context: Any) -> list[CallInputs]:
        """Return the inputs of each call as NumPy arrays."""
        part, placeholders = self._inputs_part, [None] * (self._param_count + len(self._output_keys))
        operands = part.select_operands([*placeholders, *jax.tree.leaves(context)])
        leaves = part.evaluate(operands) if part.is_trivial else self._run("inputs", part.evaluate, operands)
        calls = self._inputs_tree.unflatten(map(np.asarray, leaves))
        pairs = zip(calls, self.sites, strict=True)
        return [call._replace(arrays={**call.arrays, **site.constant_inputs}) for call, site in pairs]

    def compute_result(self, params: Any, outputs: Sequence[Arrays], context: Any) -> Any:
        operands = self._select_operands(params, outputs, context)
        return self._result_tree.unflatten(self._run("result", self._result_part.evaluate, operands))

    def differentiate_result(
        self, params: Any, outputs: Sequence[Arrays], context: Any, scale: jax.Array
    ) -> tuple[Any, LossGradients]:
        """Return the result, and the gradients of its first leaf multiplied by `scale`."""
        operands = self._select_operands(params, outputs, context)
        is_float = [dtypes.is_trainable(operand.dtype) for operand in operands[: len(self._variable_indices)]]

        def differentiate_part(operands: list[Any]) -> list[Any]:
            *operands, scale = operands

            def compute_loss(variables: dict[int, Any]) -> tuple[jax.Array, list[Any]]:
                leaves = self._result_part.evaluate([variables.get(*pair) for pair in enumerate(operands)])
                return jnp.asarray(leaves[0]), leaves

            variables = dict(itertools.compress(enumerate(operands), is_float))
            loss, vjp, leaves = jax.vjp(compute_loss, variables, has_aux=True)
            return [*leaves, *jax.tree.leaves(vjp(scale.astype(loss.dtype)))]

        leaves, result_count = (
            self._run("gradients", differentiate_part, [*operands, scale]),
            self._result_tree.num_leaves,
        )
        gradients = LossGradients({}, [{} for _ in self.sites])
        for index, gradient in zip(
            itertools.compress(self._variable_indices, is_float), leaves[result_count:], strict=True
        ):
            if index < self._param_count:
                gradients.params[index] = gradient
            else:
                call_index, name = self._output_keys[index - self._param_count]
                gradients.outputs[call_index][name] = gradient
        return self._result_tree.unflatten(leaves[:result_count]), gradients

    def _select_operands(self, params: Any, outputs: Sequence[Arrays], context: Any) -> list[Any]:
        output_leaves = [outputs[index].get(name) for index, name in self._output_keys]
        return self._result_part.select_operands([*jax.tree.leaves(params), *output_leaves, *jax.tree.leaves(context)])

    def _run(self, name: str, function: Callable[[list[Any]], list[Any]], operands: list[Any]) -> list[Any]:
        if name not in self._executables:
            self._executables[name] = self._cache.compile_function(function, [operands])
        return self._executables[name](operands)
