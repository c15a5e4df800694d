"""Run a step or an evaluation as several programs: those of the model belong to a bucket, and the loss's to a shape.

Where this is not possible or not worthwhile, the methods return None, and `executor.py` compiles one whole program.
"""

import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnx_jax._model.model import Arrays, get_program
from onnx_jax._training.activation_cache import ActivationCache
from onnx_jax._training.batches import format_shapes, get_signature
from onnx_jax._training.call_runner import CallRunner, PlannedCall, Weights
from onnx_jax._training.finiteness import search_loss_scale
from onnx_jax._training.jaxpr_parts import ExecutableCache
from onnx_jax._training.language_calls import LanguageCall, LanguageHead
from onnx_jax._training.loss_tracing import CallRecorder, SplitFunction
from onnx_jax._training.optimizer import has_evaluation_params
from onnx_jax._training.partition import ByModel
from onnx_jax._training.step import Accumulator, Metrics, State, StepFunctions, derive_batch_key
from onnx_jax._training.submodels import draws_random_numbers

_MAX_USES_WITHOUT_SAVING = 128
"""A shape that recurs this often gets a whole program, whose compilation the lower overhead then repays."""

_logger = logging.getLogger("onnx_jax")


@dataclass
class _Route:
    """How the batches of one signature run."""

    split_function: SplitFunction | None
    """None for a whole program."""
    use_count: int = 0
    """The number of batches for which splitting has saved no work."""


class DataHints(NamedTuple):
    has_varied_training_shapes: bool
    """Whether the batches are expected to differ in shape."""
    has_varied_evaluation_shapes: bool
    repeats_examples: bool
    """Whether the run may see an example again, so that activations are worth caching."""
    batch_count: int | None
    """The number of training batches in the whole run, if it is known."""


