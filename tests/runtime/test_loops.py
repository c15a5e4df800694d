"""Loops are not unrolled, however an exporter writes their induction variables, slices and sequences."""

import jax
import numpy as np
import optax
import pytest

from onnx_jax import DataDependenceError, NodeError, fit, to_jax
from tests.runtime.test_control_flow import assert_gradient
from tests.support import (
    as_list,
    assert_close,
    assert_matches_reference,
    compute_weighted_sum,
    draw_normal,
    parse_model,
)

pytestmark = pytest.mark.filterwarnings("error")

X = draw_normal(20, 2) / 2
CONSTANTS = {
    "go": True,
    "no": False,
    "zero": 0,
    "one": 1,
    "two": 2,
    "zeros": [0],
    "ones": [1],
    "twos": [2],
    "back": [-1],
    "many": 100,
    "start": np.float32([0.5, 1.5]),
    "w": np.float32([0.9, 0.8]),
    "small": np.float32(1e-3),
    "float_zero": np.float32(0),
}
STEP = "m = Mul(h, w) a = Add(m, u) new = Tanh(a)"


def build_counting_loop(body, limit='""', rows="", **constants):
    """Return a Loop that carries a counter `i` from zero and a state `h`. `body` defines `on`, `j` and `new`."""
    return parse_model(
        f"""g (float[T, 2] x) => (float[2] y{rows and ", float[N, 2] rows"}) {{
            shape = Shape(x) length = Gather(shape, zero) first = Gather(x, zero)
            last, y, rows = Loop({limit}, go, zero, start) <body = b (int64 t, bool c, int64 i, float[2] h)
                    => (bool on, int64 j, float[2] new, float[2] row) {{
                {body} row = Neg(new)
            }}>
        }}""",
        **CONSTANTS | constants,
    )


def assert_not_unrolled(model, x=X):
    fn = assert_matches_reference(model, {"x": x})
    assert len(fn.cache) == 1
    assert_close(as_list(jax.jit(fn)(x)), as_list(fn(x)))
    assert jax.jit(jax.grad(lambda x: compute_weighted_sum(fn(x)))).lower(x).as_text().count("stablehlo.tanh") < 6
    assert_gradient(jax.jit(fn), x)
    batch = as_list(jax.jit(jax.vmap(fn))(np.stack([x, -x])))
    assert_close([output[1] for output in batch], as_list(fn(-x)))
    return fn


EXITS = {
    "counter": "on = Less(j, length)",
    "iteration index": "next = Add(t, one) done = GreaterOrEqual(next, length) on = Not(done)",
    "in floats": "p = Cast <to = 1> (j) q = Cast <to = 1> (length) on = Less(p, q)",
    "shape of an inner value": "doubled = Add(x, x) s = Shape(doubled) n = Gather(s, zero) on = Less(j, n)",
}


@pytest.mark.parametrize("limit", ['""', "many", "two"])
@pytest.mark.parametrize("condition", EXITS)
def test_exit_condition_on_induction_variables_and_shapes_becomes_a_scan(condition, limit):
    assert_not_unrolled(
        build_counting_loop(f"j = Add(i, one) u = Gather(x, i) {STEP} {EXITS[condition]}", limit, rows="yes")
    )


ACCESSES = {
    "slice": "high = Add(low, ones) part = Slice(x, low, high, zeros) u = Squeeze(part, zeros)",
    "from the end": "p = Sub(back, low) q = Add(p, back) part = Slice(x, p, q, zeros, back) u = Squeeze(part, zeros)",
    "window": "p = Div(low, twos) q = Add(p, twos) part = Slice(x, p, q) u = ReduceSum <keepdims = 0> (part, zeros)",
    "range": "r = Range(i, j, one) part = Gather(x, r) u = Squeeze(part, zeros)",
    "sequence": "parts = SplitToSequence <keepdims = 0> (x) u = SequenceAt(parts, i)",
    "of the state": "p = Mod(low, twos) q = Add(p, ones) part = Slice(h, p, q) v = Gather(x, i) u = Mul(v, part)",
    "scatter": "p = Mod(low, twos) v = Gather(x, i) u = ScatterElements(v, p, fill)",
}


@pytest.mark.parametrize("access", ACCESSES)
def test_indexing_by_an_induction_variable_is_not_unrolled(access):
    body = f"j = Add(i, one) on = Less(j, length) low = Unsqueeze(i, zeros) {ACCESSES[access]} {STEP}"
    assert_not_unrolled(build_counting_loop(body, fill=np.float32([0.25])))


def test_a_slice_that_grows_is_unrolled():
    access = "high = Unsqueeze(j, zeros) part = Slice(x, zeros, high) u = ReduceSum <keepdims = 0> (part, zeros)"
    fn = assert_matches_reference(
        build_counting_loop(f"j = Add(i, one) on = Less(j, length) {access} {STEP}"), {"x": X}
    )
    assert_close(jax.jit(fn)(X), fn(X))


