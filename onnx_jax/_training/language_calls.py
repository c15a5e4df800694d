"""`causal_lm_loss` in `fit`: the decoder's body runs in a bucket, and its head on the labeled rows alone."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from onnx_jax._model.model import Arrays
from onnx_jax._training.call_runner import Backward, CallRunner, PlannedCall, Weights
from onnx_jax._training.language_loss import (
    IGNORED_LABEL,
    MAX_CHUNK_ROWS,
    compute_target_labels,
    flatten_positions,
    select_head_weights,
    split_decoder,
    sum_cross_entropy,
)
from onnx_jax._training.loss_tracing import LANGUAGE_LOSS, CallInputs

_ROW_MULTIPLE = 32


class LanguageHead:
    """The programs of the head of the model at `model_index`, which are compiled for a few numbers of rows."""

    def __init__(self, runner: CallRunner, model_index: int) -> None:
        self._runner, self._model_index = runner, model_index
        model = runner.get_model(model_index)
        self._split = split_decoder(model)
        self._is_trained = not model.params.keys().isdisjoint(select_head_weights(model, self._split.head))
        self.compute_sum = jax.jit(self._compute_sum)
        self.differentiate_sum = jax.jit(jax.value_and_grad(self._compute_sum, (0, 1) if self._is_trained else (0,)))

    def _compute_sum(self, rows: jax.Array, params: Any, frozen: Any, labels: jax.Array) -> jax.Array:
        model, head = self._runner.rebuild_model(self._model_index, Weights(params, frozen)), self._split.head
        return sum_cross_entropy(head, select_head_weights(model, head), rows, labels)

    def plan_call(self, inputs: CallInputs, is_training: bool) -> "LanguageCall":
        split, labels = self._split, compute_target_labels(inputs.label_sources, np)
        mask = inputs.arrays.get(split.body.mask_input)
        # After left padding, the first token is predicted from a masked position.
        ignores_padding = mask is not None and mask.shape == labels.shape and mask[labels != IGNORED_LABEL].all()
        arguments = (inputs.arrays, [split.features], is_training, split.body, bool(ignores_padding))
        return LanguageCall(self._runner.plan_call(self._model_index, *arguments), self, split.features, labels)


class _LabeledRows(NamedTuple):
    indices: np.ndarray
    """The flat indices of the labeled positions."""
    rows: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class LanguageCall:
    body: PlannedCall
    head: LanguageHead
    features_name: str
    labels: np.ndarray

    @property
    def saves_work(self) -> bool:
        return self.body.saves_work

    def run_inference(self, weights: Weights) -> Arrays:
        selected = self._select_rows(np.asarray(self.body.run_inference(weights)[self.features_name]))
        return _compute_mean(self.head.compute_sum(selected.rows, *weights, selected.labels), selected)

    def run_forward(self, weights: Weights) -> tuple[Arrays, Backward]:
        outputs, run_body_backward = self.body.run_forward(weights)
        selected = self._select_rows(features := np.asarray(outputs[self.features_name]))
        total, (row_gradients, *head_gradients) = self.head.differentiate_sum(selected.rows, *weights, selected.labels)

        def run_backward(cotangents: Arrays) -> list[Any]:
            row_count = len(selected.indices)
            factor = np.asarray(cotangents[LANGUAGE_LOSS]) / max(row_count, 1)
            feature_gradients = np.zeros((self.labels.size, features.shape[-1]), features.dtype)
            feature_gradients[selected.indices] = np.asarray(row_gradients)[:row_count] * factor
            gradients = run_body_backward({self.features_name: feature_gradients.reshape(features.shape)})
            return gradients + [_scale_tree(gradient, factor) for gradient in head_gradients]

        return _compute_mean(total, selected), run_backward

    def _select_rows(self, features: np.ndarray) -> _LabeledRows:
        """Gather the labeled rows of `features`, and pad them with unlabeled ones to one of a few sizes."""
        rows, labels = flatten_positions(features, self.labels)
        indices = np.flatnonzero(labels != IGNORED_LABEL)
        capacity = _round_row_count(len(indices))
        padded_labels = np.pad(labels[indices], (0, capacity - len(indices)), constant_values=IGNORED_LABEL)
        return _LabeledRows(indices, rows[np.resize(indices, capacity)], padded_labels)


def _round_row_count(row_count: int) -> int:
    """Above one chunk, only powers of two are needed: a chunk with no label is skipped."""
    if row_count > MAX_CHUNK_ROWS:
        return 1 << (row_count - 1).bit_length()
    return max(row_count + -row_count % _ROW_MULTIPLE, _ROW_MULTIPLE)


def _compute_mean(total: jax.Array, selected: _LabeledRows) -> Arrays:
    return {LANGUAGE_LOSS: np.asarray(np.asarray(total) / max(len(selected.indices), 1), jax.numpy.result_type(float))}


@jax.jit
def _scale_tree(tree: Any, factor: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: leaf * factor.astype(leaf.dtype), tree)
