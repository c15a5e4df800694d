"""The options of a call that need a separate graph."""

from typing import Literal, NamedTuple

from onnx_jax._ir.graph import Graph


class Variant(NamedTuple):
    training: bool = False
    applies_dropout: bool = False
    """Whether the adapters' dropout is active."""
    overridden: frozenset[str] = frozenset()
    """The initializers that the call overrides."""
    absent: frozenset[str] = frozenset()
    """The inputs of a decoder that the call omits."""
    stage: Literal["", "prompt", "token"] = ""
    """The stage of `generate`, or empty for an ordinary call."""
    row_count: int | None = None
    """The number of rows of each product, in the token stage. It affects only how the weights are packed."""
    rewritten: Graph | None = None
    """Replaces the canonical graph, in a call that runs in a bucket."""


class Rewrite(NamedTuple):
    """The graph that runs in a bucket, or None for the original one, and the names of its outputs."""

    graph: Graph | None
    output_names: tuple[str, ...]
