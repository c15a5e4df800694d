"""Find the repeated blocks of a graph, such as the layers of a transformer, so that they can share one trace."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_jax._frontend.bind import EXPANDED
from onnx_jax._ir.graph import Graph, Node
from onnx_jax._ir.traits import Trait

Span = tuple[int, int]
"""The start and the end of a range of node indices."""

_MIN_PERIOD, _MAX_PERIOD = 8, 1024
"""The range of the number of nodes from the start of one repetition to the start of the next."""
_MAX_COMPARED_BYTES = 2**20
MIN_SEPARATE_COPIES = 16
"""With fewer copies of a block, the additional kernels at its boundaries cost as much as separate compilation saves."""


@dataclass(frozen=True, eq=False)
class Template:
    """The identity of a group of equal blocks."""

    copy_count: int


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive nodes. Blocks with the same `template` compute the same function from `inputs` to `outputs`."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    template: Template | None = None
    """None for nodes that are not repeated."""


def split_into_blocks(graph: Graph, static_names: Collection[str]) -> list[Block]:
    """Return the nodes of `graph` as consecutive blocks. `static_names` are the values that run on the host."""
    nodes, token_ids = graph.nodes, _create_numbering()
    if len(nodes) < 2 * _MIN_PERIOD:
        return [Block(nodes)]
    tokens = [token_ids(describe_node(node, static_names)) for node in nodes]
    # The tokens only suggest where to split. Blocks are equal if the edges between their nodes are equal too.
    spans_by_structure = defaultdict(list)
    last_reads = {name: index for index, node in enumerate(nodes) for name in node.reads}
    repeats = _find_tandem_repeats(np.array(tokens), _count_live_values(nodes, last_reads, static_names))
    for start, end in _isolate_in_place_nodes(nodes, repeats):
        get_number = _create_numbering()
        edges = tuple(get_number(name) for node in nodes[start:end] for name in (*node.reads, *node.outputs))
        spans_by_structure[tuple(tokens[start:end]), edges].append((start, end))
    last_reads |= dict.fromkeys(graph.outputs, len(nodes))
    repeated: dict[int, Block] = {}
    for spans in spans_by_structure.values():
        if len(spans) > 1:
            repeated |= _create_equal_blocks(nodes, spans, last_reads)
    blocks, position = [], 0
    for start in sorted(repeated):
        blocks += [Block(nodes[position:start]), repeated[start]]
        position = start + len(repeated[start].nodes)
    return [block for block in (*blocks, Block(nodes[position:])) if block.nodes]


def _create_equal_blocks(
    nodes: tuple[Node, ...], spans: Sequence[Span], last_reads: dict[str, int]
) -> dict[int, Block]:
    """Return a block for each of `spans`, by start index. All have the outputs that are read after any of them."""
    produced = {(start, end): [name for node in nodes[start:end] for name in node.outputs] for start, end in spans}
    is_live = np.any([[last_reads.get(name, 0) >= end for name in names] for (_, end), names in produced.items()], 0)
    template, blocks = Template(len(spans)), {}
    for (start, end), names in produced.items():
        inputs, outputs = Graph((), (), nodes[start:end]).captured, filter(None, itertools.compress(names, is_live))
        blocks[start] = Block(nodes[start:end], inputs, tuple(outputs), template)
    return blocks


def _isolate_in_place_nodes(nodes: Sequence[Node], spans: Iterable[Span]) -> Iterator[Span]:
    """Split `spans` so that a node that updates a buffer in place has a span of its own."""
    for start, end in spans:
        indices = [index for index in range(start, end) if nodes[index].has_trait(Trait.IN_PLACE)]
        yield from itertools.pairwise(sorted({start, end, *indices, *(index + 1 for index in indices)}))


def _count_live_values(nodes: Sequence[Node], last_reads: dict[str, int], static_names: Collection[str]) -> np.ndarray:
    """Return, for each index, the number of traced values that earlier nodes produce and this or later nodes read."""
    changes = np.zeros(len(nodes) + 1, int)
    for index, node in enumerate(nodes):
        for name in node.outputs:
            if name in last_reads and name not in static_names:
                changes[index + 1] += 1
                changes[last_reads[name] + 1] -= 1
    return np.cumsum(changes)


def _find_tandem_repeats(tokens: np.ndarray, live_counts: np.ndarray) -> Iterator[Span]:
    """Yield the disjoint spans of equal and adjacent subsequences of `tokens`, from the runs that save the most.

    The spans of a long run start where `live_counts` is lowest, even if that leaves one repetition out.
    """
    runs = []
    for period in range(_MIN_PERIOD, min(_MAX_PERIOD, len(tokens) // 2) + 1):
        mismatches = np.concatenate([[-1], np.flatnonzero(tokens[period:] != tokens[:-period]), [len(tokens) - period]])
        match_counts = np.diff(mismatches) - 1
        for index in np.flatnonzero(match_counts >= period):
            runs.append((int(match_counts[index]), period, int(mismatches[index]) + 1))
    is_covered = np.zeros(len(tokens), bool)
    for match_count, period, start in sorted(runs, key=lambda run: (-(run[0] // run[1]) * run[1], run[1])):
        end = start + period + match_count
        if not is_covered[start:end].any():
            is_covered[start:end] = True
            if end - start >= MIN_SEPARATE_COPIES * period:
                start += int(np.argmin(live_counts[start + period : start + 2 * period]))
            yield from itertools.pairwise(range(start, end + 1, period))


def _is_shareable(node: Node) -> bool:
    """Return whether a trace of `node` depends only on its attributes and inputs, and has a bounded size."""
    operator = node.operator
    if operator.custom or operator.host or operator.expands or operator is EXPANDED or not operator.jittable:
        return False
    if node.subgraphs and not node.layer:  # control flow may unroll, which the budget of a trace must count
        return False
    return all(_is_shareable(inner) for graph in node.subgraphs.values() for inner in graph.nodes)


def list_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Return `nodes` and the nodes of their subgraphs, in an order that equal blocks share."""
    return list(Graph((), (), tuple(nodes)).walk_nodes())


