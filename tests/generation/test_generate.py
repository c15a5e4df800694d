import jax
import numpy as np
import onnx
import optax
import pytest

from onnx_jax import InputError, NodeError, fit, generate, lora, to_jax
from onnx_jax._kernels import matmul_cpu
from onnx_jax._ops.transformer import core
from tests.generation import decoders
from tests.generation.decoders import create_session, decode_greedily, pad_left
from tests.model.networks import build_mlp
from tests.support import assert_close, draw_normal, parse_model, run_reference

PROMPTS = [[3, 9, 1, 20, 7], [11, 2], [5, 5, 8]]
IDS, MASK = pad_left(PROMPTS)
BUILDERS = [
    decoders.build_decomposed,
    decoders.build_merged,
    decoders.build_grouped,
    decoders.build_sliced,
    decoders.build_fused,
]


def test_omitted_cache_is_empty_and_positions_follow_the_mask():
    model = decoders.build_decomposed()
    fn, empty = to_jax(model), np.zeros((3, 2, 0, 16), np.float32)
    feeds = {"input_ids": IDS, "attention_mask": MASK, "position_ids": np.maximum(MASK.cumsum(1) - 1, 0)}
    expected = run_reference(model, feeds | dict.fromkeys(fn.input_names[3:], empty))
    for function in (fn, jax.jit(fn)):
        assert_close(list(function(input_ids=IDS, attention_mask=MASK)), expected)
    with pytest.raises(InputError, match=r"lacks 'past_key_values\.0\.value'"):
        fn(input_ids=IDS, **{"past_key_values.0.key": empty})


@pytest.mark.parametrize("build", BUILDERS)
def test_provided_past_continues_the_sequence(build):
    fn = to_jax(build())
    _, keys, values = fn(IDS[:1, :4])
    outputs = fn(IDS[:1, 4:], **{"past_key_values.0.key": keys, "past_key_values.0.value": values})
    assert_close(outputs["logits"], fn(IDS[:1])["logits"][:, 4:])


@pytest.mark.parametrize("build", BUILDERS)
def test_greedy_tokens_match_onnxruntime_and_lengths_share_a_program(build, compilations):
    model = build()
    fn, session = to_jax(model), create_session(model)
    prompts = PROMPTS if "attention_mask" in fn.input_names else [[1, 2, 3], [9, 8, 7]]
    ids, mask = pad_left(prompts)
    expected = [decode_greedily(session, prompt, 12) for prompt in prompts]
    assert generate(fn, ids, attention_mask=mask, max_new_tokens=12).tolist() == expected
    compilations.clear()
    tokens = generate(fn, np.tile(ids[:1], (len(ids), 2)), max_new_tokens=16)
    assert not compilations and tokens[0].tolist() == decode_greedily(session, prompts[0] * 2, 16)
    jitted = jax.jit(lambda fn, ids, mask: generate(fn, ids, attention_mask=mask, max_new_tokens=12))
    assert jitted(fn, ids, mask).tolist() == expected


@pytest.mark.parametrize("stores_head_transposed", [False, True])
def test_few_rows_read_matrices_from_transposed_copies(stores_head_transposed, monkeypatch):
    model = decoders.build_decomposed()
    if stores_head_transposed:
        (head,) = (node for node in model.graph.node if "head" in node.input)
        head.input[1] = "transposed_table"
        model.graph.node.insert(0, onnx.helper.make_node("Transpose", ["table"], ["transposed_table"]))
    monkeypatch.setattr(matmul_cpu, "_CACHE_ELEMENTS", 1)
    expected = decode_greedily(create_session(model), PROMPTS[0], 12)
    copy_counts = {1: 2, 3: 3, 9: 0} if stores_head_transposed else {1: 3, 3: 4, 9: 0}
    for row_count, copy_count in copy_counts.items():
        fn = to_jax(model)
        assert generate(fn, PROMPTS[:1] * row_count, max_new_tokens=12).tolist() == [expected] * row_count
        assert len(fn._packed) == copy_count


@pytest.mark.parametrize("attributes", ["", ", rotary_interleaved = 1, local_window_size = 4"])
def test_long_cache_is_the_left_operand_and_each_stage_compiles_once(attributes, compilations, monkeypatch):
    monkeypatch.setattr(core, "_MIN_KEY_ELEMENTS", 1)
    model = decoders.build_grouped(attributes=attributes)
    expected = [decode_greedily(create_session(model), prompt, 12) for prompt in PROMPTS]
    assert generate(to_jax(model), IDS, attention_mask=MASK, max_new_tokens=12).tolist() == expected
    names = sorted(event["fun_name"] for event in compilations if "decode" in event["fun_name"])
    assert names == ["jit(_decode_first_token)", "jit(_decode_later_tokens)"]


def test_finished_row_repeats_its_eos_token():
    fn = to_jax(decoders.build_decomposed())
    unlimited = generate(fn, IDS, attention_mask=MASK, max_new_tokens=10).tolist()
    eos_token_ids = [unlimited[0][2], unlimited[1][5]]
    tokens = generate(fn, IDS, attention_mask=MASK, max_new_tokens=10, eos_token_id=eos_token_ids).tolist()
    for row, full_row in zip(tokens, unlimited, strict=True):
        eos_index = next((index for index, token in enumerate(full_row) if token in eos_token_ids), 9)
        assert row == full_row[:eos_index] + [full_row[eos_index]] * (10 - eos_index)


