"""The loop of `generate`: one call of the decoder for the prompt, and one for each later token."""

import functools
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_jax._analysis.decoder import Decoder
from onnx_jax._base.errors import InputError, NodeError
from onnx_jax._generation.search import Search, SearchState
from onnx_jax._ir.graph import ValueType
from onnx_jax._ops.core.context import CallMode
from onnx_jax._ops.internal import decoding
from onnx_jax._passes.transforms.generation import LENGTH, ROW_LENGTHS, takes_row_lengths
from onnx_jax._runtime import Executor

Result = tuple[jax.Array, jax.Array | None]
States = dict[str, jax.Array]


class Prompts(NamedTuple):
    """A batch whose first `length` columns are the caller's. Any others are padding."""

    tokens: Any
    """Token ids, or embeddings."""
    mask: Any
    positions: Any
    """None unless the caller gave them."""
    length: Any


class Request(NamedTuple):
    """The arguments of one `generate` call that may differ between calls of one compiled program."""

    prompts: Prompts
    prompt_ids: Any
    """The token ids that logits processors see, in which padding is `NO_TOKEN`. None if there is no processor."""
    other_inputs: Mapping[str, Any]
    search: Search
    embed: Callable[[jax.Array], jax.Array] | None


class _Context(NamedTuple):
    """What the call for each token reads and does not change."""

    lengths: jax.Array
    """The number of columns of `mask` that each prompt takes."""
    mask: jax.Array
    """That of the prompts, with a column of zeros for each new token."""
    next_positions: jax.Array
    inputs: Mapping[str, Any]
    """The caller's other inputs, and the cross-attention caches."""


class _Carry(NamedTuple):
    search_state: SearchState
    states: States


def is_padded(executor: Executor) -> bool:
    """Return whether the graph of `executor` takes inputs that are padded to a fixed size."""
    return not {LENGTH, ROW_LENGTHS}.isdisjoint(executor.graph.inputs)