def test_trip_count_input_compiles_once_per_value(compilations):
    model = parse_model(
        """g (float[T, 2] x, int64 n) => (float[2] y) {
            y = Loop(n, go, start) <body = b (int64 t, bool c, float[2] h) => (bool c, float[2] new) {
                low = Unsqueeze(t, zeros) high = Add(low, ones) part = Slice(x, low, high) u = Squeeze(part, zeros)
                m = Mul(h, w) a = Add(m, u) new = Tanh(a)
            }>
        }""",
        **CONSTANTS,
    )
    for count in (20, 7):
        compilations.clear()
        fn = assert_matches_reference(model, {"x": X, "n": np.array(count)})
        fn(-X, count)
        assert len(compilations) == 1


def test_out_of_range_induction_variable_raises():
    with pytest.raises(NodeError, match=r"Gather.*out of range"):
        to_jax(build_counting_loop(f"j = Add(i, one) on = Less(j, many) u = Gather(x, i) {STEP}"))(X)


LISTS = {
    "insert at the end": "p = SequenceAt(l, back0) k = SequenceLength(l) {step} out = SequenceInsert(l, new, k)",
    "read an earlier item": "p = SequenceAt(l, t) {step} out = SequenceInsert(l, new)",
    "overwrite": "p = SequenceAt(l, back0) {step} less = SequenceErase(l, t) out = SequenceInsert(less, new, t)",
    "queue": "p = SequenceAt(l, zero) {step} less = SequenceErase(l, zero) out = SequenceInsert(less, new)",
    "prepend": "p = SequenceAt(l, zero) {step} out = SequenceInsert(l, new, zero)",
    "shrink": "p = SequenceAt(l, back0) {step} less = SequenceErase(l) k = SequenceInsert(less, new, zero) "
    "more = SequenceInsert(k, p) out = SequenceErase(more, one)",
}


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["axis = 0", "axis = 1, new_axis = 1"])
@pytest.mark.parametrize("use", LISTS)
def test_sequence_that_the_body_reads_and_writes_is_not_unrolled(use, axes):
    body = LISTS[use].format(step="u = Gather(x, t) m = Mul(p, w) a = Add(m, u) new = Tanh(a)")
    text = f"""g (float[T, 2] x) => (float[] y) {{
        shape = Shape(x) length = Gather(shape, zero) items = SplitToSequence <keepdims = 0> (x)
        all = Loop(length, go, items) <body = b (int64 t, bool c, seq(float[2]) l) => (bool c, seq(float[2]) out) {{
            {body}
        }}>
        y = ConcatFromSequence <{axes}> (all)
    }}"""
    assert_not_unrolled(parse_model(text, back0=-1, **CONSTANTS))


CONVERGING = f"j = Add(i, one) u = Identity(first) {STEP} d = Sub(new, h) e = Abs(d) "
CONVERGING += "error = ReduceMax <keepdims = 0> (e) far = Greater(error, small) early = Less(j, bound)"
BOUNDS = {
    "and": "on = And(early, far)",
    "not or": "late = Not(early) near = Not(far) done = Or(near, late) on = Not(done)",
    "if": "on = If(early) <then_branch = p () => (bool r) { r = Identity(far) }, "
    "else_branch = q () => (bool r) { r = Identity(no) }>",
    "if on data": "on = If(far) <then_branch = p () => (bool r) { r = Less(j, bound) }, "
    "else_branch = q () => (bool r) { r = Identity(no) }>",
    "any": "large = Greater(e, small) both = And(large, early) n = Cast <to = 7> (both) "
    "most = ReduceMax <keepdims = 0> (n) on = Cast <to = 9> (most)",
}


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "bound"), [*((variant, 3) for variant in BOUNDS), ("and", 100), ("if", 100_000)])
def test_a_bound_anywhere_in_the_condition_gives_a_reverse_gradient(variant, bound):
    fn = assert_not_unrolled(build_counting_loop(f"{CONVERGING} {BOUNDS[variant]}", bound=bound))
    gradient = jax.grad(lambda x: compute_weighted_sum(fn(x)))
    assert_close(list(jax.jit(jax.vmap(gradient))(np.stack([X, 3 * X]))), [gradient(X), gradient(3 * X)])


def test_large_trip_count_is_inferred():
    fn = to_jax(
        build_counting_loop(
            "j = Add(i, two) on = Less(j, bound) u = Mul(first, float_zero) new = Add(h, w)", bound=200_000
        )
    )
    assert_close(jax.jit(jax.grad(lambda p: fn.apply(p, X).sum()))(fn.params)["w"], np.float32([1e5, 1e5]))


def test_unbounded_loop_raises_an_error_whose_workarounds_work():
    fn = assert_matches_reference(build_counting_loop(f"{CONVERGING} on = Identity(far)", bound=0), {"x": X})

    def compute_loss(x):
        return compute_weighted_sum(fn(x))

    for function in (jax.jit(jax.grad(compute_loss)), jax.grad(jax.jit(compute_loss))):
        with pytest.raises(DataDependenceError, match=r"Loop.*no reverse gradient.*jacfwd"):
            function(X)
    assert_close(jax.jit(jax.jacfwd(compute_loss))(X), jax.grad(compute_loss)(X), 1e-4)
    run = fit(fn, lambda fn, x: (fn(x) ** 2).sum(), [X] * 3, optimizer=optax.sgd(0.05), progress=False)
    assert run.losses[-1] < run.losses[0]
