"""Dispatch training steps asynchronously, read their losses and report them."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnx_jax._training import multi_step
from onnx_jax._training.batches import get_signature
from onnx_jax._training.callback import Callback
from onnx_jax._training.executor import Launch, StepExecutor
from onnx_jax._training.finiteness import contains_nan
from onnx_jax._training.interrupts import InterruptGuard
from onnx_jax._training.language_loss import IGNORED_LABEL
from onnx_jax._training.migration import restore_trainable_set
from onnx_jax._training.placement import copy_arrays
from onnx_jax._training.run import Run, TrainingError
from onnx_jax._training.step import State, StepOutput

_MAX_SNAPSHOT_BYTES = 2**29
_DIVERGENCE_ADVICE = "look at that batch, lower the learning rate or clip the gradients"
_IGNORED_LABEL_ADVICE = (
    f"its batch has labels of {IGNORED_LABEL}, which Optax's losses do not ignore. Use onnx_jax.causal_lm_loss, or "
    "mask those positions with jnp.where and divide by at least 1"
)


class StopRequested(Exception):
    """The callback has returned STOP, and the trainer is at that step."""


class _Report(NamedTuple):
    step: int
    loss: float
    logs: dict[str, float]


class _Snapshot(NamedTuple):
    state: State
    step_count: int
    batch_count: int
    later_steps: list[Sequence[Any]]
    """The batches of each step up to the next snapshot."""


class Trainer:
    """Holds a run's state on the devices, and its losses.

    Reports lag behind dispatch. So that a callback can still end the run at the reported step, steps are replayed
    from a snapshot of the state. If the state is too large for that, each step is reported before the next starts.
    """

    def __init__(self, fn: Any, executor: StepExecutor, callback: Callback | None) -> None:
        self._fn = fn
        self.executor, self.callback = executor, callback
        self.on_progress: Callable[[float], None] | None = None
        self.interrupt_guard = InterruptGuard()
        self.state = executor.create_state()
        self.losses: list[float] = []
        self.batch_count = self._dispatched_step_count = 0
        self._is_synchronous = callback is not None and (
            callback.needs_model or multi_step.count_bytes(self.state) > _MAX_SNAPSHOT_BYTES
        )
        self._steps_per_execution = multi_step.StepsPerExecution()
        self._pending_batches: list[Any] = []
        """The batches of the next multi-step execution."""
        self._in_flight: deque[tuple[StepOutput, Sequence[Sequence[Any]]]] = deque()
        """The output and the batches by step of each execution that has not been read."""
        self._reports: deque[_Report] = deque()
        self._snapshots: deque[_Snapshot] = deque()

    @property
    def step_count(self) -> int:
        """The number of submitted steps."""
        return self._dispatched_step_count + len(self._pending_batches)

    def restore_state(self, state: State, losses: list[float], batch_count: int) -> None:
        self.state, self.losses, self.batch_count = state, losses, batch_count
        self._dispatched_step_count = len(losses)

    def submit_step(self, batches: Sequence[Any]) -> None:
        """Dispatch a step on `batches`, or queue it for the next multi-step execution."""
        if self._is_synchronous:
            self.finish_steps()
            self.report_last_step()
        batch, pending = batches[0], self._pending_batches
        can_queue = (
            not (self.executor.is_accumulating or (self.callback and self.callback.needs_model))
            and self.executor.supports_multi_step(self.state, batch)
            and multi_step.is_stackable(batch)
        )
        if pending and not (can_queue and get_signature(batch) == get_signature(pending[0])):
            self._dispatch_pending()
        if not can_queue:
            self._dispatch(self.executor.prepare_step(self.state, batches), [batches])
            return
        self._pending_batches.append(batch)
        limit = min(self._steps_per_execution.count, multi_step.get_max_steps_per_execution(batch))
        if len(self._pending_batches) >= limit:
            self._dispatch_pending()

    def _dispatch_pending(self) -> None:
        batches, self._pending_batches = self._pending_batches, []
        if batches and (launch := self.executor.prepare_steps(self.state, batches)):
            self._dispatch(launch, [[batch] for batch in batches])
            return
        for batch in batches:
            self._dispatch(self.executor.prepare_step(self.state, [batch]), [[batch]])

    def _dispatch(self, launch: Launch, steps: Sequence[Sequence[Any]]) -> None:
        """Launch an execution of `steps`, and read the previous one while it runs."""
        with self.interrupt_guard:
            if self.callback and not self._is_synchronous:
                self._record_for_replay(steps)
            self.state, output = launch()
            self._in_flight.append((output, steps))
            self._dispatched_step_count += len(steps)
            self.batch_count += sum(map(len, steps))
        self._read_outputs(max_in_flight=1)

    def _record_for_replay(self, steps: Sequence[Sequence[Any]]) -> None:
        snapshots = self._snapshots
        first_unreported_step = self._reports[0].step if self._reports else len(self.losses) + 1
        while len(snapshots) > 1 and snapshots[1].step_count <= first_unreported_step:
            snapshots.popleft()
        if not snapshots or len(snapshots[-1].later_steps) >= multi_step.get_max_steps_per_execution(steps[0]):
            snapshots.append(_Snapshot(copy_arrays(self.state), self._dispatched_step_count, self.batch_count, []))
        snapshots[-1].later_steps.extend(steps)

    def _read_outputs(self, max_in_flight: int = 0) -> None:
        """Read executions until `max_in_flight` remain, and report every step but the last submitted one."""
        while len(self._in_flight) > max_in_flight:
            output, steps = jax.device_get(self._in_flight[0][0]), self._in_flight[0][1]
            step_count = len(steps)
            losses, is_healthy = np.ravel(output.loss).tolist(), np.ravel(output.is_healthy)
            auxiliary = jax.tree.map(lambda *values: np.mean(values, 0).ravel().tolist(), *output.auxiliary)
            healthy_count = int(is_healthy[:step_count].sum())
            with self.interrupt_guard:
                self._in_flight.popleft()
                self._steps_per_execution.record_execution(step_count)
                for index, loss in enumerate(losses[:healthy_count]):
                    self.losses.append(loss)
                    logs = {name: values[index] for name, values in auxiliary.items()}
                    self._reports.append(_Report(len(self.losses), loss, logs))
                if healthy_count < step_count:
                    self._send_reports(len(self.losses))
                    loss = losses[healthy_count]
                    cause = "the gradient is not finite" if math.isfinite(loss) else f"the loss is {loss}"
                    has_ignored_labels = not math.isfinite(loss) and self._fails_on_ignored_labels(steps[healthy_count])
                    advice = _IGNORED_LABEL_ADVICE if has_ignored_labels else _DIVERGENCE_ADVICE
                    raise self._create_error(f"{cause} at step {len(self.losses) + 1}", advice)
        self._send_reports(self.step_count - 1)

    def _fails_on_ignored_labels(self, batches: Sequence[Any]) -> bool:
        """Return whether one of `batches` has a non-finite loss that is finite with zero in place of -100."""
        executor = self.executor

        def has_finite_loss(batch: Any) -> bool:
            return math.isfinite(executor.run_inference(executor.functions.compute_inference_loss, self.state, batch))

        def find_ignored(leaf: Any) -> Any:
            return leaf == IGNORED_LABEL if jnp.issubdtype(leaf.dtype, jnp.signedinteger) else np.False_

        def replace_ignored(leaf: Any) -> Any:
            return leaf * ~is_ignored if (is_ignored := find_ignored(leaf)).any() else leaf

        return any(
            not has_finite_loss(batch) and has_finite_loss(jax.tree.map(replace_ignored, batch))
            for batch in batches
            if any(find_ignored(leaf).any() for leaf in jax.tree.leaves(batch))
        )

    def report_last_step(self, extra_logs: dict[str, float] | None = None) -> None:
        """After `finish_steps`, send the report that was deferred for the `extra_logs` of an evaluation."""
        if self._reports:
            self._reports[-1].logs.update(extra_logs or {})
        self._send_reports(self.step_count)

    def _send_reports(self, last_step: int) -> None:
        while self._reports and self._reports[0].step <= last_step:
            step, loss, logs = self._reports.popleft()
            if self.on_progress:
                self.on_progress(loss)
            try:
                should_stop = self.callback is not None and self.callback(step, loss, logs, self.copy_model)
            except KeyboardInterrupt:
                self._stop_at_step(step)
                raise
            if should_stop:
                self._stop_at_step(step)
                raise StopRequested

    def _stop_at_step(self, step: int) -> None:
        """Discard the steps after `step`, and send no more reports."""
        with self.interrupt_guard:
            self.callback = self.on_progress = None
            self._pending_batches = []
            self._reports.clear()
            if step == self._dispatched_step_count:
                return
            self._in_flight.clear()
            snapshot = next(snapshot for snapshot in reversed(self._snapshots) if snapshot.step_count <= step)
            self.restore_state(snapshot.state, self.losses[: snapshot.step_count], snapshot.batch_count)
            for batches in snapshot.later_steps[: step - snapshot.step_count]:
                self.submit_step(batches)
            self.finish_steps()

    def finish_steps(self) -> None:
        """Wait for all submitted steps."""
        self._dispatch_pending()
        self._read_outputs()

    def check_weights(self) -> None:
        if contains_nan(self.state.params):
            raise self._create_error(f"the weights hold NaN after step {len(self.losses)}")

    def _create_error(self, cause: str, advice: str = _DIVERGENCE_ADVICE) -> TrainingError:
        error = TrainingError(f"{cause}: {advice}. The error's `run` holds the run before that step")
        error.run = Run(self.create_model(), self.losses, {}, None)
        return error

    def copy_weights(self) -> Any:
        """Return a copy of the params and the running statistics, which the next step donates."""
        return copy_arrays(self.executor.functions.get_weights(self.state))

    def copy_model(self) -> Any:
        return self.create_model(self.copy_weights())

    def create_model(self, weights: Any = None) -> Any:
        """Return the user's pytree with `weights`, by default the current ones."""
        functions = self.executor.functions
        params, statistics = self.executor.placement.gather_arrays(weights or functions.get_weights(self.state))
        model = functions.parts.combine(params, [{}] * len(functions.parts.models), statistics)
        return restore_trainable_set(model, self._fn)
