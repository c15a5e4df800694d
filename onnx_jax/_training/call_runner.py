"""Run the model calls that were split off a loss: in buckets, and from cached activations where there are any."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from onnx_jax._model.buckets import plan_bucketed_call
from onnx_jax._model.model import Arrays, Model, get_program
from onnx_jax._model.program import Program
from onnx_jax._training.activation_cache import ActivationCache
from onnx_jax._training.call_programs import CallPrograms
from onnx_jax._training.frozen_prefix import find_prefix_split
from onnx_jax._training.loss_tracing import NotSeparable
from onnx_jax._training.partition import ByModel, ModelPartition
from onnx_jax._training.submodels import analyze_rows, copy_for_planning, replace_program, supports_cut

Backward = Callable[[Arrays], list[Any]]
"""Maps the cotangents of a call's outputs to terms of the gradient, each with the structure of the params."""


class Weights(NamedTuple):
    params: Any
    frozen: ByModel


@dataclass(frozen=True)
class _UnpaddedPlan:
    """Stands in for the plan of a suffix that cannot be padded."""

    arguments: Arrays

    @property
    def key(self) -> Hashable:
        return tuple((name, array.shape) for name, array in self.arguments.items())

    @staticmethod
    def apply(model: Model, arguments: Arrays) -> Arrays:
        outputs = model(**arguments)
        return dict(zip(model.output_names, outputs if isinstance(outputs, tuple) else [outputs], strict=True))

    @staticmethod
    def restore(arrays: Arrays) -> Arrays:
        return arrays

    pad_cotangents = restore


@dataclass(frozen=True)
class PlannedCall:
    prepare: Callable[[], tuple[Any, CallPrograms]]
    """Returns the plan and its programs. It runs the frozen prefix on the examples that are not cached."""
    saves_work: bool
    """Whether it skips padding tokens or a cached prefix, which a program for the whole step cannot do."""

    def run_inference(self, weights: Weights) -> Arrays:
        plan, programs = self.prepare()
        return plan.restore(programs.run_inference(*weights, plan.arguments))

    def run_forward(self, weights: Weights) -> tuple[Arrays, Backward]:
        plan, programs = self.prepare()
        outputs, run_backward = programs.run_forward(*weights, plan.arguments)
        return plan.restore(outputs), lambda cotangents: [run_backward(plan.pad_cotangents(cotangents))]


class _CachedPrefix(NamedTuple):
    model: Model
    suffix: Program


class CallRunner:
    """Holds the programs of a run's buckets. With no `cache`, whole models run."""

    def __init__(self, parts: ModelPartition, cache: ActivationCache | None) -> None:
        self._parts, self.cache = parts, cache
        self.spare_gradients: list[Any] = []
        self.remaining_batch_count = math.inf
        """The number of training batches after the current one, or infinity if that is unknown."""
        self._programs: dict[Hashable, CallPrograms] = {}
        self._planning_models: dict[Hashable, Model] = {}
        self._prefixes: dict[Hashable, _CachedPrefix | None] = {}

    def get_model(self, model_index: int) -> Model:
        return self._parts.models[model_index]

    def rebuild_model(self, model_index: int, weights: Weights) -> Model:
        """Return the model at `model_index` with the traced `weights`."""
        fn = self._parts.combine(*weights, [{}] * len(self._parts.models))
        leaves = jax.tree.leaves(fn, is_leaf=lambda leaf: isinstance(leaf, Model))
        return [leaf for leaf in leaves if isinstance(leaf, Model)][model_index]

    def plan_call(
        self,
        model_index: int,
        inputs: Arrays,
        used_outputs: Sequence[str],
        is_training: bool,
        body: Program | None = None,
        masked_positions_unused: bool = False,
    ) -> PlannedCall:
        """Raise NotSeparable if the call needs a program for its own shapes.

        `body` is a part of the model to run in its place. The model must have no active dropout and no running
        statistics, so that its training mode has no effect.
        """
        model = self.get_model(model_index)
        program, x64 = body or get_program(model), jax.config.jax_enable_x64
        inputs = {name: value for name, value in inputs.items() if name in program.signature.types}
        with jax.enable_x64(True):
            inputs = program.signature.bind((), inputs, x64)

        def create_plan(program: Program, inputs: Arrays) -> Any:
            # A plan prefers earlier buckets. Those of evaluation or of another run are not compiled, and may be larger.
            if (key := (model_index, id(program), is_training)) not in self._planning_models:
                self._planning_models[key] = replace_program(model, copy_for_planning(program))
            call_count = self.remaining_batch_count if is_training else math.inf
            options = (used_outputs, masked_positions_unused, call_count)
            return plan_bucketed_call(self._planning_models[key], inputs, *options)

        if (cache := self.cache) and not body and (prefix := self._find_prefix(model_index, inputs, used_outputs)):

            def prepare_suffix() -> tuple[Any, CallPrograms]:
                values = {**inputs, **cache.compute_outputs(prefix.model, inputs, is_training)}
                values = {name: values[name] for name in prefix.suffix.graph.inputs}
                plan = create_plan(prefix.suffix, values) or _UnpaddedPlan(values)
                return plan, self._get_programs(model_index, prefix.suffix, plan, used_outputs)

            return PlannedCall(prepare_suffix, saves_work=cache.is_active)
        if (plan := create_plan(program, inputs)) is None:
            raise NotSeparable
        return PlannedCall(
            lambda: (plan, self._get_programs(model_index, program, plan, used_outputs)), _is_packed(plan)
        )

    def _get_programs(self, model_index: int, program: Program, plan: Any, used_outputs: Sequence[str]) -> CallPrograms:
        def apply_model(params: Any, frozen: ByModel, arguments: Any) -> Arrays:
            model = replace_program(self.rebuild_model(model_index, Weights(params, frozen)), program)
            outputs = plan.apply(model, arguments)
            return {name: outputs[name] for name in used_outputs}

        if (key := (model_index, id(program), plan.key, tuple(used_outputs))) not in self._programs:
            self._programs[key] = CallPrograms(apply_model, self.spare_gradients)
        return self._programs[key]

    def _find_prefix(self, model_index: int, inputs: Arrays, used_outputs: Sequence[str]) -> _CachedPrefix | None:
        model = self.get_model(model_index)
        program = get_program(model)
        if not (model.frozen and supports_cut(program)) or program.decoder or program.skip_padding:
            return None
        if not all(array.size for array in inputs.values()):
            return None
        analysis, sizes = analyze_rows(program, inputs)
        if (key := (model_index, id(analysis))) not in self._prefixes:
            split = find_prefix_split(program, model.params, inputs, analysis, sizes)
            # Activations for each token include the padding, whose cost exceeds what the cache saves.
            is_tokenwise = split and any(analysis.values[name].ndim == 3 for name in split.prefix.graph.outputs)
            if is_tokenwise and _is_packed(plan_bucketed_call(model, inputs, used_outputs)):
                split = None
            self._prefixes[key] = split and _CachedPrefix(replace_program(model, split.prefix), split.suffix)
        return self._prefixes[key]


def _is_packed(plan: Any) -> bool:
    return plan is not None and plan.bucket.kind == "packed"
