"""The requests in a batch, as arrays."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt

from jaxattn.step.branching import at_width, if_needed
from jaxattn.step.logprobs import Logits, Sum, float_sum
from jaxattn.step.pool import SKIP_NEGATIVE
from jaxattn.step.sampling import Draw, apply_mask, ban, draw, draw_truncated, gumbel_noise, penalize
from jaxattn.step.stopping import Status, Thinking


class Rows(NamedTuple):
    """Every row's progress and options. A *row* is one place in the batch; under `jax.vmap` this is one row.

    A row is its tokens, of which the first `cached` are in the cache and the rest wait to be fed. A new prompt has
    all waiting, a decoding row has one, and preemption only sets `cached` back to 0.
    """

    tokens: Int[Array, "*batch max_length"]  # Those past `length` mean nothing.
    length: Int[Array, "*batch"]
    cached: Int[Array, "*batch"]
    reused: Int[Array, "*batch"]  # The prompt tokens that it has never had to compute.
    status: Int[Array, "*batch"]
    rank: Int[Array, "*batch"]  # The order of admission. Row 0 in this order is served first and preempted last.
    is_held: Bool[Array, "*batch"]  # It keeps its last token back until it is forked, or for good if it is scored.
    thinking_cursor: Int[Array, "*batch"]
    draft_length: Int[Array, "*batch"]
    beam_logprob: Float[Array, "*batch"]  # In a beam search, that of all its new tokens.

    prompt_length: Int[Array, "*batch"]
    score_from: Int[Array, "*batch"]  # The position of the first token to score. No row reaches it by default.
    min_length: Int[Array, "*batch"]
    max_length: Int[Array, "*batch"]
    key: UInt[Array, "*batch 2"]
    stream: UInt[Array, "*batch"]  # Tells apart the samples that share a key.
    temperature: Float[Array, "*batch"]
    top_k: Int[Array, "*batch"]
    top_p: Float[Array, "*batch"]
    min_p: Float[Array, "*batch"]
    repetition_penalty: Float[Array, "*batch"]
    frequency_penalty: Float[Array, "*batch"]
    presence_penalty: Float[Array, "*batch"]
    banned_tokens: Int[Array, "*batch max_banned"]  # Those past `banned_count` mean nothing.
    banned_count: Int[Array, "*batch"]
    biased_tokens: Int[Array, "*batch max_logit_bias"]  # Those past `biased_count` mean nothing.
    biases: Float[Array, "*batch max_logit_bias"]
    biased_count: Int[Array, "*batch"]
    is_constrained: Bool[Array, "*batch"]  # It obeys the step's token mask, and so takes no drafts.
    wants_top: Bool[Array, "*batch"]  # It has `top_logprobs`.
    end_tokens: Int[Array, "*batch max_stop"]
    stop_sequences: Int[Array, "*batch stop_sequences max_stop"]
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
        positions = self.length + jnp.arange(len(tokens), dtype=jnp.int32)
        return self._replace(tokens=self.tokens.at[positions].set(tokens, mode="drop"))

    def adjust(
        self, logits: Float[Array, " vocab"], position: Array, token_mask: Int[Array, " words"] | None = None
    ) -> Float[Array, " vocab"]:
        """One row's logits for `position`, after its biases, its penalties for the tokens before, its bans and mask."""
        is_early = position < self.min_length

        def adjusted(width: int) -> Array:
            if width == 0:
                return logits
            allowed = (
                logits if token_mask is None else apply_mask(logits, jnp.where(self.is_constrained, token_mask, -1))
            )
            context = _first(position, self.tokens[:width])
            penalized = penalize(
                allowed.at[_first(self.biased_count, self.biased_tokens)].add(self.biases, **SKIP_NEGATIVE),
                context,
                jnp.where(jnp.arange(len(context)) >= self.prompt_length, context, -1),
                repetition=self.repetition_penalty,
                frequency=self.frequency_penalty,
                presence=self.presence_penalty,
            )
            banned = _first(self.banned_count, self.banned_tokens[:width])
            return ban(penalized, jnp.concatenate([banned, jnp.where(is_early, self.end_tokens, -1)]))

        most = max(len(self.tokens), len(self.banned_tokens))
        return at_width(self._width_to_adjust(position), most, adjusted, least=0)

    def draw(
        self,
        logits: Float[Array, " vocab"],
        position: Array,
        token_mask: Int[Array, " words"] | None = None,
        add: Sum = float_sum,
    ) -> Draw:
        """One row's token at `position`, under all its options. Only key, stream and position fix its randomness."""
        key = jax.random.wrap_key_data(self.key, impl="threefry2x32")
        noise = gumbel_noise(jax.random.fold_in(jax.random.fold_in(key, self.stream), position), len(logits))
        # A row that has finished must not make the batch pay for its options.
        temperature = jnp.where(self.is_running, self.temperature, 0)

        def with_options() -> Draw:
            adjusted = self.adjust(logits, position, token_mask)
            return draw_truncated(noise, adjusted, temperature, self.top_k, self.top_p, self.min_p, add)

        # This draw costs no pass over the logits beyond those that the log-probabilities take, and copies none.
        plain = draw(noise, Logits.of(logits), temperature, -jnp.inf, add)
        is_truncated = (temperature > 0) & ((self.top_k > 0) | (self.top_p < 1) | (self.min_p > 0))
        return if_needed(is_truncated | (self._width_to_adjust(position) > 0), with_options, plain)

    def _width_to_adjust(self, position: Array) -> Array:
        """How many of its tokens or bans `adjust` must read, which is 0 if it has nothing to do."""
        has_penalty = (self.repetition_penalty != 1) | (self.frequency_penalty != 0) | (self.presence_penalty != 0)
        has_other = (position < self.min_length) | self.is_constrained | (self.biased_count > 0)
        needed = jnp.maximum(jnp.where(has_penalty, position, has_other.astype(jnp.int32)), self.banned_count)
        return jnp.where(self.is_running, needed, 0)


def _first(count: Array, tokens: Int[Array, " width"]) -> Int[Array, " width"]:
    """The first `count` of `tokens`, then -1."""
    return jnp.where(jnp.arange(len(tokens)) < count, tokens, -1)