class SplitExecutor:
    """`needs_batches(state)` tells whether the optimizer calls the loss, and so needs a whole program."""

    def __init__(
        self,
        functions: StepFunctions,
        frozen: ByModel,
        hints: DataHints,
        needs_batches: Callable[[State], bool],
        is_enabled: bool,
    ) -> None:
        self._functions, self._frozen, self._hints, self._needs_batches = functions, frozen, hints, needs_batches
        self._runner = CallRunner(functions.parts, ActivationCache() if hints.repeats_examples else None)
        self._get_head = functools.cache(functools.partial(LanguageHead, self._runner))
        self._get_evaluation_weights = jax.jit(functions.get_weights)
        self._executables = ExecutableCache()
        self._routes: dict[bool, dict[Hashable, _Route]] = {True: {}, False: {}}
        """For training and for evaluation, by signature."""
        self._is_supported = {} if is_enabled else {True: False, False: False}

    def splits_step(self, state: State, batch: Any) -> bool:
        return self._get_route(state, batch, is_training=True).split_function is not None

    def was_promoted(self, batch: Any) -> bool:
        """Return whether a batch of this signature has run in a bucket before it got a whole program."""
        routes = (routes.get(get_signature(batch)) for routes in self._routes.values())
        return any(route and route.use_count for route in routes)

    def record_batch_index(self, batch_index: int) -> None:
        """Record the index in the whole run of the next training batch."""
        if (batch_count := self._hints.batch_count) is not None:
            self._runner.remaining_batch_count = max(batch_count - batch_index - 1, 0)

    def record_epoch_end(self) -> None:
        if self._runner.cache:
            self._runner.cache.record_epoch_end()

    def compute_gradients(self, state: State, batch: Any, batch_index: int) -> tuple[Accumulator, Metrics] | None:
        route, weights = self._get_route(state, batch, is_training=True), Weights(state.params, self._frozen)
        function, context = route.split_function, self._create_context(state, batch, batch_index)
        if function is None or (passes := self._run_calls(route, context, weights, is_training=True)) is None:
            return None
        outputs, backward_functions = zip(*passes, strict=True)
        result: Any = None
        others: list[Any] = []

        def compute_scaled_gradients(scale: jax.Array) -> Any:
            nonlocal result, others
            result, loss_gradients = function.differentiate_result(state.params, outputs, context, scale)
            pairs = zip(backward_functions, loss_gradients.outputs, strict=True)
            terms = [term for run_backward, cotangents in pairs if cotangents for term in run_backward(cotangents)]
            first, *others = terms or [jax.tree.map(jnp.zeros_like, state.params)]
            return _add_gradients(first, others, loss_gradients.params) if others or loss_gradients.params else first

        if self._functions.parts.uses_float16:
            gradients, scale = search_loss_scale(
                lambda scale: _divide_tree(compute_scaled_gradients(scale), scale), state.params, state.scale
            )
        else:
            gradients, scale = compute_scaled_gradients(state.scale), state.scale
        loss, auxiliary = result
        # The caller dispatches its use of `gradients` before it calls again.
        self._runner.spare_gradients[:] = [gradients, *others][: len(outputs)]
        # The update donates `state`, so no other argument may share its buffers.
        return Accumulator(loss, gradients, np.int32(1), state.statistics, np.asarray(scale)), auxiliary  # type: ignore[arg-type]

    def evaluate_batch(self, state: State, batch: Any) -> tuple[Metrics, Any] | None:
        route, context = self._get_route(state, batch, is_training=False), self._create_context(state, batch, 0)
        if (function := route.split_function) is None:
            return None
        params = self._get_evaluation_weights(state)[0] if has_evaluation_params(state.optimizer) else state.params
        outputs = self._run_calls(route, context, Weights(params, self._frozen), is_training=False)
        return None if outputs is None else function.compute_result(params, outputs, context)

    def _create_context(self, state: State, batch: Any, batch_index: int) -> Any:
        return self._frozen, state.key, state.step, np.int32(batch_index), batch

    def _run_calls(self, route: _Route, context: Any, weights: Weights, is_training: bool) -> list[Any] | None:
        """Return the result of `run_forward` or of `run_inference` for each call, or None for the whole program."""
        assert route.split_function
        try:
            calls = self._plan_calls(route.split_function, context, is_training)
            if is_training:
                results: list[Any] = [call.run_forward(weights) if call else ({}, None) for call in calls]
            else:
                results = [call.run_inference(weights) if call else {} for call in calls]
        except Exception:  # the whole program reports an error for the true shapes, if they cause one
            _logger.debug("a model call cannot run in a bucket", exc_info=True)
            route.split_function = None
            return None
        route.use_count += not _saves_work(calls)
        if route.use_count >= _MAX_USES_WITHOUT_SAVING:
            route.split_function = None
        return results

    def _plan_calls(
        self, function: SplitFunction, context: Any, is_training: bool
    ) -> Sequence[PlannedCall | LanguageCall | None]:
        """Return None for a call whose outputs are not used."""
        calls: list[PlannedCall | LanguageCall | None] = []
        for index, (site, inputs) in enumerate(zip(function.sites, function.compute_inputs(context), strict=True)):
            if not (used_outputs := function.get_used_outputs(index)):
                calls.append(None)
            elif inputs.label_sources:
                calls.append(self._get_head(site.model_index).plan_call(inputs, is_training))
            else:
                calls.append(self._runner.plan_call(site.model_index, inputs.arrays, used_outputs, is_training))
        return calls

    def _get_route(self, state: State, batch: Any, is_training: bool) -> _Route:
        routes, signature = self._routes[is_training], get_signature(batch)
        if signature not in routes:
            hints = self._hints
            is_varied = hints.has_varied_training_shapes if is_training else hints.has_varied_evaluation_shapes
            saves_compiling = bool(routes) or is_varied
            routes[signature] = _Route(self._select_function(state, batch, is_training, saves_compiling))
        return routes[signature]

    def _select_function(
        self, state: State, batch: Any, is_training: bool, saves_compiling: bool
    ) -> SplitFunction | None:
        """Return the split function for the signature of `batch`, if there is one and it saves compiling or work."""
        is_candidate = saves_compiling or any(map(self._may_save_work, range(len(self._functions.parts.models))))
        if not (is_candidate and self._supports_splitting(state, is_training)):
            return None
        context = self._create_context(state, batch, 0)
        try:
            function = self._trace_function(state, context, is_training)
            pairs = zip(function.sites, function.compute_inputs(context), strict=True)
            if not (saves_compiling or any(self._may_save_work(site.model_index, call.arrays) for site, call in pairs)):
                return None
            calls = self._plan_calls(function, context, is_training)
        except Exception:  # if the user's function is at fault, tracing the whole program raises the error again
            _logger.debug("the model calls for %s stay inside the loss", format_shapes(batch), exc_info=True)
            return None
        is_worthwhile = saves_compiling or _saves_work(calls)
        return function if is_worthwhile and not (is_training and self._needs_batches(state)) else None

    def _may_save_work(self, model_index: int, inputs: Arrays | None = None) -> bool:
        """Return whether a call may skip tokens or a frozen prefix, which only a slower proof can decide."""
        model = self._runner.get_model(model_index)
        program = get_program(model)
        has_padding = program.mask_input and (inputs is None or not np.all(inputs.get(program.mask_input, True)))
        has_frozen_matrix = not program.decoder and any(array.ndim > 1 for array in model.frozen.values())
        return bool(has_padding or (self._runner.cache and has_frozen_matrix))

    def _supports_splitting(self, state: State, is_training: bool) -> bool:
        """Running statistics and random draws depend on the shape."""
        if is_training not in self._is_supported:
            parts = self._functions.parts
            models = (model.replace(training=mode) for model, mode in zip(parts.models, parts.modes, strict=True))
            self._is_supported[is_training] = not (
                any(state.statistics)
                or any(
                    draws_random_numbers(model, is_training and parts.applies_dropout)
                    for model in (*models, *parts.models)
                )
            )
        return self._is_supported[is_training]

    def _trace_function(self, state: State, context: Any, is_training: bool) -> SplitFunction:
        functions, statistics = self._functions, state.statistics

        def compute_result(recorder: CallRecorder, params: Any, context: Any) -> Any:
            frozen, key, step, batch_index, batch = context
            if not is_training:
                fn = functions.create_inference_model(params, frozen, statistics, key, recorder.wrap_model)
                return functions.evaluate_model(fn, batch)
            batch_key = derive_batch_key(key, step, batch_index)
            fn = functions.create_training_model(params, frozen, statistics, batch_key, recorder.wrap_model)
            return functions.compute_loss(fn, batch)

        return SplitFunction(compute_result, state.params, context, self._executables)


def _saves_work(calls: Sequence[PlannedCall | LanguageCall | None]) -> bool:
    return any(call and call.saves_work for call in calls)


@functools.partial(jax.jit, donate_argnums=0)
def _add_gradients(first: Any, others: list[Any], by_leaf_index: dict[int, Any]) -> Any:
    leaves = jax.tree.leaves(jax.tree.map(lambda leaf, *terms: sum(terms, leaf), first, *others))
    totals = [leaf + by_leaf_index.get(index, 0) for index, leaf in enumerate(leaves)]
    return jax.tree.unflatten(jax.tree.structure(first), totals)


@functools.partial(jax.jit, donate_argnums=0)
def _divide_tree(tree: Any, divisor: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: leaf / divisor.astype(leaf.dtype), tree)
