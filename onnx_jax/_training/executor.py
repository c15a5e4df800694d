"""Compile the step functions once per batch signature, unless `split_executor.py` runs the batch in a bucket."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from onnx_jax._base.errors import DataDependenceError
from onnx_jax._training.batches import emit_warning, format_shapes, get_signature
from onnx_jax._training.call_programs import compile_in_background
from onnx_jax._training.multi_step import stack_batches
from onnx_jax._training.placement import Placement
from onnx_jax._training.split_executor import DataHints, SplitExecutor
from onnx_jax._training.step import (
    Accumulator,
    BatchesRequired,
    Metrics,
    State,
    StepFunctions,
    StepOutput,
    add_accumulators,
)

_SHAPE_COUNT_FOR_WARNING = 4

Launch = Callable[[], tuple[State, StepOutput]]
"""Dispatches compiled steps and donates their state. Compiling comes before it, and so can be interrupted."""


class StepExecutor:
    def __init__(
        self, functions: StepFunctions, placement: Placement, seed: int, hints: DataHints, is_accumulating: bool
    ) -> None:
        self.functions, self.placement = functions, placement
        parts = functions.parts
        key = jax.random.key_data(jax.random.key(seed))
        self._initial_values = parts.trained, parts.statistics, key
        self._frozen = placement.place_weights(parts.frozen)
        self.split_executor = SplitExecutor(
            functions, self._frozen, hints, self._needs_batches, is_enabled=not placement.uses_mesh
        )
        self.is_accumulating = is_accumulating
        self._state_shardings: Any = None
        self._executables: dict[Callable[..., Any], dict[Hashable, Any]] = {}
        self._data_dependent_functions: set[Callable[..., Any]] = set()
        self._evaluates_loss: bool | None = None

    def create_state(self) -> State:
        values = self.placement.place_weights(self._initial_values)
        create_state = self.functions.create_state
        self._state_shardings = self.placement.get_shardings(jax.eval_shape(create_state, *values))
        return jax.jit(create_state, out_shardings=self._state_shardings)(*values)

    def supports_multi_step(self, state: State, batch: Any) -> bool:
        """Return whether several steps should share an execution, which pays on a single CPU device."""
        is_single_cpu = not self._state_shardings and next(iter(state.step.devices())).platform == "cpu"
        return is_single_cpu and not (self._data_dependent_functions or self.split_executor.splits_step(state, batch))

    def prepare_steps(self, state: State, batches: Sequence[Any]) -> Launch | None:
        """Prepare one step for each of `batches`. Return None if the model's shapes depend on data."""
        arguments = (state, self._frozen, stack_batches(batches), np.int32(len(batches)))
        if executable := self._try_compile(self.functions.run_steps, arguments, batches[0], donate=True):
            return functools.partial(executable, *arguments)
        self._data_dependent_functions.add(self.functions.run_step)
        return None

    def prepare_step(self, state: State, batches: Sequence[Any]) -> Launch:
        """Prepare one step on the mean gradient of `batches`."""
        functions, shardings = self.functions, (self._state_shardings, None)
        if not self.is_accumulating:
            if split_result := self.split_executor.compute_gradients(state, batches[0], 0):
                return self._prepare_update(state, split_result[0]._replace(batch_count=None), [split_result[1]], [])
            arguments = (state, self._frozen, self.placement.place_batch(batches[0]))
            if executable := self._try_compile(functions.run_step, arguments, batches[0], shardings, donate=True):
                return functools.partial(executable, *arguments)
        loss_batches = [self.placement.place_batch(batch) for batch in batches] if self._needs_batches(state) else []
        total, auxiliary = self._accumulate_gradients(state, batches)
        total = total if self.is_accumulating else total._replace(batch_count=None)
        return self._prepare_update(state, total, auxiliary, loss_batches)

    def _needs_batches(self, state: State) -> bool:
        """Return whether the optimizer calls the loss. If not, the update compiles while the model is traced."""
        if self._evaluates_loss is None:
            try:
                self._compile_update(state, _describe_accumulator(state, self.is_accumulating), [], in_background=True)
            except BatchesRequired:
                self._evaluates_loss = True
            else:
                self._evaluates_loss = False
        return self._evaluates_loss

    def _prepare_update(self, state: State, total: Accumulator, auxiliary: list[Metrics], loss_batches: Any) -> Launch:
        apply_gradients = self._compile_update(state, total, loss_batches)

        def launch_step() -> tuple[State, StepOutput]:
            new_state, output = apply_gradients(state, total, self._frozen, loss_batches)
            return new_state, output._replace(auxiliary=auxiliary)

        return launch_step

    def _compile_update(self, state: State, total: Accumulator, batches: Any, in_background: bool = False) -> Any:
        arguments, shardings = (state, total, self._frozen, batches), (self._state_shardings, None)
        return self._compile(self.functions.apply_gradients, arguments, batches, shardings, True, in_background)

    def _accumulate_gradients(self, state: State, batches: Sequence[Any]) -> tuple[Accumulator, list[Metrics]]:
        create_accumulator, accumulate_batch = self.functions.create_accumulator, self.functions.accumulate_batch
        shardings = None
        if self._state_shardings:
            shardings = self.placement.get_shardings(jax.eval_shape(create_accumulator, state))
        total = self._compile(create_accumulator, (state,), None, shardings)(state)
        auxiliary_by_batch = []
        for batch_index, batch in enumerate(batches):
            scaled_state = state._replace(scale=total.scale)
            if split_result := self.split_executor.compute_gradients(scaled_state, batch, batch_index):
                result = add_accumulators(total, split_result[0]), split_result[1]
            else:
                arguments = (total, state, self._frozen, self.placement.place_batch(batch))
                executable = self._try_compile(accumulate_batch, arguments, batch, (shardings, None), donate=True)
                result = (executable or accumulate_batch)(*arguments)
            total, auxiliary = jax.block_until_ready(result)  # keeps the activations of only one batch in memory
            auxiliary_by_batch.append(auxiliary)
        return total, auxiliary_by_batch

    def evaluate_batch(self, state: State, batch: Any) -> tuple[Metrics, Any]:
        """Return the metrics and the predictions for `batch` as NumPy arrays."""
        result = self.split_executor.evaluate_batch(state, batch)
        return jax.device_get(result) if result else self.run_inference(self.functions.evaluate_batch, state, batch)

    def run_inference(self, function: Callable[..., Any], state: State, batch: Any) -> Any:
        """Return `function(state, frozen, batch)` as NumPy arrays."""
        arguments = (state, self._frozen, self.placement.place_batch(batch))
        result = (self._try_compile(function, arguments, batch) or function)(*arguments)
        return jax.device_get(self.placement.gather_arrays(result) if self.placement.is_multi_process else result)

    def _try_compile(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Return None if the model's shapes depend on data. `function` then runs eagerly, around compiled segments."""
        if function not in self._data_dependent_functions:
            try:
                return self._compile(function, *arguments, **options)
            except DataDependenceError:
                self._data_dependent_functions.add(function)
        return None

    def _compile(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        batch: Any,
        out_shardings: Any = None,
        donate: bool = False,
        in_background: bool = False,
    ) -> Any:
        """Return the executable of `function` for the signature of `batch`. `donate` applies to the first argument."""
        executables, signature = self._executables.setdefault(function, {}), get_signature(batch)
        if signature in executables:
            return executables[signature]
        if len(executables) + 1 == _SHAPE_COUNT_FOR_WARNING and not self.split_executor.was_promoted(batch):
            emit_warning(
                f"the batches have had {_SHAPE_COUNT_FOR_WARNING} different shapes so far "
                f"(now {format_shapes(batch)}), and this run cannot share compiled programs among them. "
                "Pad them to one shape, or to a few, such as lengths that are multiples of 64"
            )
        jitted = jax.jit(function, out_shardings=out_shardings, donate_argnums=(0,) if donate else ())
        try:
            lowered = jitted.lower(*arguments)
        except (TypeError, ValueError) as error:
            if shapes := format_shapes(batch):
                error.add_note(f"The batch has the shapes {shapes}")
            raise
        return executables.setdefault(signature, compile_in_background(lowered) if in_background else lowered.compile())


def _describe_accumulator(state: State, is_accumulating: bool) -> Accumulator:
    """Return an accumulator that has the right shapes and dtypes for `state`."""
    loss = np.zeros((), jax.dtypes.canonicalize_dtype(float))
    return Accumulator(loss, state.params, state.step if is_accumulating else None, state.statistics, state.scale)  # type: ignore[arg-type]
