"""`fit`: validate the arguments, and assemble the parts of a run."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from onnx_jax._base.errors import InputError
from onnx_jax._training.callback import Callback
from onnx_jax._training.checkpoints import CheckpointStore
from onnx_jax._training.evaluation import Evaluator
from onnx_jax._training.executor import StepExecutor
from onnx_jax._training.loader import Loader, create_restart_error
from onnx_jax._training.loop import TrainingLoop
from onnx_jax._training.migration import apply_legacy_trainable_set, share_deduplicated_weights
from onnx_jax._training.optimizer import Optimizer
from onnx_jax._training.options import RunOptions
from onnx_jax._training.partition import ModelPartition
from onnx_jax._training.placement import MeshPlacement, Placement
from onnx_jax._training.resume import Checkpointer
from onnx_jax._training.run import Run
from onnx_jax._training.split_executor import DataHints
from onnx_jax._training.step import BatchFunction, StepFunctions
from onnx_jax._training.trainer import Trainer


def fit(
    fn: Any,
    loss: BatchFunction,
    batches: Iterable[Any],
    *,
    optimizer: Any = None,
    steps: int | None = None,
    epochs: int | None = None,
    accumulate: int = 1,
    training: bool | None = None,
    eval_batches: Iterable[Any] | None = None,
    eval_every: int | None = None,
    metrics: BatchFunction | None = None,
    predict: BatchFunction | None = None,
    compute_metrics: Callable[[Any], Mapping[str, Any]] | None = None,
    keep_best: str | None = None,
    patience: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 500,
    mesh: jax.sharding.Mesh | None = None,
    shard_weights: bool | str = False,
    seed: int = 0,
    progress: bool = True,
    callback: Callable[..., object] | None = None,
) -> Run:
    """Train a copy of `fn`. A KeyboardInterrupt ends the run and returns its completed steps.

        run = fit(fn, lambda fn, batch: ((fn(batch[0]) - batch[1]) ** 2).mean(), batches, steps=200)
        run.model.save("tuned.onnx")

    Args:
        fn: A model, or a pytree that holds models and other float arrays to train.
        loss: `loss(fn, batch)` returns a scalar, or a scalar and a dict of auxiliary values. It is compiled.
        batches: An iterable of array pytrees. It is repeated as often as `steps` or `epochs` needs.
        optimizer: An Optax optimizer. The default is `optax.adamw(1e-4)`.
        steps: The number of updates. By default the run ends with the batches.
        epochs: The number of passes over `batches`. With `steps` too, the run ends with whichever comes first.
        accumulate: The number of batches whose mean gradient makes one update.
        training: Whether BatchNorm and Dropout are in training mode during this run. The default is `fn.training`.
        eval_batches: Validation batches. They are evaluated at the start, every `eval_every` steps and at the end.
        eval_every: By default 100, or with `epochs` the end of each epoch.
        metrics: `metrics(fn, batch)` returns a dict of arrays, whose means are added to each evaluation.
        predict: `predict(fn, batch)` returns a pytree of arrays for `compute_metrics`. It is compiled.
        compute_metrics: Gets the results of `predict`, concatenated over `eval_batches` as NumPy arrays, and returns
            a dict of numbers that are added to the evaluation.
        keep_best: "loss" or a metric's name: the result has the weights of the best evaluation, not the last ones.
            If the name does not imply a direction, prefix it with "min:" or "max:".
        patience: Stop after this many consecutive evaluations with no improvement in `keep_best` or the loss.
        checkpoint_dir: The run is saved there every `checkpoint_every` steps and at the end, and resumes from there.
            The directory belongs to this one run.
        mesh: The devices that share each batch. Every process passes the same batches, or global `jax.Array`s.
        shard_weights: Shard weights and optimizer state over `mesh`, or over its axis of this name.
        seed: The seed of the PRNG key that the model gets at each step.
        progress: Whether to show a progress bar.
        callback: Called with each step's number, from one, and its loss. A parameter `logs` gets the auxiliary
            values, and "eval/NAME" after an evaluation. A parameter `model` with no default gets the model after the
            step. Return `onnx_jax.STOP` to end the run at that step.
    """
    options = RunOptions(
        steps=steps,
        epochs=epochs,
        accumulate=accumulate,
        eval_every=eval_every,
        patience=patience,
        keep_best=keep_best,
        checkpoint_every=checkpoint_every,
        seed=seed,
    )
    _check_functions(loss, metrics=metrics, predict=predict, compute_metrics=compute_metrics)
    _check_dependency("mesh", mesh, shard_weights=shard_weights or None)
    _check_dependency("predict", predict, compute_metrics=compute_metrics)
    _check_dependency("compute_metrics", compute_metrics, predict=predict)
    _check_dependency(
        "eval_batches", eval_batches, metrics=metrics, predict=predict, keep_best=keep_best, patience=patience
    )
    loader = Loader(batches, "batches")
    if loader.is_single_use and epochs and epochs > 1:
        raise create_restart_error(epochs)
    evaluator = Evaluator(eval_batches, compute_metrics, keep_best, patience)
    placement = Placement() if mesh is None else MeshPlacement(mesh, shard_weights)

    with contextlib.ExitStack() as stack:
        if mesh is not None:
            stack.enter_context(jax.set_mesh(None))  # the caller's mesh may have explicit axes, unlike the placement's
        store = None
        if checkpoint_dir is not None:
            store = CheckpointStore(checkpoint_dir, placement.is_multi_process)
            stack.callback(store.close)
        if store and store.has_legacy_trainable_set:
            fn = share_deduplicated_weights(fn)
        functions = StepFunctions(_split_model(fn, training, store), Optimizer(optimizer), loss, metrics, predict)
        step_count = options.estimate_step_count(loader.length)
        hints = DataHints(
            loader.has_varied_shapes(),
            evaluator.has_varied_shapes,
            options.may_repeat_examples(loader.length),
            step_count and step_count * accumulate,
        )
        executor = StepExecutor(functions, placement, seed, hints, accumulate > 1)
        trainer = Trainer(fn, executor, None if callback is None else Callback(callback))
        checkpointer = Checkpointer(store, trainer, evaluator, options) if store else None
        stream = checkpointer.resume_run(fn, loader) if checkpointer else loader.stream_epochs(options.epoch_limit)
        if progress and jax.process_index() == 0:
            stack.enter_context(_show_progress(trainer, step_count))
        return TrainingLoop(trainer, evaluator, checkpointer, options).run_to_end(stream)


def _check_functions(loss: Any, **optional_functions: Any) -> None:
    provided = {name: function for name, function in optional_functions.items() if function is not None}
    for name, function in {"loss": loss, **provided}.items():
        if not callable(function):
            raise InputError(f"{name} must be a function, got {type(function).__name__}")


def _check_dependency(required_name: str, required_value: Any, **dependents: Any) -> None:
    for name, value in dependents.items():
        if value is not None and required_value is None:
            raise InputError(f"{name} needs {required_name}")


def _split_model(fn: Any, training: bool | None, store: CheckpointStore | None) -> ModelPartition:
    """Split `fn` into trained and frozen arrays. A resumed run keeps the split that it began with."""
    if store is None or not store.has_legacy_trainable_set:
        return ModelPartition(fn, training)
    return ModelPartition(
        apply_legacy_trainable_set(fn, store), training, shares_tables=store.origin["first_format"] > 1
    )


@contextlib.contextmanager
def _show_progress(trainer: Trainer, total_steps: int | None) -> Iterator[None]:
    from tqdm import tqdm

    with tqdm(total=total_steps, initial=trainer.step_count, unit="step") as progress_bar:

        def update_progress(loss: float) -> None:
            progress_bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            progress_bar.update()

        trainer.on_progress = update_progress
        yield
