"""The training loop: when to step, evaluate, save and stop."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from onnx_jax._base.errors import InputError
from onnx_jax._training.batches import emit_warning
from onnx_jax._training.evaluation import Evaluator
from onnx_jax._training.loader import StepInput, group_batches
from onnx_jax._training.optimizer import restart_averaging
from onnx_jax._training.options import RunOptions
from onnx_jax._training.resume import Checkpointer
from onnx_jax._training.run import Run, TrainingError
from onnx_jax._training.trainer import StopRequested, Trainer


class TrainingLoop:
    def __init__(
        self, trainer: Trainer, evaluator: Evaluator, checkpointer: Checkpointer | None, options: RunOptions
    ) -> None:
        self._trainer, self._evaluator, self._checkpointer, self._options = trainer, evaluator, checkpointer, options
        self._scheduled_evaluation_step = checkpointer.scheduled_evaluation_step if checkpointer else 0
        """The latest step that is to be evaluated. An interrupt can come before its evaluation."""

    def run_to_end(self, stream: Iterator[Any]) -> Run:
        """Train on the batches of `stream`."""
        trainer, evaluator = self._trainer, self._evaluator
        is_interrupted = False
        try:
            with trainer.interrupt_guard.install_handler():
                try:
                    self._train(stream)
                except KeyboardInterrupt:
                    is_interrupted = True
                    self._finish_interrupted()
        except TrainingError as error:
            error.run = replace(error.run, evaluations=evaluator.evaluations)
            error.best_model = trainer.create_model(evaluator.best.weights) if evaluator.best else None
            raise
        best_step, weights = evaluator.best or (None, None)
        model = trainer.create_model(weights)
        params = (weights or trainer.executor.functions.get_weights(trainer.state))[0]
        optimizer_state = restart_averaging(trainer.state.optimizer, params)
        return Run(model, trainer.losses, evaluator.evaluations, optimizer_state, is_interrupted, best_step)

    def _train(self, stream: Iterator[Any]) -> None:
        trainer = self._trainer
        with contextlib.suppress(StopRequested):
            self._run_steps(group_batches(stream, self._options.accumulate))
            if not trainer.step_count:
                raise InputError("batches is empty. A generator is exhausted after one pass: create a new one")
            if self._checkpointer:
                self._checkpointer.check_progress()
            self._evaluator.evaluate_last_step(trainer)
            trainer.report_last_step()
        self._evaluator.evaluate_last_step(trainer)  # if the callback has stopped the run before it
        self._save_result()

    def _run_steps(self, step_inputs: Iterator[StepInput]) -> None:
        trainer, options = self._trainer, self._options
        self._run_scheduled_evaluation()
        while trainer.step_count != options.steps and not self._evaluator.is_out_of_patience:
            step_input = next(step_inputs, None)
            if step_input is None:
                self._warn_of_missing_steps()
                return
            step = trainer.step_count + bool(step_input.batches)
            if options.is_evaluation_step(step, step_input.ends_epoch):
                self._scheduled_evaluation_step = step
            if step_input.batches:
                trainer.executor.split_executor.record_batch_index(trainer.step_count * options.accumulate)
                trainer.submit_step(step_input.batches)
            if step_input.ends_epoch:
                trainer.executor.split_executor.record_epoch_end()
            self._run_scheduled_evaluation()
            if self._checkpointer and step_input.batches and step % options.checkpoint_every == 0:
                self._checkpointer.save_run(self._scheduled_evaluation_step)

    def _warn_of_missing_steps(self) -> None:
        step_count, options = self._trainer.step_count, self._options
        if step_count and options.steps and not options.epochs:
            emit_warning(
                f"the batches ran out after {step_count} of {options.steps} steps. Pass a list, or an endless generator"
            )

    def _run_scheduled_evaluation(self) -> None:
        if self._evaluator.is_enabled and self._trainer.step_count == self._scheduled_evaluation_step:
            self._evaluator.evaluate_last_step(self._trainer)

    def _save_result(self) -> None:
        if self._checkpointer:
            self._checkpointer.save_run(self._scheduled_evaluation_step)
        else:
            self._trainer.check_weights()

    def _finish_interrupted(self) -> None:
        trainer = self._trainer
        trainer.callback = None
        trainer.finish_steps()
        trainer.report_last_step()
        if trainer.executor.placement.is_multi_process:  # the interrupt reaches the processes at different steps
            return
        self._save_result()
        # After saving, so that a resumed run has the evaluations of an uninterrupted one. A second interrupt skips it.
        with contextlib.suppress(KeyboardInterrupt):
            if trainer.step_count and self._evaluator.keeps_best:
                self._evaluator.evaluate_last_step(trainer)
            elif trainer.step_count:
                self._run_scheduled_evaluation()
