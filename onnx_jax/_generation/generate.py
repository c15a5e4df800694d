"""`generate`: resolve the options, prepare the prompts, and run the decoding loop."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from onnx_jax._analysis.decoder import Decoder
from onnx_jax._base.errors import InputError, NodeError
from onnx_jax._generation import prompts as prompting
from onnx_jax._generation.beam_search import BeamSearch
from onnx_jax._generation.decoding_loop import DecodingLoop, Request, Result, is_padded
from onnx_jax._generation.logits_processors import create_processors, wrap_function
from onnx_jax._generation.sampling import Sampling, create_sampling
from onnx_jax._generation.search import Search
from onnx_jax._generation.sequences import FAILED_TOKEN
from onnx_jax._generation.settings import Settings, create_settings, merge_options
from onnx_jax._generation.start_tokens import create_start_tokens
from onnx_jax._generation.streaming import OnToken, open_stream, replay_tokens
from onnx_jax._model.calls import get_call_kind
from onnx_jax._model.model import Model, get_program, prepare_executor
from onnx_jax._model.variant import Variant
from onnx_jax._ops.core.context import CallMode

LogitsProcessor = Callable[[jax.Array, jax.Array], jax.Array]


def generate(
    fn: Model,
    input_ids: Any = None,
    *,
    max_new_tokens: int | None = None,
    min_new_tokens: int | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    key: jax.Array | None = None,
    repetition_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    suppress_tokens: Sequence[int] | None = None,
    forced_bos_token_id: int | None = None,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    early_stopping: bool | Literal["never"] | None = None,
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None = None,
    on_token: OnToken | None = None,
    return_logprobs: bool = False,
    generation_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    language: str | Sequence[str] | None = None,
    task: str | None = None,
    inputs_embeds: Any = None,
    embed: Callable[[jax.Array], jax.Array] | None = None,
    **other_inputs: Any,
) -> Any:
    """Continue prompts with a decoder that has a cache. Return the new tokens, of shape (batch, max_new_tokens).

        tokens = generate(fn, input_ids, attention_mask=mask, max_new_tokens=32, eos_token_id=2)

    Options that Transformers also has mean the same here.

    Args:
        fn: The decoder.
        input_ids: The prompts, of shape (batch, length). Prompts of different lengths are padded on the left. By
            default they are the start tokens of `generation_config`.
        max_new_tokens: The width of the result. It is required unless `generation_config` has it or `max_length`.
        min_new_tokens: The number of tokens before an end token is allowed.
        eos_token_id: One or several tokens that end a row, which is then filled with that token.
        temperature: Zero selects the most probable token, and any other value samples. The default is 1 if `top_k` or
            `top_p` is set, and otherwise zero.
        top_k: Sample from this many of the most probable tokens. Zero means no limit.
        top_p: Sample from the most probable tokens that together have this probability.
        key: For sampling. The default is the model's key, or outside `jit` a new one.
        repetition_penalty: Divides the positive logits of earlier tokens, and multiplies their negative ones.
        no_repeat_ngram_size: No sequence of this many tokens occurs twice, counting the prompt.
        suppress_tokens: Tokens that are never selected.
        forced_bos_token_id: The first new token after a prompt of one token, such as NLLB's target language.
        num_beams: Above one, return the best hypothesis of a beam search.
        length_penalty: A hypothesis scores its log-probability divided by its length to this power. The default is 1.
        early_stopping: By default beam search ends when no running beam is likely to score better. True ends it at
            `num_beams` finished hypotheses, and "never" when no running beam can score better.
        logits_processor: A JAX function, or a list of them, from `(tokens, logits)` to logits of the same shape (batch,
            vocabulary). `tokens` holds the prompt and the new tokens, padded on the left with -1 to a fixed width.
        on_token: Called on the host with the tokens of each step, of shape (batch,).
        return_logprobs: Return `(tokens, logprobs)`: the log-probability of each token after all options that change
            the logits, and zero after the end of a row.
        generation_config: Defaults for the options: a dict, or Transformers' `generation_config.json` or its directory.
        language: For Whisper, a code such as "fr", or one for each row. By default it is detected.
        task: For Whisper, "transcribe" or "translate".
        inputs_embeds: The embedded prompts, for a decoder that takes embeddings in place of token ids.
        embed: For such a decoder, a model or JAX function that maps token ids of shape (batch, 1) to embeddings.
        other_inputs: The prompts' `attention_mask` or `position_ids`, and inputs such as `encoder_hidden_states`.
    """
    program, call, x64 = get_program(fn), get_call_kind(), jax.config.jax_enable_x64
    decoder = prompting.get_decoder(program)
    prompting.check_keywords(program, decoder, other_inputs, inspect.signature(generate).parameters)
    options = merge_options(
        generation_config,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        eos_token_id=eos_token_id,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        no_repeat_ngram_size=no_repeat_ngram_size,
        suppress_tokens=suppress_tokens,
        forced_bos_token_id=forced_bos_token_id,
        num_beams=num_beams,
        length_penalty=length_penalty,
        early_stopping=early_stopping,
        language=language,
        task=task,
    )
    if input_ids is None and inputs_embeds is None:
        input_ids = _create_default_prompts(fn, decoder, options, other_inputs)
    elif language or task:
        raise InputError("language and task select the start tokens, so they do not apply together with input_ids")
    tokens = prompting.select_prompt_input(decoder, input_ids, inputs_embeds, embed)
    key = fn.rng if key is None else key
    sampling = create_sampling(options, key, call, (input_ids, inputs_embeds, other_inputs))
    with jax.enable_x64(True):
        prompts, other_inputs = prompting.convert_inputs(program, decoder, tokens, other_inputs, x64)
    settings = create_settings(options, int(prompts.length))
    if inputs_embeds is not None and embed is None and settings.max_new_tokens > 1:
        raise InputError(prompting.MISSING_EMBED)
    if on_token is not None and not callable(on_token):
        raise InputError(f"on_token must be a function of the tokens, got {on_token!r}")
    if on_token is not None and settings.num_beams > 1:
        raise InputError("on_token does not work with num_beams, since no token is final until the search ends")
    search = _create_search(settings, sampling, int(prompts.length), logits_processor, bool(return_logprobs))
    prompt_ids = prompting.create_prompt_ids(input_ids, prompts.mask) if search.processors else None
    request = Request(prompts, prompt_ids, other_inputs, search, None if embed is None else wrap_function(embed))
    with jax.enable_x64(True):
        new_tokens, logprobs = _run_request(fn, decoder, request, on_token, call, x64)
    if call is CallMode.DIRECT and (np.asarray(new_tokens) == FAILED_TOKEN).any():
        raise NodeError(
            "the model's logits are NaN. A token may be outside its vocabulary, or the prompt and max_new_tokens "
            "together may be longer than its positions reach"
        )
    return (new_tokens, logprobs) if return_logprobs else new_tokens


def _create_default_prompts(fn: Model, decoder: Decoder, options: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
    """Return the start tokens of `options`, with one row for each row of the encoder's output in `inputs`."""

    def compute_logits(token_ids: Any) -> Any:
        outputs = fn(**{decoder.tokens: token_ids}, **inputs)
        return outputs["logits" if "logits" in fn.output_names else 0]

    shapes = (np.shape(value) for name, value in inputs.items() if "encoder" in name)
    return create_start_tokens(options, next((shape[0] for shape in shapes if shape), 1), compute_logits)


