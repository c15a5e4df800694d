"""Detect non-finite values, and find a loss scale at which float16 gradients have none."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx_jax._ops.core.common import upcast_half

MAX_LOSS_SCALE = 2.0**15
_MAX_GROUPED_ELEMENTS = 2**15
"""Leaves of up to this size are added to those of the same shape, since a reduction for each is slow to compile."""


def search_loss_scale(
    compute_gradients: Callable[[jax.Array], Any], params: Any, initial_scale: jax.Array
) -> tuple[Any, jax.Array]:
    """Halve the loss scale until the gradients are finite, so that no step is skipped. Return both."""

    def halve_scale(carry: tuple[Any, jax.Array, jax.Array]) -> tuple[Any, jax.Array, jax.Array]:
        scale = carry[1] / 2
        gradients = compute_gradients(scale)
        return gradients, scale, ~is_finite(gradients) & (scale > 1 / MAX_LOSS_SCALE)

    carry = (jax.tree.map(jnp.zeros_like, params), 2 * initial_scale, jnp.bool_(True))
    if isinstance(initial_scale, jax.core.Tracer):
        carry = jax.lax.while_loop(lambda carry: carry[2], halve_scale, carry)
    else:
        while carry[2]:  # outside jit, lax.while_loop would be compiled at every step
            carry = halve_scale(carry)
    gradients, scale, _ = carry
    # No scale helps a batch that holds NaN, and the next batch would underflow at the minimum.
    return gradients, jnp.where(scale > 1 / MAX_LOSS_SCALE, scale, initial_scale)


@jax.jit
def is_finite(tree: Any) -> jax.Array:
    groups = defaultdict(list)
    for index, leaf in enumerate(map(upcast_half, jax.tree.leaves(tree))):
        groups[(leaf.shape, leaf.dtype) if leaf.size <= _MAX_GROUPED_ELEMENTS else index].append(leaf)
    return jnp.isfinite(jnp.stack([functools.reduce(jax.lax.add, group).sum() for group in groups.values()])).all()


def contains_nan(tree: Any) -> bool:
    """Arrays on one CPU device are checked in NumPy, which is quicker than compiling a program for one use."""
    leaves = jax.tree.leaves(tree)
    if all([device.platform for device in leaf.sharding.device_set] == ["cpu"] for leaf in leaves):
        return any(np.isnan(np.asarray(leaf)).any() for leaf in leaves)
    return bool(_contains_nan_on_devices(leaves))


@jax.jit
def _contains_nan_on_devices(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isnan(leaf).any() for leaf in leaves]).any()