@dataclass
class DecodingLoop:
    """Generates up to `capacity` tokens.

    If `token_executor` takes a padded cache, the prompt is one compiled program and all later tokens are another.
    """

    decoder: Decoder
    types: Mapping[str, ValueType]
    prompt_executor: Executor
    token_executor: Executor
    capacity: int
    entry: None = None
    """The program cache reads this, and lists no entry for the loop."""

    def __post_init__(self) -> None:
        executors = self.prompt_executor, self.token_executor
        self.is_compiled = is_padded(self.token_executor)
        self.has_row_lengths = all(ROW_LENGTHS in executor.graph.inputs for executor in executors)
        self.accepts_left_padding = self.has_row_lengths or not any(
            map(takes_row_lengths, self.token_executor.graph.walk_nodes())
        )
        self._positions_type = self.types.get(self.decoder.positions, ValueType(np.dtype(np.int32)))
        self._prompt_program = jax.jit(functools.partial(self._decode_first_token, call=CallMode.STAGED))
        self._token_program = jax.jit(
            functools.partial(self._decode_later_tokens, call=CallMode.STAGED), donate_argnums=4
        )
        self._compiled_signatures: set[Hashable] = set()

    def __call__(self, weights: tuple[Any, Any], request: Request, call: CallMode) -> Result:
        """Return the new tokens and their log-probabilities or None, of shape (batch, capacity).

        `weights` are those of the two executors.
        """
        if not self.is_compiled:
            start = self._decode_first_token(weights[0], request, call)
            return self._decode_later_tokens(weights[1], request, *start, call)[0]
        if call is CallMode.DIRECT and (signature := _get_signature(request)) not in self._compiled_signatures:
            # XLA's passes use one thread. This fills the cache of `jit`, whose call repeats any error.
            start_types = self._prompt_program.eval_shape(weights[0], request)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self._token_program.lower(weights[1], request, *start_types).compile)
                self._compiled_signatures.add(signature)
                start = self._prompt_program(weights[0], request)
        else:
            start = self._prompt_program(weights[0], request)
        return self._token_program(weights[1], request, *start)[0]

    def select_input_rows(self, inputs: Mapping[str, Any], rows: Any, batch_size: int) -> dict[str, Any]:
        """Return `inputs` with only the `rows` of those whose first axis is the batch of `batch_size` prompts."""
        batch_labels = {None, "?", *(self.types[self.decoder.tokens].shape or ())[:1]}

        def has_batch_axis(name: str, x: Any) -> bool:
            label = (self.types[name].shape or [None])[0]
            return x.shape[:1] == (batch_size,) and (label in batch_labels or "batch" in str(label))

        return {name: x[rows] if has_batch_axis(name, x) else x for name, x in inputs.items()}

    def _run_decoder(self, executor: Executor, weights: Any, inputs: Mapping[str, Any], call: CallMode) -> list[Any]:
        dtypes = {name: declared.dtype for name, declared in self.types.items()}
        values = {name: inputs[name].astype(dtypes.get(name) or inputs[name].dtype) for name in executor.graph.inputs}
        return executor(weights, values, set(), call, jax.random.key(0) if executor.is_random else None)

    def _decode_first_token(
        self, weights: Any, request: Request, call: CallMode
    ) -> tuple[_Context, SearchState, States]:
        search, batch_size = request.search, len(request.prompts.mask)
        logits, context, states = self._run_prompts(weights, request, call)
        if search.beam_search:
            rows = np.arange(batch_size).repeat(search.beam_search.beam_count)
            caches = {name: x for name, x in context.inputs.items() if name not in request.other_inputs}
            inputs = self.select_input_rows(request.other_inputs, rows, batch_size)
            inputs |= self._select_state_rows(caches, rows, batch_size)
            context = _Context(context.lengths[rows], context.mask[rows], context.next_positions[rows], inputs)
            logits, states = logits[rows], self._select_state_rows(states, rows, batch_size)
        # The beams of one prompt still have equal states, so the first step reorders nothing.
        initial_state = search.create_state(batch_size, self.capacity, request.prompt_ids)
        return context, search.advance_state(initial_state, logits)[0], states

    def _decode_later_tokens(
        self,
        weights: Any,
        request: Request,
        context: _Context,
        search_state: SearchState,
        states: States,
        call: CallMode,
    ) -> tuple[Result, States]:
        """Also return the last states, so that the program can update the donated `states` in place."""
        search, carry = request.search, _Carry(search_state, states)

        def decode_token(carry: _Carry) -> _Carry:
            logits, states = self._run_token(weights, request, context, carry, call)
            search_state, parents = search.advance_state(carry.search_state, logits)
            states = states if parents is None else self._select_state_rows(states, parents, len(parents))
            return _Carry(search_state, states)

        if self.is_compiled:
            carry = lax.while_loop(lambda carry: search.should_continue(carry.search_state), decode_token, carry)
        else:
            for _ in range(1, search.max_new_tokens):
                if call is CallMode.DIRECT and not search.should_continue(carry.search_state):
                    break
                carry = decode_token(carry)
        return carry.search_state.get_result(), carry.states

    def _run_prompts(
        self, weights: Any, request: Request, call: CallMode
    ) -> tuple[jax.Array, _Context, dict[str, Any]]:
        """Return the logits of the first new token, the context for later ones, and the states."""
        decoder = self.decoder
        tokens, mask, positions, length = request.prompts
        batch_size, width = mask.shape
        lengths = jnp.full(batch_size, length)
        if positions is None:
            positions = decoding.compute_positions(tokens, None, mask, like=self._positions_type)
        next_positions = jnp.where(mask, positions, 0).reshape(-1, batch_size, width).max((0, 2))[:, None] + 1
        if self.has_row_lengths:
            tokens, mask, positions, lengths = _move_padding_to_end(tokens, mask, positions)
        inputs = {decoder.tokens: tokens, decoder.mask: mask, decoder.positions: positions}
        inputs |= _create_stage_inputs(decoder, lengths, width, has_past=False)
        for name, state in decoder.pasts.items():
            inputs[name] = decoding.create_initial_state(tokens, like=self.types[name], batch_axis=state.batch_axis)
        logits, *presents = self._run_decoder(self.prompt_executor, weights, {**request.other_inputs, **inputs}, call)
        pasts = dict(zip(decoder.pasts, presents, strict=True))
        states = {name: pasts.pop(name) for name in decoder.states}
        if self.is_compiled:
            for name, axis in decoder.cache_axes.items():
                states[name] = _create_buffer(name, states[name], axis, width, self.capacity)
        mask = jnp.pad(mask, ((0, 0), (0, self.capacity)))
        context = _Context(lengths, mask, next_positions, {**request.other_inputs, **pasts})
        return _get_last_logits(logits, batch_size), context, states

    def _run_token(
        self, weights: Any, request: Request, context: _Context, carry: _Carry, call: CallMode
    ) -> tuple[jax.Array, dict[str, Any]]:
        """Run the decoder on the latest tokens. Return the logits and the new states."""
        decoder, (lengths, mask, next_positions, inputs) = self.decoder, context
        step, token_ids = carry.search_state.step, carry.search_state.sequences.tokens[:, -1:]
        past_lengths, columns = lengths + step - 1, jnp.arange(mask.shape[1], dtype=np.int32)
        step_mask = mask | ((columns >= lengths[:, None]) & (columns <= past_lengths[:, None]))
        if not self.is_compiled:
            step_mask = step_mask[:, : request.prompts.length + step]
        step_inputs = {
            decoder.tokens: self._embed_tokens(jnp.maximum(token_ids, 0), request),
            decoder.mask: step_mask,
            decoder.positions: decoding.broadcast_positions(next_positions + step - 1, self._positions_type),
        }
        step_inputs |= _create_stage_inputs(decoder, past_lengths, mask.shape[1] - 1, has_past=True)
        inputs = {**inputs, **carry.states, **step_inputs}
        logits, *presents = self._run_decoder(self.token_executor, weights, inputs, call)
        return _get_last_logits(logits, len(mask)), dict(zip(decoder.states, presents, strict=True))

    def _select_state_rows(self, states: Mapping[str, Any], rows: Any, row_count: int) -> dict[str, Any]:
        """Return the `rows` of `states`, out of `row_count`. BLOOM's batch axis also holds each row's heads."""
        selected = {}
        for name, x in states.items():
            axis = self.decoder.pasts[name].batch_axis
            if axis is None or x.shape[axis] % row_count:
                raise InputError(f"num_beams needs a variable batch size, but input {name!r} is {self.types[name]}")
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            grouped = x.reshape(*before, row_count, x.shape[axis] // row_count, *after)
            selected[name] = jnp.take(grouped, rows, axis, mode="clip").reshape(*before, -1, *after)
        return selected

    def _embed_tokens(self, token_ids: jax.Array, request: Request) -> jax.Array:
        if self.decoder.tokens != "inputs_embeds":
            return token_ids
        prompt = request.prompts.tokens
        shape = (*token_ids.shape, *prompt.shape[2:])
        if request.embed is None:  # only with max_new_tokens=1, where the loop is traced and never runs
            return jnp.zeros(shape, prompt.dtype)
        embeddings = request.embed(token_ids)
        if getattr(embeddings, "shape", None) != shape:
            actual = getattr(embeddings, "shape", type(embeddings).__name__)
            raise InputError(f"embed must map token ids of shape {token_ids.shape} to shape {shape}, got {actual}")
        return embeddings


def _get_signature(request: Request) -> Hashable:
    leaves, structure = jax.tree.flatten(request)
    return structure, *map(jax.typeof, leaves)


def _create_stage_inputs(decoder: Decoder, lengths: jax.Array, padded_length: int, *, has_past: bool) -> dict[str, Any]:
    repeated = jnp.broadcast_to(lengths[:, None], (len(lengths), padded_length))
    return {LENGTH: repeated, ROW_LENGTHS: repeated, decoder.switch: np.full(1, has_past)}


def _move_padding_to_end(tokens: Any, mask: Any, positions: Any) -> tuple[jax.Array, ...]:
    """Return the arguments with the unmasked tokens first in each row, and the number of those."""
    order = jnp.argsort(~mask, 1, stable=True)
    rows = jnp.arange(len(mask))[:, None]
    return tokens[rows, order], mask[rows, order], positions[..., rows, order], mask.sum(1, dtype=np.int32)


def _create_buffer(name: str, cache: jax.Array, axis: int, width: int, capacity: int) -> jax.Array:
    if cache.shape[axis] != width:
        raise NodeError(f"the cache {name!r} has {cache.shape[axis]} entries after a prompt of {width} tokens")
    return jnp.pad(cache, [(0, capacity * (index == axis)) for index in range(cache.ndim)])


def _get_last_logits(logits: jax.Array, row_count: int) -> jax.Array:
    return logits.reshape(row_count, -1, logits.shape[-1])[:, -1].astype(np.float32)
