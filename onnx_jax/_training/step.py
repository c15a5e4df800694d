"""The pure functions of a training run. `executor.py` compiles them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnx_jax._base import dtypes
from onnx_jax._base.errors import InputError
from onnx_jax._kernels.barrier import add_barrier
from onnx_jax._model.call_log import CallLog
from onnx_jax._model.model import Model
from onnx_jax._model.tracking import attach_call_log
from onnx_jax._ops.core.common import upcast_half
from onnx_jax._training.finiteness import MAX_LOSS_SCALE, is_finite, search_loss_scale
from onnx_jax._training.optimizer import Optimizer, compute_evaluation_params, find_states, has_evaluation_params
from onnx_jax._training.partition import ByModel, ModelPartition

BatchFunction = Callable[[Any, Any], Any]
"""A function of the model and a batch."""
Metrics = dict[str, jax.Array]
WrapModel = Callable[[int, Model], Model]
"""Takes a model's index and the model, and returns one whose calls are recorded."""

_STEPS_PER_SCALE_DOUBLING = 100


class BatchesRequired(Exception):
    """The optimizer calls the loss, as a line search does, but `apply_gradients` got no batches."""


class State(NamedTuple):
    """Checkpoints store these field names."""

    params: Any
    """Half-precision weights are held as float32, or small updates would be rounded away."""
    optimizer: Any
    statistics: ByModel
    key: jax.Array
    """The raw data of the run's PRNG key."""
    step: jax.Array
    scale: jax.Array
    """The loss scale, which keeps float16 gradients from underflowing."""
    healthy: jax.Array
    """False from the first non-finite loss or gradient. Steps in flight then leave the weights unchanged."""


class Accumulator(NamedTuple):
    """The sums over the batches of one step, with the statistics and the loss scale after the last of them."""

    loss: jax.Array
    gradients: Any
    batch_count: Any
    """None stands for one in `apply_gradients`, which then needs no memory for the mean."""
    statistics: ByModel
    scale: jax.Array


class StepOutput(NamedTuple):
    """What the host reads of a step. After several steps in one execution, each array has a leading step axis."""

    loss: jax.Array
    is_healthy: jax.Array
    auxiliary: Sequence[Metrics]
    """The loss's auxiliary values, for each batch of the step."""


