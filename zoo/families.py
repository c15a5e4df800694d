"""Tiny random decoders of many families, exported offline from their Transformers configs.

A family's directory holds the exporter's files, and the Transformers model under `source`.
"""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from zoo.catalog import CACHE_DIRECTORY
from zoo.language import create_exporter_environment

POSITION_COUNT = 40
VOCABULARY_SIZE = 96
"""The builder takes a Linear module of this width for the head, so no other size may equal it."""
IMAGE_TOKEN = VOCABULARY_SIZE - 1

_TOKENS = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_UNTIED = {"tie_word_embeddings": False}
"""A random model whose head is its embedding often only repeats its last token."""
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _TOKENS | _SIZES | {"max_position_embeddings": POSITION_COUNT}
_GROUPED = _DECODER | {"intermediate_size": 128, "num_key_value_heads": 2}
_LLAMA = _GROUPED | {"head_dim": 16}
_WINDOWED = _LLAMA | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _WINDOWED | _UNTIED | {"query_pre_attn_scalar": 16}
_TWO_HEADS = _GROUPED | {"num_attention_heads": 2}  # onnxruntime rotates multiples of 16 features, here half a head
_BUILDER_EPSILON = 1e-6  # the builder writes this for a LayerNorm, whatever the config says
_GPT_OSS = _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
_PHI3 = _GROUPED | {"original_max_position_embeddings": POSITION_COUNT}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + index for index in range(8)]}
_PHI3_LONG = _GROUPED | {"original_max_position_embeddings": 20, "rope_scaling": _LONG_ROPE}
_LFM2 = _GROUPED | _UNTIED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_5 = _LLAMA | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_QWEN_VISION = {"depth": 1, "hidden_size": 48, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_LOCAL_ATTENTION = {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 8}
_LATENT_ATTENTION = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_DEEPSEEK = _GROUPED | _LATENT_ATTENTION | {"v_head_dim": 8, "num_key_value_heads": 4}
_GRANITE_HYBRID = _GROUPED | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 32,
}
_SEQ2SEQ = _TOKENS | _UNTIED | {"d_model": 64, "decoder_start_token_id": 1}
_BART = _SEQ2SEQ | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 128}.items()
}
_TRANSLATOR = _BART | {"max_position_embeddings": POSITION_COUNT}
_WHISPER = _BART | {"num_mel_bins": 8, "max_source_positions": 1500, "max_target_positions": POSITION_COUNT}


def _describe(model_type: str, config: dict[str, Any], auto_class: str = "CausalLM", **options: Any) -> dict[str, Any]:
    """Return the arguments of `family_exporter.create_source`, and the `options` of the exporter."""
    return {"model_type": model_type, "config": config, "auto_class": auto_class, "options": options}


def _describe_multimodal(model_type: str, text: dict[str, Any], vision: dict[str, Any], **options: Any) -> Any:
    config = {"text_config": text, "vision_config": vision, "image_token_id": IMAGE_TOKEN, **_TOKENS}
    return _describe(model_type, config | options.pop("config", {}), "ImageTextToText", **options)


