"""`fit` compiles the model for buckets of shapes, and the loss for the true ones."""

import collections
import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from onnx_jax import fit, to_jax
from onnx_jax._model import bucket_planner
from onnx_jax._training import split_executor
from onnx_jax._training.call_programs import CallPrograms
from onnx_jax._training.loader import Loader
from tests.model.sequence_models import MASK_KINDS, build_sequence_model, draw_inputs
from tests.support import draw_normal, parse_model
from tests.training.tasks import (
    assert_matches_whole_programs,
    compute_squared_error,
    count_programs,
    create_linear_model,
    create_norm_dropout_model,
    create_regression_batches,
    fit_linear,
)


def create_batches(*sizes):
    return [create_regression_batches(index + 1, size)[index] for index, size in enumerate(sizes)]


def test_short_batches_compile_only_the_loss(compilations):
    batches = create_batches(8, 8, 7, 6, 5, 3)
    fit_linear(batches, epochs=2, eval_batches=batches)
    names = ("_trace_forward", "_trace_backward", "apply_gradients", "apply_model")
    assert [count_programs(compilations, name) for name in names] == [1, 1, 1, 1]
    assert [count_programs(compilations, name) for name in ("run_step", "run_steps", "evaluate_batch")] == [0, 0, 0]


def test_short_last_batch_of_any_sized_loader_compiles_no_model(compilations):
    fit_linear(collections.deque(create_batches(8, 8, 5)))
    assert (count_programs(compilations, "run_steps"), count_programs(compilations, "_trace_forward")) == (0, 1)


@pytest.mark.parametrize("create_source", [list, itertools.cycle])
def test_one_shape_runs_as_whole_program(create_source, compilations):
    fit_linear(create_source(create_batches(8, 8, 8)), steps=3)
    assert (count_programs(compilations, "run_steps"), count_programs(compilations, "_trace_forward")) == (1, 0)


def test_forward_pass_returns_only_the_residuals_that_the_backward_pass_reads():
    programs = CallPrograms(lambda params, frozen, x: {"y": jnp.where(x > 0, params * x, 0)}, [])
    _, residuals = jax.eval_shape(programs._trace_forward, np.float32(2), {}, draw_normal(9))
    assert [residual.dtype for residual in residuals] == [bool]


def test_frequent_shape_is_promoted_to_whole_program(monkeypatch, compilations):
    monkeypatch.setattr(split_executor, "_MAX_USES_WITHOUT_SAVING", 3)
    fit_linear(create_batches(*[8] * 6, 5))
    assert (count_programs(compilations, "run_steps"), count_programs(compilations, "_trace_forward")) == (1, 1)


@pytest.mark.parametrize(("example_count", "batch_count", "expected"), [(10, 3, True), (12, 3, False), (10, 2, False)])
def test_data_loader_attributes_reveal_short_batch(example_count, batch_count, expected):
    class DataLoader(SimpleNamespace):
        def __len__(self):
            return batch_count

        def __iter__(self):
            raise AssertionError

    assert Loader(DataLoader(batch_size=4, dataset=range(example_count)), "batches").has_varied_shapes() == expected


def compute_contrastive_loss(fn, batch):
    similarities = fn(batch[0]) @ fn(jnp.roll(batch[0], 1, 1)).T
    return optax.softmax_cross_entropy_with_integer_labels(similarities, jnp.arange(len(similarities))).mean()


def compute_noisy_loss(fn, batch):
    input_noise, label_noise = (jax.random.normal(fn.rng, array.shape) for array in batch)
    return compute_squared_error(fn, (batch[0] + input_noise, batch[1] + label_noise))


SEPARABLE_LOSSES = {
    "two calls that mix examples": compute_contrastive_loss,
    "rng": compute_noisy_loss,
    "params": lambda fn, batch: compute_squared_error(fn, batch) + jnp.abs(fn.params["w"]).sum() / len(batch[0]),
    "auxiliary": lambda fn, batch: (compute_squared_error(fn, batch), {"spread": fn(batch[0]).std(0)}),
    "apply": lambda fn, batch: compute_squared_error(lambda x: fn.apply(fn.params, x), batch),
    "constant input": lambda fn, batch: compute_squared_error(fn, batch) + fn(np.ones((2, 4))).mean(),
    "stopped output": lambda fn, batch: (fn(batch[0]) * jax.lax.stop_gradient(fn(2 * batch[0]))).mean(),
    "callback": lambda fn, batch: (
        compute_squared_error(fn, batch) * jax.pure_callback(lambda: np.float32(len(batch[0]) / 8), jnp.float32(0))
    ),
}
INSEPARABLE_LOSSES = {
    "chained calls": lambda fn, batch: compute_squared_error(fn, (jnp.tile(fn(batch[0]), 2) / 4, batch[1])),
    "other params": lambda fn, batch: compute_squared_error(fn.replace(params={"w": fn.params["w"] / 2}), batch),
    "stopped model": lambda fn, batch: (fn(batch[0]) * jax.lax.stop_gradient(fn)(batch[0])).mean(),
    "input gradient": lambda fn, batch: (jax.grad(lambda x: fn(x).sum())(batch[0]) ** 2).mean(),
    "nested jit": lambda fn, batch: jax.jit(compute_squared_error)(fn, batch),
}


