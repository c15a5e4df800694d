"""Benchmark generation against onnxruntime, and LoRA against PEFT: `python -m benchmarks.language [tokens] [steps]`."""

import functools
import sys
import time
import timeit

import jax
import numpy as np
import onnx
import onnxruntime
import optax

from benchmarks.scale import print_header, print_row, run_in_subprocess
from onnx_jax import generate, lora, to_jax
from tests.generation.decoders import decode_greedily
from zoo.language import SMOLLM2, get_model_directory

PROMPT, NEW_TOKENS = list(range(100, 132)), 64
DECODERS = {
    "smollm2": {},
    "smollm2_4bit": {},
    "distilgpt2_cached": {},
    "t5": {"encoder_hidden_states": np.ones((1, 32, 512), "f"), "encoder_attention_mask": np.ones((1, 32), int)},
    "whisper_cached": {"encoder_hidden_states": np.ones((1, 1500, 384), "f")},
}
SOURCES = {"smollm2": SMOLLM2, "smollm2_4bit": SMOLLM2, "distilgpt2_cached": "distilbert/distilgpt2"}
IDS = np.random.default_rng(0).integers(40000, size=(2, 128))


def get_decoder_path(name):
    return get_model_directory(name) / ("decoder_model_merged.onnx" if DECODERS[name] else "model.onnx")


def time_calls(function):
    """Return the seconds of the first call of `function`, and the median of five later calls."""
    first, *later = timeit.repeat(function, number=1, repeat=6)
    return first, float(np.median(later))


def serialize_with_float_activations(path):
    """Return the file without `accuracy_level`, which makes onnxruntime round the inputs of 4-bit products to int8."""
    model = onnx.load(path)
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return model.SerializeToString()


def time_generation(name, convert_for_peer):
    """Return the seconds of the first `generate`, then its median and onnxruntime's in alternating calls."""
    fn, options = to_jax(get_decoder_path(name)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(convert_for_peer(get_decoder_path(name)), options)
    functions = (
        lambda: generate(fn, [PROMPT], max_new_tokens=NEW_TOKENS, **DECODERS[name]).tolist(),
        lambda: decode_greedily(session, PROMPT, NEW_TOKENS, 64, **DECODERS[name]),
    )
    # onnxruntime's threads spin for a while after each run.
    first, *later = ([timeit.timeit(f, lambda: time.sleep(0.3), number=1) for f in functions] for _ in range(6))
    return first[0], *np.median(later, 0).tolist()


def time_lora_step(name):
    """Return the seconds from the start of loading to the end of the first step, and those of a later step."""
    path, start = get_decoder_path(name), time.perf_counter()
    fn, optimizer = lora(to_jax(path), targets=["*attn/*", "mlp"]), optax.adamw(1e-4)

    def compute_loss(params, ids):
        logits = fn.apply(params, input_ids=ids)["logits"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, jax.numpy.roll(ids, -1, 1)).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params, state, ids):
        updates, state = optimizer.update(jax.grad(compute_loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    carry = [jax.tree.map(jax.numpy.copy, fn.params), jax.jit(optimizer.init)(fn.params)]

    def run_step():
        carry[:] = jax.block_until_ready(train_step(*carry, IDS))

    setup_seconds = time.perf_counter() - start
    first, later = time_calls(run_step)
    return setup_seconds + first, later


def time_peft_step(name):
    import peft
    import torch
    import transformers

    source = transformers.AutoModelForCausalLM.from_pretrained(SOURCES[name], dtype=torch.float32)
    model = peft.get_peft_model(source, peft.LoraConfig(r=8, target_modules="all-linear")).eval()
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 1e-4, fused=True
    )

    def run_step():
        optimizer.zero_grad()
        model(ids := torch.from_numpy(IDS), labels=ids, use_cache=False).loss.backward()
        optimizer.step()

    return time_calls(run_step)


def report_generation():
    print_header("Decoder", "onnx_jax, tokens/s", "onnxruntime, tokens/s", "Speed-up", "First call, s")
    rows = {name: (name, str) for name in DECODERS}
    rows["smollm2_4bit, peer in float32"] = "smollm2_4bit", serialize_with_float_activations
    for label, arguments in rows.items():
        first, seconds, peer_seconds = run_in_subprocess(time_generation, *arguments)
        print_row(
            label,
            f"{NEW_TOKENS / seconds:.1f}",
            f"{NEW_TOKENS / peer_seconds:.1f}",
            f"{peer_seconds / seconds:.2f}",
            f"{first:.1f}",
        )


def report_lora_steps():
    print_header("LoRA step, 2x128", "onnx_jax, ms", "PEFT, ms", "Speed-up", "Load to first step, s")
    for name in SOURCES:
        first, seconds = run_in_subprocess(time_lora_step, name)
        _, peer_seconds = run_in_subprocess(time_peft_step, name)
        print_row(
            name, f"{1000 * seconds:.0f}", f"{1000 * peer_seconds:.0f}", f"{peer_seconds / seconds:.2f}", f"{first:.1f}"
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("tokens", "steps"):
        {"tokens": report_generation, "steps": report_lora_steps}[part]()
        print()