@dataclass(frozen=True)
class StepFunctions:
    parts: ModelPartition
    optimizer: Optimizer
    loss: BatchFunction
    metrics: BatchFunction | None
    predict: BatchFunction | None

    def create_state(self, params: Any, statistics: ByModel, key: jax.Array) -> State:
        """Return the initial state. Its arrays are copies, since each step donates them."""
        params, statistics, key = jax.tree.map(jnp.copy, (jax.tree.map(upcast_half, params), statistics, key))
        scale = jnp.float32(MAX_LOSS_SCALE if self.parts.uses_float16 else 1)
        optimizer_state = jax.tree.map(jnp.copy, self.optimizer.create_state(params))
        return State(params, optimizer_state, statistics, key, jnp.int32(0), scale, jnp.bool_(True))

    def run_step(self, state: State, frozen: ByModel, batch: Any) -> tuple[State, StepOutput]:
        total, auxiliary = self._compute_gradients(state, frozen, batch, jnp.int32(0))
        state, output = self.apply_gradients(state, total, frozen, [batch])
        return state, output._replace(auxiliary=[auxiliary])

    def run_steps(self, state: State, frozen: ByModel, stacked: Any, step_count: jax.Array) -> tuple[State, StepOutput]:
        """Run a step on each of the first `step_count` batches of `stacked`."""
        # jit caches the trace, so the output's shape costs no second one.
        run_step = jax.jit(self.run_step, inline=True)

        def get_batch(index: Any) -> Any:
            return jax.tree.map(lambda leaf: add_barrier(leaf[index]), stacked)

        def run_iteration(index: jax.Array, carry: tuple[State, StepOutput]) -> tuple[State, StepOutput]:
            state, output = run_step(carry[0], frozen, get_batch(index))
            return state, jax.tree.map(lambda buffer, value: buffer.at[index].set(value), carry[1], output)

        capacity = len(jax.tree.leaves(stacked)[0])
        _, output_shape = run_step.eval_shape(state, frozen, get_batch(0))
        outputs = jax.tree.map(lambda leaf: jnp.zeros(capacity, leaf.dtype), output_shape)
        return jax.lax.fori_loop(0, step_count, run_iteration, (state, outputs))

    def create_accumulator(self, state: State) -> Accumulator:
        zeros = jax.tree.map(jnp.zeros_like, state.params)
        statistics, scale = jax.tree.map(jnp.copy, (state.statistics, state.scale))
        return Accumulator(jnp.zeros((), float), zeros, jnp.int32(0), statistics, scale)

    def accumulate_batch(
        self, total: Accumulator, state: State, frozen: ByModel, batch: Any
    ) -> tuple[Accumulator, Metrics]:
        state = state._replace(statistics=total.statistics, scale=total.scale)
        increment, auxiliary = self._compute_gradients(state, frozen, batch, total.batch_count)
        return add_accumulators(total, increment), auxiliary

    def apply_gradients(
        self, state: State, total: Accumulator, frozen: ByModel, batches: Sequence[Any]
    ) -> tuple[State, StepOutput]:
        """Update `state` with the mean gradient in `total`. Only an optimizer that calls the loss reads `batches`."""

        def compute_mean_loss(params: Any) -> jax.Array:
            if not batches:
                raise BatchesRequired
            objectives = [self._create_objective(state, frozen, batch, index) for index, batch in enumerate(batches)]
            return jnp.stack([objective(params)[0] for objective in objectives]).mean()

        loss, gradients = total.loss, total.gradients
        if total.batch_count is not None:
            loss, gradients = jax.tree.map(lambda leaf: leaf / total.batch_count.astype(leaf.dtype), (loss, gradients))
        updates, optimizer_state = self.optimizer.compute_updates(
            gradients, state.optimizer, state.params, loss, compute_mean_loss
        )
        statistics = total.statistics
        if find_states(state.optimizer, "ApplyIfFiniteState", "ZeroNansState"):  # these skip a non-finite batch
            statistics = _select_tree(is_finite((loss, statistics)), statistics, state.statistics)
            is_healthy = state.healthy & is_finite(updates)
        else:
            # L-BFGS can compute a non-finite update from a finite gradient.
            checked = updates if find_states(state.optimizer, "ScaleByLBFGSState") else gradients
            is_healthy = state.healthy & is_finite((loss, checked, statistics))
        params = self.parts.project_constraints(jax.tree.map(jnp.add, state.params, updates))
        params, statistics = _select_tree(is_healthy, (params, statistics), (state.params, state.statistics))
        # Guard the optimizer's state only if the model depends on it: XLA then copies it, and does not update in place.
        if has_evaluation_params(state.optimizer):
            optimizer_state = _select_tree(is_healthy, optimizer_state, state.optimizer)
        step, scale = state.step + 1, total.scale
        if self.parts.uses_float16:
            scale = jnp.where(step % _STEPS_PER_SCALE_DOUBLING == 0, jnp.minimum(2 * scale, MAX_LOSS_SCALE), scale)
        new_state = State(params, optimizer_state, statistics, state.key, step, scale, is_healthy)
        new_state = jax.tree.map(_cast_like, new_state, state)
        return new_state, StepOutput(loss, is_healthy, [])

    def get_weights(self, state: State) -> tuple[Any, ByModel]:
        """Return the params and the running statistics of the model to evaluate and return."""
        if not has_evaluation_params(state.optimizer):
            return state.params, state.statistics
        return self.parts.project_constraints(
            compute_evaluation_params(state.optimizer, state.params)
        ), state.statistics

    def compute_loss(self, fn: Any, batch: Any) -> tuple[jax.Array, Metrics]:
        """Return the user's loss and the means of its auxiliary values."""
        return _parse_loss(self.loss(fn, batch))

    def evaluate_model(self, fn: Any, batch: Any) -> tuple[Metrics, Any]:
        """Return the means of the loss, its auxiliary values and `metrics`; and the result of `predict`."""
        loss, auxiliary = self.compute_loss(fn, batch)
        metrics = _compute_means(self.metrics(fn, batch), "metrics") if self.metrics else {}
        return {**auxiliary, "loss": loss, **metrics}, self.predict(fn, batch) if self.predict else None

    def evaluate_batch(self, state: State, frozen: ByModel, batch: Any) -> tuple[Metrics, Any]:
        params, statistics = self.get_weights(state)
        return self.evaluate_model(self.create_inference_model(params, frozen, statistics, state.key), batch)

    def compute_inference_loss(self, state: State, frozen: ByModel, batch: Any) -> jax.Array:
        """Return the loss outside training mode, with a PRNG key that does not depend on the seed."""
        (params, statistics), key_data = self.get_weights(state), jax.random.key_data(jax.random.key(0))
        return self.compute_loss(self.create_inference_model(params, frozen, statistics, key_data), batch)[0]

    def create_inference_model(
        self, params: Any, frozen: ByModel, statistics: ByModel, key_data: jax.Array, wrap: WrapModel | None = None
    ) -> Any:
        def prepare_model(index: int, model: Model) -> Model:
            model = model.replace(rng=jax.random.wrap_key_data(key_data), training=False)
            return wrap(index, model) if wrap else model

        return self.parts.combine(params, frozen, statistics, prepare_model)

    def create_training_model(
        self, params: Any, frozen: ByModel, statistics: ByModel, batch_key: jax.Array, wrap: WrapModel
    ) -> Any:
        def prepare_model(index: int, model: Model) -> Model:
            key = jax.random.fold_in(batch_key, index)
            return wrap(index, model.replace(rng=key, training=self.parts.modes[index]))

        return self.parts.combine(params, frozen, statistics, prepare_model)

    def _create_objective(self, state: State, frozen: ByModel, batch: Any, batch_index: Any) -> Callable[[Any], Any]:
        """Return the function from params to `(loss, (statistics, auxiliary values))`."""
        key = derive_batch_key(state.key, state.step, batch_index)

        def compute_objective(params: Any) -> tuple[jax.Array, tuple[ByModel, Metrics]]:
            logs = [CallLog(self.parts.applies_dropout) for _ in self.parts.models]
            fn = self.create_training_model(
                params, frozen, state.statistics, key, lambda index, model: attach_call_log(model, logs[index])
            )
            loss, auxiliary = self.compute_loss(fn, batch)
            pairs = zip(state.statistics, logs, strict=True)
            statistics = [{name: log.statistics.get(name, old[name]) for name in old} for old, log in pairs]
            return loss, (statistics, auxiliary)

        return compute_objective

    def _compute_gradients(
        self, state: State, frozen: ByModel, batch: Any, batch_index: jax.Array
    ) -> tuple[Accumulator, Metrics]:
        objective = self._create_objective(state, frozen, batch, batch_index)
        loss, vjp, (statistics, auxiliary) = jax.vjp(objective, state.params, has_aux=True)

        def compute_with_scale(scale: jax.Array) -> Any:
            return jax.tree.map(lambda leaf: leaf / scale.astype(leaf.dtype), vjp(scale.astype(loss.dtype))[0])

        if self.parts.uses_float16:
            gradients, scale = search_loss_scale(compute_with_scale, state.params, state.scale)
        else:
            gradients, scale = vjp(jnp.ones_like(loss))[0], state.scale
        return Accumulator(loss, gradients, jnp.int32(1), statistics, scale), auxiliary


