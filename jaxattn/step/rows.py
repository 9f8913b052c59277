"""The requests in a batch, as arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt

from jaxattn.step.capacity import Capacity
from jaxattn.step.request import Request
from jaxattn.step.sampling import ban, penalize, sample
from jaxattn.step.stopping import Status, Thinking

FIRST_DRAFT_LENGTH = 4


class Rows(NamedTuple):
    """Every row's progress and options. Under `jax.vmap` it is one row.

    A row is its tokens, of which the first `cached` are in the cache and the rest wait to be fed. A new prompt has
    all waiting, a decoding row has one, and preemption only sets `cached` back to 0.
    """

    tokens: Int[Array, "*batch max_length"]
    length: Int[Array, "*batch"]
    cached: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    rank: Int[Array, "*batch"]  # The order of admission. Row 0 in this order is served first and preempted last.
    is_held: Bool[Array, "*batch"]  # The row keeps its last token back until it is forked.
    thinking_cursor: Int[Array, "*batch"]
    draft_length: Int[Array, "*batch"]

    prompt_length: Int[Array, "*batch"]
    min_length: Int[Array, "*batch"]
    max_length: Int[Array, "*batch"]
    seed: UInt[Array, "*batch"]
    stream: UInt[Array, "*batch"]  # Tells apart the samples that share a seed.
    temperature: Float[Array, "*batch"]
    top_k: Int[Array, "*batch"]
    top_p: Float[Array, "*batch"]
    repetition_penalty: Float[Array, "*batch"]
    frequency_penalty: Float[Array, "*batch"]
    presence_penalty: Float[Array, "*batch"]
    banned_tokens: Int[Array, "*batch max_banned"]
    end_tokens: Int[Array, "*batch max_stop"]
    stop_sequences: Int[Array, "*batch max_stop max_stop"]
    thinking: Thinking

    @property
    def is_running(self) -> Bool[Array, "*batch"]:
        return self.status == int(Status.RUNNING)

    @property
    def waiting(self) -> Int[Array, "*batch"]:
        """How many tokens are ready to be fed."""
        return (self.length - self.cached - self.is_held.astype(jnp.int32)) * self.is_running.astype(jnp.int32)

    def with_tokens(self, tokens: Int[Array, " new"]) -> Self:
        """One row with `tokens` written after its last. Its length does not change."""
        return self._replace(tokens=self.tokens.at[self.length + jnp.arange(len(tokens))].set(tokens, mode="drop"))

    def adjust(self, logits: Float[Array, " vocab"], position: Array) -> Float[Array, " vocab"]:
        """One row's logits for `position`, after its penalties for the tokens before that, and its bans."""
        index = jnp.arange(len(self.tokens))
        context = jnp.where(index < position, self.tokens, -1)
        logits = penalize(
            logits,
            context,
            jnp.where(index >= self.prompt_length, context, -1),
            repetition=self.repetition_penalty,
            frequency=self.frequency_penalty,
            presence=self.presence_penalty,
        )
        too_early = jnp.where(position < self.min_length, self.end_tokens, -1)
        return ban(logits, jnp.concatenate([self.banned_tokens, too_early]))

    def draw(self, logits: Float[Array, " vocab"], position: Array) -> Int[Array, ""]:
        """One row's token at `position`. Its randomness depends on the seed, the stream and the position alone."""
        key = jax.random.wrap_key_data(jnp.stack([self.stream, self.seed]), impl="threefry2x32")
        key = jax.random.fold_in(key, position)
        return sample(key, logits, temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)


def pack_rows(requests: Mapping[int, Request | None], capacity: Capacity) -> Rows:
    """Rows on the host, with each request in the row of its key and the others empty."""
    empty = _pack(Request([0]), capacity)._replace(status=np.array(Status.EMPTY, np.int32))  # type: ignore[arg-type]
    rows = jax.tree.map(lambda x: np.repeat(x[None], capacity.batch, axis=0), empty)
    arrays = jax.tree.leaves(rows)
    for row, request in requests.items():
        if request is not None:
            for array, value in zip(arrays, jax.tree.leaves(_pack(request, capacity)), strict=True):
                array[row] = value
    return rows._replace(rank=np.arange(capacity.batch, dtype=np.int32))


def _pack(request: Request, capacity: Capacity) -> Rows:
    def padded(tokens: Sequence[int], width: int) -> Any:
        array = np.full(width, -1, np.int32)
        array[: len(tokens)] = tokens
        return array

    def scalars(dtype: type, **values: Any) -> dict[str, Any]:
        return {name: np.array(value, dtype) for name, value in values.items()}

    width, length, limit = capacity.max_stop, len(request.prompt), request.thinking
    stop_sequences = np.full((width, width), -1, np.int32)
    for slot, sequence in zip(stop_sequences, request.stop_sequences, strict=False):
        slot[-len(sequence) :] = sequence
    factors = "temperature", "top_p", "repetition_penalty", "frequency_penalty", "presence_penalty"
    return Rows(
        tokens=padded(request.prompt, capacity.max_length),
        banned_tokens=padded(request.banned_tokens, capacity.max_banned),
        end_tokens=padded(request.end_tokens, width),
        stop_sequences=stop_sequences,  # type: ignore[arg-type]
        thinking=Thinking(
            closing=padded(limit.closing if limit else (), width),
            **scalars(np.int32, max_tokens=limit.max_tokens if limit else 0, end_token=limit.end_token if limit else 0),
            **scalars(np.bool_, close_on_end=limit is not None and limit.close_on_end),
        ),
        **scalars(np.int32, length=length, cached=0, status=Status.RUNNING, rank=0, top_k=request.top_k),
        **scalars(np.int32, thinking_cursor=0, draft_length=FIRST_DRAFT_LENGTH, prompt_length=length),
        **scalars(np.int32, min_length=length + int(request.min_new_tokens), max_length=request.max_length),
        **scalars(np.uint32, seed=request.seed, stream=0),
        **scalars(np.float32, **{name: getattr(request, name) for name in factors}),
        **scalars(np.bool_, is_held=False),
    )
