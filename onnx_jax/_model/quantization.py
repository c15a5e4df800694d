"""Change the quantized weights and the static activation ranges of a model, with everything that depends on them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from onnx_jax._analysis.quantization.activation_ranges import find_activation_ranges
from onnx_jax._base import dtypes
from onnx_jax._base.errors import InputError
from onnx_jax._model.model import Model, get_program
from onnx_jax._model.tracking import observe_bounds
from onnx_jax._passes.transforms.fake_quantization import requantize_on_host
from onnx_jax._passes.transforms.range_tracking import Ranges, apply_bounds

_CALIBRATION_TOLERANCE = 0.002
"""Calibration ends when no bound has moved by more than this fraction of its range: half a step of 8 bits."""


def requantize(model: Model, floats: Mapping[str, np.ndarray]) -> Model:
    """Return `model` with the float values `floats` for these weights.

    Stored integer weights get new integers, scales and zero points, and the biases that depend on those follow.
    """
    program, values = get_program(model), get_values(model)
    changed = {name: value for name, value in floats.items() if dtypes.is_integer(values[name].dtype)}
    arrays = {name: np.asarray(value, values[name].dtype) for name, value in floats.items() if name not in changed}
    values |= arrays
    if changed:
        quantizations = program.scale_analysis.quantizations
        # A bias that outgrows int32 needs a larger weight scale.
        factors = {
            scale
            for name in changed
            for scale in (*quantizations[name].scales[1:], *quantizations[name].scale_factors[1:])
        }
        kernels = (
            name
            for name, quantization in quantizations.items()
            if len(quantization.scales) == 1 and quantization.scales[0] in factors
        )
        integer_kernels = [name for name in kernels if dtypes.is_integer(values[name].dtype)]
        changed = {
            name: quantizations[name].dequantize(values) for name in integer_kernels if name in program.specs
        } | changed
        weights = [program.add_scale_policy(quantizations[name], values) for name in changed]
        held = {quantization.name for quantization in program.quantizations}
        related = [
            replace(quantization, is_dependent=quantization.name not in held)
            for quantization in program.find_dependents(weights)
        ]
        changed |= {
            quantization.name: np.asarray(values[quantization.name])
            for quantization in related
            if quantization.name in held
        }
        stored = requantize_on_host([*weights, *related], changed, values)
        arrays |= {name: value for name, value in stored.items() if name not in held}
    params = {name: arrays.pop(name) for name in model.params if name in arrays}
    return model.replace(params=params, frozen=arrays or None)


def get_values(model: Model) -> dict[str, Any]:
    """Return every constant of `model` by name."""
    return {**get_program(model).static_values, **model.frozen, **model.params}


def find_ranges(model: Model, trainable: Collection[str] | None = None) -> Ranges:
    """Return the static activation ranges that training `trainable` can affect, or all that can change."""
    program = get_program(model)
    if not program.has_quantized_operators:
        return ()
    if trainable is not None:
        trainable = {*trainable, *(adapter.weight.name for adapter in program.adapters if adapter.up in trainable)}
    return find_activation_ranges(program.layers, program.scale_analysis, get_values(model), trainable)


def has_static_ranges(model: Model) -> bool:
    """Return whether `model` quantizes activations with stored scales that `calibrate` can set."""
    return bool(find_ranges(model))


def calibrate(model: Model, batches: Iterable[Mapping[str, Any]]) -> Model:
    """Return `model` with static activation ranges that cover `batches`, each of which maps input names to arrays."""
    batches = [{name: np.array(value) for name, value in batch.items()} for batch in batches]  # loaders reuse buffers
    if not batches:
        raise InputError("calibration needs at least one batch, got none")
    ranges, values = find_ranges(model), get_values(model)
    calibrated, previous = model, None
    # A range that saturates hides the true bounds of later ones, so each pass settles at least one more.
    for _ in ranges:
        observations = [observe_bounds(calibrated, ranges, batch) for batch in batches]
        bounds = jax.tree.map(lambda *arrays: np.max(arrays, 0), *observations)
        calibrated = model.replace(frozen=apply_bounds(ranges, bounds, values))
        if previous and all(_is_close(bounds[key], previous[key]) for key in bounds):
            break
        previous = bounds
    return calibrated


def _is_close(bounds: np.ndarray, previous: np.ndarray) -> bool:
    return bool((abs(bounds - previous) <= _CALIBRATION_TOLERANCE * bounds.sum(0)).all())
