"""Weight prepacking: separate the work that depends only on weights, so that it is done once for fixed weights."""

from collections.abc import Collection, Container, Iterator
from dataclasses import replace

from onnx_jax._frontend.bind import create_standard_node
from onnx_jax._ir.dataflow import find_descendants
from onnx_jax._ir.graph import (
    Graph,
    Node,
    create_internal_node,
    eliminate_dead_code,
    find_constant_nodes,
    find_constant_values,
)
from onnx_jax._ir.layer import Conv, Linear, Norm, Recurrent
from onnx_jax._ir.operator import Operator
from onnx_jax._ir.traits import Trait
from onnx_jax._ops.internal import prepacking

_BLOCK_SIZES = ("K", "N", "bits", "block_size")


def pack_weights(
    graph: Graph, constants: Collection[str], converted: Container[str] | None, transposed: Container[Node]
) -> Graph:
    """Insert nodes that convert weights to the layouts that the kernels read, for `split_packing` to hoist.

    `converted` names the matrices that products read in another dtype. None means all. The products `transposed`
    read a transposed copy.
    """
    constant_values = find_constant_values(graph, constants)

    def select_packer(node: Node) -> tuple[Operator, dict[str, bool]] | None:
        layer = node.layer
        if layer is None or layer.form != "float":
            return None
        if isinstance(layer, Linear) and (converted is None or node.inputs[1] in converted):
            return prepacking.PACK_MATRIX, {"flip": bool(node.attributes.get("transB"))}
        operator = {Conv: prepacking.PACK_KERNEL, Recurrent: prepacking.PACK_DIRECTIONS}.get(type(layer))
        return (operator, {}) if operator else None

    def insert_packers(node: Node) -> Iterator[Node]:
        if (
            node.has_trait(Trait.LOW_BIT_PRODUCT)
            and not node.get_inputs("groups")
            and constant_values.issuperset(node.inputs[1:3])
        ):
            operands, packed_name = node.get_inputs("b", "scales", "zero_points"), f"{node.output}:packed integers"
            sizes = {"bits": 4} | {key: node.attributes[key] for key in _BLOCK_SIZES if key in node.attributes}
            yield create_internal_node(prepacking.PACK_LOW_BIT, operands, packed_name, node.name, **sizes)
            node = replace(node, inputs=(node.inputs[0], packed_name, *node.inputs[2:]))
        elif node in transposed:
            packed_name = f"{node.output}:transposed matrix"
            yield create_internal_node(prepacking.PACK_MATRIX, node.inputs[1:2], packed_name, node.name, flip=True)
            options = {**node.attributes, "transB": int(not node.attributes.get("transB"))}
            node = create_standard_node(
                "Gemm", (node.inputs[0], packed_name, *node.inputs[2:]), node.output, node.name, **options
            )
        elif node.layer and (packer := select_packer(node)):
            inputs, attributes = list(node.inputs), dict(node.attributes)
            for position, (parameter, name) in enumerate(node.operator.label_inputs(node.inputs)):
                if parameter in node.layer.kernels and name in constant_values:
                    inputs[position] = f"{node.output}:packed input {position}"
                    attributes.pop("transB", None)
                    yield create_internal_node(packer[0], [name], inputs[position], node.name, **packer[1])
            node = replace(node, inputs=tuple(inputs), attributes=attributes)
        yield node

    return graph.rewrite_nodes(insert_packers)


def fold_batch_norms(graph: Graph, constants: Collection[str]) -> Graph:
    """Fold each BatchNorm with constant statistics into the convolution before it."""
    constant_values = find_constant_values(graph, constants)
    replacements = {}
    for conv in graph.walk_nodes():
        norm = graph.get_sole_consumer(conv.output) if conv.layer == Conv() else None
        if norm and _is_foldable(norm) and constant_values.issuperset(operands := norm.inputs[1:] + conv.inputs[1:]):
            folded = f"{norm.output}:folded kernel", f"{norm.output}:folded bias"
            fold = create_internal_node(
                prepacking.FOLD_BATCH_NORM, operands, "", norm.name, epsilon=norm.attributes["epsilon"]
            )
            new_conv = replace(conv, inputs=(conv.inputs[0], *folded), outputs=norm.outputs[:1])
            replacements[norm] = [replace(fold, outputs=folded), new_conv]
    return eliminate_dead_code(graph.replace_nodes(replacements)) if replacements else graph


def _is_foldable(node: Node) -> bool:
    return (
        isinstance(node.layer, Norm)
        and bool(node.layer.running)
        and not node.attributes.get("training_mode")
        and node.attributes.get("spatial", 1) == 1
        and len(node.outputs) == 1
    )


def split_packing(graph: Graph, weights: Collection[str], literals: Collection[str]) -> tuple[Graph, Graph]:
    """Return a graph from the weights to the packed weights, and the remaining graph, which reads those."""
    candidates = find_constant_nodes(graph, {*weights, *literals})

    def get_hoistable_inputs(node: Node) -> tuple[str, ...]:
        # A matrix product reads a transposed operand in place, so a transposed copy would only cost memory.
        consumers = graph.consumers[node.output]
        is_free = node.has_trait(Trait.TRANSPOSE) and all(consumer.layer == Linear() for consumer in consumers)
        return node.reads if node in candidates and not is_free else ()

    derived = find_descendants(graph, weights, get_hoistable_inputs)
    rest = eliminate_dead_code(graph.replace_nodes({node: [] for node in candidates if node.output in derived}))
    packed = tuple(name for name in rest.captured if name in derived and name not in weights)
    return eliminate_dead_code(Graph((), packed, tuple(candidates))), rest
