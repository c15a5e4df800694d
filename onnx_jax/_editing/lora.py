"""`lora`: train low-rank adapters and leave the weights as they are."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import jax
import numpy as np

from onnx_jax._analysis.layers import Product, Weight
from onnx_jax._base import dtypes
from onnx_jax._base.errors import InputError
from onnx_jax._editing.modules import Slot, SlotGroups, find_slots
from onnx_jax._io import editing
from onnx_jax._ir.layer import Quantize
from onnx_jax._model.inputs import require_positive_integers
from onnx_jax._model.model import Model, get_program
from onnx_jax._model.program import Program
from onnx_jax._model.quantization import get_values
from onnx_jax._model.weights import Trainable, copy_array, select_weights
from onnx_jax._passes.transforms.adapters import Adapter, can_add_nodes, get_working_dtype


def lora(
    fn: Model,
    rank: int = 8,
    *,
    alpha: float | None = None,
    targets: Trainable | None = None,
    dropout: float = 0.0,
    trainable: Trainable = (),
    seed: int = 0,
) -> Model:
    """Return a model that starts equal to `fn`, and whose `params` are low-rank adapters.

        tuned = fit(lora(fn, rank=8), loss, batches, steps=200).model
        tuned.save("tuned.onnx")

    Saving merges the adapters into float and statically quantized weights, and saves the others as nodes.

    Args:
        fn: Any model with Linear or Conv layers, fused or quantized or not.
        rank: The rank of each weight's change.
        alpha: The change is scaled by `alpha / rank`. By default that is one.
        targets: The weights to adapt: parts of dotted or slashed names such as "q_proj", globs over the names of
            weights and nodes, or a predicate. By default all learned ones but depthwise kernels and float weights
            that have another use, such as a tied embedding.
        dropout: The fraction of an adapter's inputs that is dropped in `fit` and in training mode.
        trainable: Weights to train in full beside the adapters, such as a new head.
        seed: The seed for the adapters' initial values.
    """
    program = get_program(fn)
    require_positive_integers(rank=rank)
    if alpha is not None and not (isinstance(alpha, int | float) and math.isfinite(alpha) and alpha):
        raise InputError(f"alpha must be a finite number other than zero, got {alpha!r}")
    if not (isinstance(dropout, int | float) and 0 <= dropout < 1):
        raise InputError(f"dropout must be at least zero and below one, got {dropout!r}")
    floats = [name for name, (_, dtype) in program.specs.items() if dtypes.is_trainable(dtype)]
    fully_trained = select_weights(trainable, program.graph, fn.params, floats, program.classifications)
    check_unadapted(program)
    groups = select_adaptable_slots(program, find_slots(program))
    candidates = [(whole, parts) for whole, parts in groups if whole.layers[0].weight.name not in fully_trained]
    rng, scale = np.random.default_rng(seed), (alpha or rank) / rank
    plans = [(slot, create_adapter(program, slot, scale, dropout)) for slot in _select_slots(fn, candidates, targets)]
    return attach_adapters(
        fn, [(slot, adapter, adapter.create_initial_factors(rank, rng)) for slot, adapter in plans], fully_trained
    )


def check_unadapted(program: Program) -> None:
    if program.adapters:
        raise InputError("the model has adapters already: train those, or start from to_jax(fn.to_onnx())")


def select_adaptable_slots(program: Program, groups: SlotGroups) -> SlotGroups:
    """Return those of `groups` whose adapters could be saved."""
    return [
        (slot, parts)
        for slot, parts in groups
        if _can_merge(program, slot) or all(can_add_nodes(program.layers, layer) for layer in slot.layers)
    ]


def create_adapter(program: Program, slot: Slot, scale: float, dropout: float) -> Adapter:
    weight, merges = slot.layers[0].weight, _can_merge(program, slot)
    is_inside = merges and is_quantized(program, weight)
    quantization = program.quantized_weights.get(weight.name) if is_inside else None
    if is_inside and dropout:
        raise InputError(f"the adapter of {weight.name!r} is merged before its rounding, so it can have no dropout")
    return replace(
        Adapter.from_layer(slot.layers[0]),
        merges=merges,
        is_inside=is_inside,
        quantization=quantization,
        scale=scale,
        dropout=dropout,
        part=slot.part,
        module="".join(slot.modules[:1]),
    )


def attach_adapters(
    fn: Model, plans: Sequence[tuple[Slot, Adapter, Sequence[np.ndarray]]], fully_trained: Collection[str] = ()
) -> Model:
    """Return `fn` with the adapters of `plans`, each of which comes with the values of its two factors."""
    program, x64 = get_program(fn), jax.config.jax_enable_x64
    create_name = editing.create_name_generator({*program.graph.file_names, *program.source.constants})
    adapters, factors, constants = [], dict[str, jax.Array](), get_values(fn)
    for slot, adapter, values in plans:
        name = ".".join([adapter.weight.name, *map(str, (adapter.part or adapter.weight.columns or ())[:1])])
        names, dtype = (
            (create_name(f"{name}.lora_a"), create_name(f"{name}.lora_b")),
            get_working_dtype(slot.layers[0].dtype),
        )
        if adapter.quantization and dtypes.is_integer(program.specs[adapter.quantization.name][1]):
            adapter = replace(adapter, quantization=program.add_scale_policy(adapter.quantization, constants))
        adapters.append(replace(adapter, down=names[0], up=names[1]))
        factors |= {name: copy_array(value.astype(dtype), x64) for name, value in zip(names, values, strict=True)}
    if not all(adapter.merges for adapter in adapters):
        editing.check_opset(program.document.skeleton)
    program = program.with_adapters(tuple(adapters), {name: (x.shape, x.dtype) for name, x in factors.items()})
    return Model.create(program, factors | fn.params | fn.frozen, {*factors, *fully_trained}, like=fn)


def _select_slots(
    fn: Model, candidates: Sequence[tuple[Slot, Sequence[Slot]]], targets: Trainable | None
) -> list[Slot]:
    """Return the slots among `candidates`, whole or in parts, that `targets` selects."""
    program, aliases = get_program(fn), defaultdict[str, list[str]](list)
    for whole, parts in candidates:
        modules = (name for slot in (whole, *parts) for name in slot.modules)
        aliases[whole.layers[0].weight.name] += [*(layer.node.name for layer in whole.layers), *modules]
    params = fn.params
    learned = dict.fromkeys(name for name in aliases if name in params or program.classifications[name].role.is_learned)
    patterns = [] if targets is None or callable(targets) else [targets] if isinstance(targets, str) else list(targets)
    selected, matched_patterns = [], set[str]()
    for whole, parts in candidates:
        name, slots = whole.layers[0].weight.name, parts or [whole]
        if name in patterns:
            selected.append(whole)
            matched_patterns.add(name)
        if name not in learned:
            continue
        if targets(name) if callable(targets) else targets is None and _is_default_target(program, whole):
            selected += slots
        for slot in slots:
            nodes = (*(layer.node for layer in slot.layers), *program.graph.consumers[name])
            names = [name, *(node.name for node in nodes), *slot.modules]
            matches = {pattern for pattern in patterns if any(_matches_pattern(pattern, alias) for alias in names)}
            if name not in patterns and matches - aliases.keys():
                selected.append(slot)
            matched_patterns |= matches
    unmatched = [pattern for pattern in patterns if pattern not in matched_patterns]
    # This raises for the first pattern that has no match.
    select_weights(unmatched, program.graph, learned, aliases, program.classifications, "targets", aliases)
    if not selected:
        raise InputError("there is no MatMul, Gemm or Conv weight to adapt; name depthwise or tied ones in targets=")
    return selected


def _is_default_target(program: Program, slot: Slot) -> bool:
    layer = slot.layers[0]
    is_depthwise = layer.groups > 1 and layer.weight.shape[1] == 1
    return (layer.weight.is_quantized or _can_merge(program, slot)) and not is_depthwise


def _matches_pattern(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or f".{pattern}.".replace("/", ".") in f".{name}.".replace("/", ".")


def is_quantized(program: Program, weight: Weight) -> bool:
    return weight.is_quantized or any(quantization.name == weight.name for quantization in program.quantizations)


def has_exclusive_weight(program: Program, layers: Sequence[Product]) -> bool:
    """Return whether the one stored weight of `layers` affects those and nothing else."""
    graph, values = program.layers, {name for layer in layers for name in layer.path}
    own = {layer.node for layer in layers} | {graph.producers[name] for name in values - {layers[0].weight.name}}
    uses = [
        node for name in values for node in graph.consumers[name] for operand in node.value_inputs if operand == name
    ]
    return values.isdisjoint(graph.results) and own.issuperset(uses) and len(uses) == len(own)


def _can_merge(program: Program, slot: Slot) -> bool:
    """Return whether to merge an adapter into the stored weight of `slot`."""
    layers, weight = slot.layers, slot.layers[0].weight
    if weight.name in program.tied.values():
        return False
    is_float = dtypes.is_trainable(program.specs[weight.name][1])
    if is_quantized(program, weight) and not any(
        quantization.name == weight.name for quantization in program.quantizations
    ):
        # Nodes beside a layer between fixed scales would keep a runtime from using its integer kernel.
        is_static = all(_has_fixed_scales(program, layer) for layer in layers)
        if not (is_static and (is_float or weight.name in program.quantized_weights)):
            return False
    return has_exclusive_weight(program, layers)


def _has_fixed_scales(program: Program, layer: Product) -> bool:
    before = program.layers.producers.get(layer.x[0])
    scales = layer.x[1:2] or (before.get_inputs("scale") if before and isinstance(before.layer, Quantize) else ())
    return any(name in program.source.constants for name in scales)