def _create_search(
    settings: Settings, sampling: Sampling | None, prompt_length: int, logits_processor: Any, has_logprobs: bool
) -> Search:
    beam_search = None
    if settings.num_beams > 1:
        stops_early, is_exhaustive = (np.bool_(settings.early_stopping == value) for value in (True, "never"))
        beam_search = BeamSearch(settings.length_penalty, stops_early, is_exhaustive, settings.num_beams)
    return Search(
        max_new_tokens=np.int32(settings.max_new_tokens),
        eos_token_ids=settings.eos_token_ids,
        processors=create_processors(settings, prompt_length, logits_processor),
        sampling=sampling,
        beam_search=beam_search,
        stream=None,
        has_logprobs=has_logprobs,
        renormalizes=settings.renormalize_logits and beam_search is not None,
    )


def _run_request(
    fn: Model, decoder: Decoder, request: Request, on_token: OnToken | None, call: CallMode, x64: bool
) -> Result:
    """Return the new tokens and their log-probabilities or None, of shape (batch, max_new_tokens)."""
    program, token_count = get_program(fn), int(request.search.max_new_tokens)
    absent = frozenset(filter(None, (decoder.logit_count, decoder.context_length))).difference(request.other_inputs)
    beam_search = request.search.beam_search
    row_count = len(request.prompts.mask) * (beam_search.beam_count if beam_search else 1)
    variants = Variant(absent=absent, stage="prompt"), Variant(absent=absent, stage="token", row_count=row_count)
    executors, weights = zip(*(prepare_executor(fn, variant, x64) for variant in variants), strict=True)
    capacity = prompting.round_up_to_bucket(token_count)
    arguments = (decoder, program.signature.types, *executors, capacity)
    loop = program.options.cache.get_or_create((executors, capacity), DecodingLoop, *arguments)
    requests = [request] if loop.accepts_left_padding else prompting.split_padded_rows(request, loop)
    if all(map(is_padded, executors)):
        requests = list(map(prompting.pad_prompts, requests))

    def join_rows(*parts: jax.Array) -> jax.Array:
        rows = parts[0] if len(parts) == 1 else jnp.concatenate(parts)
        return rows if capacity == token_count else rows[:, :token_count]

    is_direct = call is CallMode.DIRECT
    with open_stream(on_token if len(requests) == 1 else None, is_direct=is_direct) as stream:
        results = [loop(weights, part._replace(search=replace(part.search, stream=stream)), call) for part in requests]
        if stream and is_direct:
            jax.block_until_ready(results)
    tokens, logprobs = jax.tree.map(join_rows, *results)
    if on_token is not None and stream is None:  # rows that run one after another have no common steps
        replay, operands = functools.partial(replay_tokens, on_token), (tokens, request.search.eos_token_ids)
        if is_direct:
            replay(*operands)
        else:
            jax.debug.callback(replay, *operands)
    return tokens, logprobs