@pytest.mark.parametrize("limits", [{}, {"top_k": 3}, {"top_p": 0.6}])
def test_samples_follow_the_probabilities(limits):
    fn, ids = to_jax(decoders.build_decomposed()), np.tile(IDS[:1], (4000, 1))
    probabilities = np.array(jax.nn.softmax(fn(IDS[:1])["logits"][0, -1] / 20))
    order = np.argsort(-probabilities)
    candidate_count = limits.get("top_k", np.searchsorted(probabilities[order].cumsum(), limits.get("top_p", 2)) + 1)
    probabilities[order[candidate_count:]] = 0
    options = {"max_new_tokens": 2, "temperature": 20.0, **limits}
    tokens = generate(fn, ids, key=jax.random.key(0), **options)
    counts = np.bincount(tokens[:, 0], minlength=len(probabilities))
    np.testing.assert_allclose(counts / len(ids), probabilities / probabilities.sum(), atol=0.03)
    assert not counts[probabilities == 0].any()
    assert (tokens == generate(fn, ids, key=jax.random.key(0), **options)).all()
    assert (generate(fn, ids, **options) != generate(fn, ids, **options)).any()


def test_top_k_and_top_p_sample_at_temperature_one_by_default():
    fn, ids = to_jax(decoders.build_decomposed(head=draw_normal(64, 23) / 20)), np.tile(IDS[:1], (8, 1))

    def sample(**options):
        return generate(fn, ids, max_new_tokens=4, key=jax.random.key(0), **options).tolist()

    assert sample(top_p=0.9) == sample(top_p=0.9, temperature=1.0) == sample(top_p=0.9, top_k=0) != sample()
    assert sample(top_k=5) == sample(top_k=5, temperature=1.0) != sample()
    assert sample(top_k=0) == sample(top_k=5, temperature=0) == sample()


@pytest.mark.parametrize("build", BUILDERS[:3])
def test_tuned_adapters_generate_the_same_answer_as_the_saved_file(build):
    text = np.array([[3, 9, 1, 4, 15, 16, 2]])

    def compute_loss(fn, ids):
        return optax.softmax_cross_entropy_with_integer_labels(fn(ids)["logits"][:, 2:-1], ids[:, 3:]).mean()

    tuned = fit(lora(to_jax(build())), compute_loss, [text], steps=60, optimizer=optax.adam(0.02), progress=False).model
    assert generate(tuned, text[:, :3], max_new_tokens=4).tolist() == text[:, 3:].tolist()
    assert decode_greedily(create_session(tuned.to_onnx()), text[0, :3], 4) == text[0, 3:].tolist()


def test_only_the_last_logits_are_computed():
    fn = to_jax(decoders.build_decomposed())
    program = str(jax.make_jaxpr(lambda ids: generate(fn, ids, max_new_tokens=3))(IDS))
    assert "f32[3,1,23]" in program and "f32[3,16,23]" not in program


def test_invalid_arguments_are_named():
    fn = to_jax(decoders.build_decomposed())
    with pytest.raises(InputError, match="past_key_values"):
        generate(to_jax(build_mlp()), IDS, max_new_tokens=2)
    with pytest.raises(InputError, match="on the left"):
        generate(fn, IDS, attention_mask=MASK[:, ::-1], max_new_tokens=2)
    with pytest.raises(InputError, match="unknown keyword argument 'do_sample'"):
        generate(fn, IDS, do_sample=True, max_new_tokens=2)
    with pytest.raises(InputError, match="key="):
        jax.jit(lambda ids: generate(fn, ids, max_new_tokens=2, temperature=1.0))(IDS)


@pytest.mark.parametrize("build", BUILDERS)
def test_sequence_beyond_the_position_table_raises(build):
    with pytest.raises(NodeError, match="longer than its positions reach"):
        generate(to_jax(build()), IDS, max_new_tokens=decoders.POSITION_COUNT)


def test_encoder_and_decoder_train_one_shared_table():
    def load_part(inputs, body):
        return to_jax(
            parse_model(
                f"g ({inputs}) => (float[B, S, 4] y) {{ {body} }}", table=draw_normal(9, 4), w=draw_normal(4, 4)
            )
        )

    encoder = load_part("int64[B, S] ids", "e = Gather(table, ids) y = MatMul(e, w)")
    body = "e = Gather(table, ids) h = MatMul(encoder_hidden_states, w) y = Mul(e, h)"
    decoder = load_part("int64[B, S] ids, float[B, S, 4] encoder_hidden_states", body)

    def compute_loss(parts, ids):
        return parts[1](ids + 1, parts[0](ids)).sum()

    ids = np.array([[1, 4]])
    tuned = fit([encoder, decoder], compute_loss, [ids], optimizer=optax.sgd(0.1), progress=False).model
    gradients = jax.grad(compute_loss)([encoder, decoder], ids)
    expected = draw_normal(9, 4) - 0.1 * (gradients[0].params["table"] + gradients[1].params["table"])
    assert_close([part.params["table"] for part in tuned], [expected] * 2)
    assert (tuned[0].params["w"] != tuned[1].params["w"]).any()