_OPTIMUM = {
    "llama": _describe("llama", _LLAMA),
    "qwen2": _describe("qwen2", _GROUPED),
    "qwen3": _describe("qwen3", _LLAMA),
    "gemma2": _describe("gemma2", _GEMMA | {"attn_logit_softcapping": None}),  # Optimum's export omits that cap
    "gemma3": _describe("gemma3_text", _GEMMA),
    "phi": _describe("phi", _GROUPED | {"num_key_value_heads": 4}),
    "phi3": _describe("phi3", _PHI3),
    "phi3_long": _describe("phi3", _PHI3_LONG),
    "mistral": _describe("mistral", _LLAMA | {"sliding_window": 8}),
    "gpt_oss": _describe("gpt_oss", _GPT_OSS),
    "granite": _describe("granite", _GROUPED),
    "olmo2": _describe("olmo2", _GROUPED),
    "cohere": _describe("cohere", _GROUPED),
    "stablelm": _describe("stablelm", _GROUPED | {"num_key_value_heads": 4}),
    "gpt2": _describe("gpt2", _DECODER),
    "gptj": _describe("gptj", _DECODER | {"rotary_dim": 8}),
    "gpt_neo": _describe("gpt_neo", _DECODER | _LOCAL_ATTENTION),
    "gpt_neox": _describe("gpt_neox", _DECODER | {"intermediate_size": 128}),
    "codegen": _describe("codegen", _DECODER | {"rotary_dim": 8}),
    "deepseek_v3": _describe("deepseek_v3", _DEEPSEEK),
    "glm": _describe("glm", _LLAMA),
    "smollm3": _describe("smollm3", _GROUPED | {"no_rope_layer_interval": 2}),
    "opt": _describe("opt", _DECODER | {"ffn_dim": 128}),
    "falcon": _describe("falcon", _DECODER),
    "bloom": _describe("bloom", _UNTIED | _TOKENS | _SIZES),
    "mpt": _describe("mpt", _UNTIED | _TOKENS | _SIZES | {"max_seq_len": POSITION_COUNT}),
    "t5": _describe("t5", _SEQ2SEQ | {"d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}, "Seq2SeqLM"),
    "bart": _describe("bart", _TRANSLATOR, "Seq2SeqLM"),
    "marian": _describe("marian", _TRANSLATOR | {"scale_embedding": True}, "Seq2SeqLM"),
    "m2m100": _describe("m2m_100", _TRANSLATOR, "Seq2SeqLM"),
    "whisper": _describe("whisper", _WHISPER, "SpeechSeq2Seq"),
}
_BUILDER = {
    "llama": _describe("llama", _LLAMA),
    "qwen2": _describe("qwen2", _GROUPED),
    "qwen3": _describe("qwen3", _LLAMA),
    "qwen3_4bit": _describe("qwen3", _LLAMA | {"tie_word_embeddings": True}, precision="int4", accuracy_level=0),
    "gemma2": _describe("gemma2", _GEMMA),
    "gemma3": _describe("gemma3_text", _GEMMA),
    "phi": _describe("phi", _TWO_HEADS | {"layer_norm_eps": _BUILDER_EPSILON}),
    "phi3": _describe("phi3", _PHI3),
    "phi3_long": _describe("phi3", _PHI3_LONG),
    "mistral": _describe("mistral", _LLAMA | {"sliding_window": 8}),
    "granite": _describe("granite", _GROUPED),
    "granite_hybrid": _describe("granitemoehybrid", _GRANITE_HYBRID),
    "nemotron": _describe("nemotron", _TWO_HEADS | {"norm_eps": _BUILDER_EPSILON}),
    "ernie": _describe("ernie4_5", _LLAMA | _UNTIED),
    "lfm2": _describe("lfm2", _LFM2),
    "lfm2_moe": _describe("lfm2_moe", _LFM2 | _EXPERTS | {"num_dense_layers": 1}),
    "gpt_oss": _describe("gpt_oss", _GPT_OSS),
    "gpt_oss_4bit": _describe("gpt_oss", _GPT_OSS, precision="int4", accuracy_level=0),
    "qwen3_5": _describe_multimodal("qwen3_5", _QWEN3_5, _QWEN_VISION, exclude_embeds="false"),
    "qwen3_5_gpu": _describe_multimodal("qwen3_5", _QWEN3_5, _QWEN_VISION, exclude_embeds="false", provider="webgpu"),
    "qwen3_5_moe": _describe_multimodal(
        "qwen3_5_moe",
        _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32},
        _QWEN_VISION,
        exclude_embeds="false",
    ),
    "qwen3_vl": _describe_multimodal(
        "qwen3_vl", _LLAMA | {"rope_parameters": _MULTIMODAL_ROPE}, _QWEN_VISION, exclude_embeds="false"
    ),
    "whisper": _describe("whisper", _WHISPER, "SpeechSeq2Seq"),
    "lfm2_vl": _describe_multimodal(
        "lfm2_vl",
        _LFM2,
        _SIGLIP | {"patch_size": 4, "num_patches": 16},
        config={"projector_hidden_size": 32},
        exclude_embeds="true",
    ),
}
FAMILIES = {
    f"{exporter}/{name}": description
    for exporter, descriptions in {"optimum": _OPTIMUM, "genai": _BUILDER}.items()
    for name, description in descriptions.items()
}
"""By `exporter/family`. `genai` is onnxruntime-genai's model builder."""


def get_family_directory(name: str) -> Path:
    return CACHE_DIRECTORY / "families" / name


def export_families(names: Iterable[str]) -> None:
    """Export those of `names` that the cache lacks, in one process for each exporter."""
    missing = [name for name in dict.fromkeys(names) if not get_family_directory(name).exists()]
    for exporter in dict.fromkeys(name.partition("/")[0] for name in missing):
        descriptions = {name: FAMILIES[name] for name in missing if name.startswith(f"{exporter}/")}
        get_family_directory(exporter).mkdir(parents=True, exist_ok=True)
        command = [create_exporter_environment(exporter), "-P", Path(__file__).with_name("family_exporter.py")]
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary_directory:
            try:
                subprocess.run([*command, temporary_directory], input=json.dumps(descriptions), text=True, check=True)
            finally:
                for name in descriptions:
                    with contextlib.suppress(OSError):  # its export failed, or another process has just cached it
                        Path(temporary_directory, name).replace(get_family_directory(name))