@pytest.mark.parametrize("name", SEPARABLE_LOSSES | INSEPARABLE_LOSSES)
def test_loss_sees_true_shapes(name, monkeypatch, compilations):
    loss = (SEPARABLE_LOSSES | INSEPARABLE_LOSSES)[name]
    assert_matches_whole_programs(monkeypatch, create_linear_model(), loss, create_batches(8, 5, 8))
    assert bool(count_programs(compilations, "_trace_forward")) == (name in SEPARABLE_LOSSES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 2},
        {"optimizer": optax.lbfgs()},
        {"optimizer": optax.lookahead(optax.sgd(0.05), 2, 0.5), "eval_batches": create_batches(4, 3)},
        {
            "eval_batches": create_batches(4, 3),
            "metrics": lambda fn, batch: {"largest": fn(batch[0]).max(0)},
            "predict": lambda fn, batch: fn(batch[0]),
            "compute_metrics": lambda predictions: {"sum": predictions.sum(), "count": len(predictions)},
        },
    ],
    ids=["accumulate", "line search", "evaluation params", "metrics"],
)
def test_options_match_whole_programs(options, monkeypatch):
    batches = create_batches(8, 5, 8)
    assert_matches_whole_programs(monkeypatch, create_linear_model(), compute_noisy_loss, batches, **options)


def test_training_mode_uses_true_batch_statistics(monkeypatch):
    fn, batches = to_jax(create_norm_dropout_model()), create_batches(8, 5)
    assert_matches_whole_programs(monkeypatch, fn, compute_squared_error, batches, training=True)


def test_pytree_of_models_and_arrays_with_x64(monkeypatch, compilations):
    def compute_loss(parts, batch):
        return ((parts["gain"] * parts["first"](batch[0]) - parts["second"](batch[0]) - batch[1]) ** 2).mean()

    with jax.enable_x64(True):
        parts = {"first": create_linear_model(), "second": create_linear_model(), "gain": np.full((), 0.5)}
        assert_matches_whole_programs(monkeypatch, parts, compute_loss, create_batches(8, 5))
    assert count_programs(compilations, "_trace_forward") == 2


def test_float16_gradients_are_scaled(monkeypatch, compilations):
    fn = to_jax(parse_model("g (float16[N,4] x) => (y) { y = MatMul(x, w) }", w=draw_normal(4, 2, dtype=np.float16)))

    def compute_loss(fn, batch):
        return 1e-8 * compute_squared_error(fn, batch)

    batches, optimizer = create_batches(8, 5, 8), optax.sgd(1e7)
    run = assert_matches_whole_programs(monkeypatch, fn, compute_loss, batches, 1e-2, optimizer=optimizer)
    assert count_programs(compilations, "_trace_forward") == 1
    assert not np.allclose(run.model.params["w"], fn.params["w"], atol=0.05)


def compute_mean_square(fn, batch):
    return (fn(**batch) ** 2).mean()


@pytest.mark.parametrize("head", ["masked sum", "tokens"])
def test_text_of_any_length_and_mask_matches_whole_programs(head, monkeypatch):
    monkeypatch.setattr(bucket_planner, "MIN_PACKING_SAVINGS", 0)
    rng, fn = np.random.default_rng(0), to_jax(build_sequence_model(["position table", "soft mask"], head))
    shapes = [(4, 12), (4, 9), (3, 12), (4, 9)]
    batches = [draw_inputs(rng, *shape, kind) for shape, kind in zip(shapes, MASK_KINDS, strict=True)]
    assert_matches_whole_programs(monkeypatch, fn, compute_mean_square, batches, optimizer=optax.sgd(1e-3))


def test_lengths_share_model_and_loss_programs(compilations):
    rng, fn = np.random.default_rng(0), to_jax(build_sequence_model(["soft mask"], "first"))
    batches = (draw_inputs(rng, 4, length) for length in itertools.chain([7], range(16, 8, -1)))
    fit(fn, compute_mean_square, batches, progress=False)
    names = ("run_steps", "_trace_forward", "_trace_backward", "differentiate_part")
    assert [count_programs(compilations, name) for name in names] == [1, 1, 1, 1]
