"""Make the calls of a model report their statistics and activation bounds, for training and calibration."""

from dataclasses import replace

from onnx_jax._model.call_log import CallLog
from onnx_jax._model.model import Arrays, Model
from onnx_jax._passes.transforms.range_tracking import Ranges, apply_bounds


def attach_call_log(model: Model, log: CallLog) -> Model:
    """Return a copy of `model` whose calls, and those of its own copies, are recorded in `log`."""
    return Model(replace(model._fixed, log=log), model._params, model._statistics, model._key)


def track_ranges(model: Model, ranges: Ranges, bounds: Arrays) -> Model:
    """Return a copy whose static activation `ranges` cover `bounds`, and whose logged calls update those bounds."""
    if not ranges:
        return model
    updates = apply_bounds(
        ranges, bounds, {**model._fixed.program.static_values, **model._fixed.frozen, **model._params}
    )
    frozen = {name: updates.get(name, value) for name, value in model._fixed.frozen.items()}
    fixed = replace(model._fixed, frozen=frozen, tracked_ranges=ranges, running_bounds=bounds)
    return Model(fixed, model._params, model._statistics, model._key)


def observe_bounds(model: Model, ranges: Ranges, inputs: Arrays) -> Arrays:
    """Run `model` on `inputs`, and return the bounds of the values that each of `ranges` rounds, by key."""
    return model._call((), inputs, ranges)[2]