def derive_batch_key(key_data: jax.Array, step: jax.Array, batch_index: Any) -> jax.Array:
    """Return the PRNG key for the batch at `batch_index` among those of `step`."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(key_data), step), batch_index)


@jax.jit
def add_accumulators(total: Accumulator, increment: Accumulator) -> Accumulator:
    loss, gradients, batch_count = jax.tree.map(jnp.add, total[:3], increment[:3])
    return increment._replace(loss=loss, gradients=gradients, batch_count=batch_count)


def _select_tree(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda new, old: jax.lax.select(condition, _cast_like(new, old), old), if_true, if_false)


def _cast_like(new: Any, old: jax.Array) -> jax.Array:
    """Return `new` with the dtype of `old`. The check is quicker than tracing a conversion of every leaf."""
    is_converted = isinstance(new, jax.Array) and new.dtype == old.dtype and not jax.typeof(new).weak_type
    return new if is_converted else jnp.asarray(new, old.dtype)


def _parse_loss(result: Any) -> tuple[jax.Array, Metrics]:
    """Split the `result` of the user's loss into the scalar and the means of its auxiliary values."""
    has_auxiliary = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    loss, auxiliary = result if has_auxiliary else (result, {})
    if not isinstance(loss, jax.Array | np.ndarray | np.generic | float):
        raise InputError(f"the loss must return one float, or a float and a dict of arrays, got {type(loss).__name__}")
    value = jnp.asarray(loss)
    if value.shape or not dtypes.is_float(value.dtype):
        raise InputError(f"the loss must return one float, got {value.dtype}{list(value.shape)}: take its mean")
    return value.astype(float), _compute_means(auxiliary, "the loss")


def _compute_means(values: Any, function_name: str) -> Metrics:
    if not isinstance(values, Mapping):
        raise InputError(f"{function_name} must return a dict from names to arrays, got {type(values).__name__}")
    means = {}
    for name, value in values.items():
        try:
            means[name] = jnp.mean(jnp.asarray(value, float))
        except (TypeError, ValueError) as error:
            raise InputError(f"{function_name} returned {type(value).__name__} for {name!r}, not an array") from error
    return means
