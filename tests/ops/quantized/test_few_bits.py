"""Products on weights that stay packed."""

import jax
import numpy as np
import pytest

from onnx_jax import lora, to_jax
from tests.support import (
    MICROSOFT,
    Initializer,
    assert_close,
    assert_matches_reference,
    build_single_node_model,
    compute_weighted_sum,
    draw_normal,
    parse_model,
)


def create_bytes(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize(
    ("bits", "block_size", "has_zeros"), [(4, 32, False), (4, 128, True), (8, 16, True), (2, 32, False)]
)
def test_values_and_gradients_match_for_any_row_count(rows, bits, block_size, has_zeros):
    blocks = -(-200 // block_size)
    stored = [create_bytes(24, blocks, block_size * bits // 8), draw_normal(24, blocks) / 9]
    stored += [create_bytes(24, -(-blocks * bits // 8))] * has_zeros
    sizes = {"K": 200, "N": 24, "bits": bits, "block_size": block_size}
    model, feeds = build_single_node_model(
        "MatMulNBits", x := draw_normal(rows, 200), *map(Initializer, stored), domain=MICROSOFT, **sizes
    )
    fn = assert_matches_reference(model, feeds)
    matrix = np.concatenate([fn(chunk) for chunk in np.resize(np.eye(200, dtype="f"), (-(-200 // rows), rows, 200))])[
        :200
    ]
    assert_close(
        jax.jit(jax.grad(lambda x: compute_weighted_sum(fn(x))))(x),
        jax.grad(lambda x: compute_weighted_sum(x @ matrix))(x),
    )
    assert_close(jax.jit(jax.vmap(fn))(np.stack([x, -x])), np.stack([x, -x]) @ matrix)


def test_a_lora_step_holds_one_float_matrix_at_a_time():
    layers, width = 8, 512
    product = f"com.microsoft.MatMulNBits <K = {width}, N = {width}, block_size = 32>"
    body = " ".join(f"m{i} = {product} (x{i}, w{i}, s{i}) x{i + 1} = Tanh(m{i})" for i in range(layers))
    stored = {f"w{i}": create_bytes(width, width // 32, 16) for i in range(layers)}
    stored |= {f"s{i}": draw_normal(width, width // 32, seed=i) for i in range(layers)}
    text = f"g (float[N, {width}] x0) => (float[N, {width}] x{layers}) {{ {body} }}"
    fn = lora(to_jax(parse_model(text, imports=', "com.microsoft": 1', **stored)))
    step = jax.jit(jax.grad(lambda fn, frozen, x: compute_weighted_sum(fn.replace(frozen=frozen)(x))))
    scratch = step.lower(fn, fn.frozen, draw_normal(8, width)).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 3.5 * 4 * width**2


def test_buckets_share_one_packed_copy_of_a_weight(compilations):
    product = "com.microsoft.MatMulNBits <K = 64, N = 24, block_size = 32>"
    text = f"g (float[N, L, 64] x) => (float[N, L, 24] y) {{ y = {product} (x, w, s) }}"
    model = parse_model(text, imports=', "com.microsoft": 1', w=create_bytes(24, 2, 16), s=draw_normal(24, 2))
    fn = to_jax(model)
    fn(draw_normal(2, 3, 64))
    count = len(compilations)
    y = fn(x := draw_normal(2, 5, 64))
    assert len(compilations) == count + 1  # the padded graph, and no second program that packs
    assert_close(y, to_jax(model)(x))
