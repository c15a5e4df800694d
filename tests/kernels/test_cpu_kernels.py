"""The CPU implementations for large arrays, forced on small arrays and compared with the default implementations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx_jax import to_jax
from onnx_jax._kernels import barrier, chunks
from onnx_jax._kernels.matmul import matmul
from onnx_jax._ops.internal import regions
from tests.model import architectures
from tests.support import (
    Initializer,
    assert_close,
    build_single_node_model,
    compute_weighted_sum,
    draw_normal,
    parse_model,
    run_reference,
)


def build_attention(steps, mask_shape, batch=2, heads=3):
    model = parse_model(
        f"""g (float[{batch}, {heads}, 6, 4] q) => (float[{batch}, {heads}, 6, 5] y) {{
            s = MatMul(q, keys)  {steps}  y = MatMul(p, values)
        }}""",
        keys=draw_normal(batch, heads, 4, 7),
        values=draw_normal(heads, 7, 5),
        mask=draw_normal(*mask_shape),
        scale=np.float32(0.5),
    )
    return model, {"q": draw_normal(batch, heads, 6, 4)}


def build_shared_queries():
    """Return attention whose softmax axis, 2, is the last axis of the queries but not of the scores."""
    model = parse_model(
        """g (float[3, 6, 4] q) => (float[2, 3, 6, 5] y) {
            s = MatMul(q, k)  p = Softmax <axis = 2> (s)  y = MatMul(p, v)
        }""",
        k=draw_normal(2, 3, 4, 7),
        v=draw_normal(7, 5),
    )
    return model, {"q": draw_normal(3, 6, 4)}


def build_conv_blocks(final_nodes):
    model = parse_model(
        f"""g (float[4, 3, 9, 8] x) => (float[N, C, H, W] y) {{
            a = Conv <pads = [1, 1, 1, 1]> (x, stem)  b = Relu(a)
            c = Conv <pads = [1, 1, 1, 1], group = 4> (b, depthwise)
            m = GlobalAveragePool(c)  g = Sigmoid(m)  d = Mul(c, g)  e = Add(d, b)  f = Conv(e, point)  {final_nodes}
        }}""",
        stem=draw_normal(4, 3, 3, 3) / 5,
        depthwise=draw_normal(4, 1, 3, 3) / 3,
        point=draw_normal(2, 4, 1, 1),
        by_image=draw_normal(4, 1, 1, 1),
    )
    return model, {"x": draw_normal(4, 3, 9, 8)}


MASKED = "t = Mul(s, scale)  u = Add(t, mask)  p = Softmax <axis = {}> (u)"
MODELS = architectures.BUILDERS | {
    "attention": lambda: build_attention(MASKED.format(-1), (2, 1, 1, 7)),
    "attention with a bias by head": lambda: build_attention(
        "t = Tanh(s)  u = Add(mask, t)  p = Softmax(u)", (3, 6, 7)
    ),
    "attention with one head": lambda: build_attention(MASKED.format(3), (6, 7), batch=1, heads=1),
    "softmax over queries": lambda: build_attention(MASKED.format(2), (7,)),
    "softmax over the batch": lambda: build_attention(MASKED.format(0), (7,)),
    "softmax over shared queries": build_shared_queries,
    "images": lambda: build_conv_blocks("y = Concat <axis = 1> (f, e)"),
    "images with per-image weights": lambda: build_conv_blocks("y = Mul(f, by_image)"),
    "images with softmax over the batch": lambda: build_conv_blocks("n = Softmax <axis = 0> (f)  y = Add(n, f)"),
    "embedding": lambda: build_single_node_model(
        "Gather", Initializer(draw_normal(40, 3)), np.array([[5, 0, 5], [-1, 39, 7]])
    ),
    "one row": lambda: build_single_node_model("Gemm", draw_normal(1, 5), Initializer(draw_normal(3, 5)), transB=1),
}


def compute_derivatives(fn, feeds):
    """Return the outputs, the JVP, the gradient, a Hessian-vector product, and `vmap` over inputs and over weights."""
    floats = {name: value for name, value in feeds.items() if value.dtype == np.float32}

    def apply_model(point):
        return fn.apply(point[0], **feeds | point[1])

    point = fn.params, floats
    direction = jax.tree.map(lambda leaf: draw_normal(*leaf.shape, seed=3) / 10, point)
    pair = jax.tree.map(lambda a, b: jnp.stack([a, a + b]), point, direction)
    mapped_outputs = jax.vmap(lambda inputs: apply_model((point[0], inputs)), axis_size=2)(pair[1])
    gradient = jax.grad(lambda point: compute_weighted_sum(apply_model(point)))
    gradients, hessian_products = jax.jvp(gradient, (point,), (direction,))
    mapped_gradients = jax.vmap(gradient)(pair)
    flat = (
        jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (gradients, hessian_products, mapped_gradients)
    )
    return jax.tree.leaves([jax.jvp(apply_model, (point,), (direction,)), mapped_outputs, *flat])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_cpu_implementation_matches_default(name, monkeypatch):
    model, feeds = MODELS[name]()
    expected = jax.jit(lambda fn: compute_derivatives(fn, feeds))(to_jax(model))
    monkeypatch.setattr(barrier, "_MIN_ELEMENTS", 1)
    monkeypatch.setattr(chunks, "CACHE_BUDGET_BYTES", 200)
    monkeypatch.setattr(regions, "_MIN_CHUNKED_BYTES", 1)
    jax.clear_caches()
    fn = to_jax(model)
    assert_close(jax.tree.leaves(fn(**feeds)), run_reference(model, feeds))
    assert_close(jax.jit(lambda fn: compute_derivatives(fn, feeds))(fn), expected, 1e-4)
    if name in ("attention", "attention with one head", "images"):
        assert "stablehlo.while" in jax.jit(fn).lower(**feeds).as_text()
    jax.clear_caches()


def get_scratch_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_long_attention_does_not_materialize_all_scores():
    shape = (1, 8, 2048, 16)
    fn = to_jax(parse_model("g (float[B,H,S,D] q, float[B,H,D,S] k, float[B,H,S,D] v) => (float[B,H,S,D] y) {"
                      "s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"))  # fmt: skip
    q = np.zeros(shape, np.float32)
    assert get_scratch_bytes(jax.grad(lambda q, k, v: fn(q, k, v).sum(), (0, 1, 2)), q, q.mT, q) < 8 * 2048**2 * 4 / 2


def test_out_of_range_index_adds_no_embedding_gradient():
    model, _ = build_single_node_model("Gather", Initializer(draw_normal(4096, 4)), np.zeros(3, np.int64))
    fn = to_jax(model)
    (gradient,) = jax.jit(jax.grad(lambda fn, ids: fn(ids).sum()))(fn, np.array([4095, 4096, -1])).params.values()
    assert_close(gradient, np.repeat(2 * (np.arange(4096, dtype=np.float32)[:, None] == 4095), 4, 1).astype(np.float32))


@pytest.mark.usefixtures("cpu_features")
@pytest.mark.parametrize("rows", [3, 8, 20, 130])
def test_matmul_and_vjp_in_each_layout(rows):
    def compute_values_and_vjps(product, a, b):
        return [(y, *vjp(y)) for y, vjp in (jax.vjp(product, a, b), jax.vjp(partial(product, transpose_b=True), a, b))]

    def multiply_by_default(a, b, transpose_b=False):
        return a @ (b.T if transpose_b else b)

    a, b = draw_normal(rows, 96), draw_normal(96, 96, seed=1)
    assert_close(
        *(
            jax.tree.leaves(jax.jit(partial(compute_values_and_vjps, implementation))(a, b))
            for implementation in (matmul, multiply_by_default)
        )
    )


@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_recurrent_gradient_is_equal_in_both_layouts(op_type, gates):
    weights = Initializer(draw_normal(1, gates * 64, 4) / 2), Initializer(draw_normal(1, gates * 64, 64) / 8)
    model, feeds = build_single_node_model(op_type, draw_normal(5, 9, 4), *weights, hidden_size=64)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "batch"
    fn, x = to_jax(model), feeds["x0"]
    gradient = jax.jit(jax.grad(lambda params, x: jnp.square(fn.apply(params, x)).sum()))
    summed = jax.tree.map(lambda *parts: sum(parts), *(gradient(fn.params, chunk) for chunk in np.split(x, 3, 1)))
    assert_close(jax.tree.leaves(gradient(fn.params, x)), jax.tree.leaves(summed), 1e-4)


def test_recurrent_gradient_reuses_the_gate_buffer():
    model, feeds = build_single_node_model(
        "LSTM", draw_normal(200, 16, 4), Initializer(draw_normal(1, 256, 4)), Initializer(draw_normal(1, 256, 64))
    )
    gate_bytes = 200 * 16 * 256 * 4
    assert get_scratch_bytes(jax.grad(lambda fn, x: fn(x).sum()), to_jax(model), feeds["x0"]) < 2.2 * gate_bytes


def test_empty_sequence_has_zero_gradient():
    model, feeds = architectures.build_recurrent()
    gradient = jax.grad(lambda fn: fn(feeds["x"][:0]).sum())(to_jax(model))
    assert gradient.params and not any(leaf.any() for leaf in gradient.params.values())