def _create_numbering() -> Callable[[Hashable], int]:
    """Return a function that numbers its distinct arguments in order of first appearance, from "" as 0."""
    numbers: dict[Hashable, int] = {"": 0}
    return lambda key: numbers.setdefault(key, len(numbers))


def describe_node(root: Node, static_names: Collection[str]) -> Hashable:
    """Return a key that is equal for shareable nodes that differ only in their names and those of their values."""
    if not _is_shareable(root):
        return root
    get_number = _create_numbering()
    for name in root.reads:
        get_number(name)

    def describe_operation(node: Node) -> Hashable:
        names = (node.inputs, node.attribute_inputs.values(), node.outputs)
        return (
            node.operator,
            tuple(node.attribute_inputs),
            *(tuple(map(get_number, group)) for group in names),
            any(name in static_names for name in node.outputs),
            *((key, describe_attribute(value)) for key, value in node.attributes.items()),
        )

    def describe_attribute(value: Any) -> Hashable:
        if isinstance(value, Graph):
            inputs, nodes = tuple(map(get_number, value.inputs)), tuple(map(describe_operation, value.nodes))
            return Graph, inputs, nodes, tuple(map(get_number, value.outputs))
        if isinstance(value, tuple | list):
            return type(value), *map(describe_attribute, value)
        return describe_constant(value)

    return describe_operation(root)


def describe_constant(value: Any) -> Any:
    """Return a key that is equal only for interchangeable values. It may hold an `id`, so `value` must outlive it."""
    if value is None or isinstance(value, int | str | bytes | np.dtype):
        return type(value), value
    if isinstance(value, float | np.generic | np.ndarray):
        array = np.asarray(value)
        if array.dtype != object and array.nbytes <= _MAX_COMPARED_BYTES:
            return type(value), array.dtype, array.shape, array.tobytes()
    return id(value)
