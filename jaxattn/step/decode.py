"""The step: schedule, draft, run the model, sample, verify, stop. Plain decoding is the case of no drafts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxattn.checks import check_count, check_dtype, check_shape
from jaxattn.step.advance import Emitted, advance
from jaxattn.step.drafters import Drafter
from jaxattn.step.feed import Feed, Model
from jaxattn.step.logprobs import Sum, float_sum
from jaxattn.step.rows import Rows
from jaxattn.step.schedule import assign_drafts, assign_pages, assign_tokens, backlog, release_pages
from jaxattn.step.state import State, windows_of
from jaxattn.step.verification import Relaxed


def step(
    model: Model,
    state: State,
    drafter: Drafter | None = None,
    *,
    relaxed: Relaxed | None = None,
    prefill: bool = True,
    token_mask: Int[ArrayLike, "batch words"] | None = None,
) -> tuple[State, Emitted]:
    """Advance every row that can advance. Jit it, and donate `state`.

    Args:
        model: The model that `state` was created for, with any weights.
        state: The batch.
        drafter: The drafter that `state` was created for, if any.
        relaxed: Accept drafts by a looser test, which changes the output.
        prefill: Static. If true, tokens are packed, with room for `capacity.prefill_tokens` of prompts. If false, they
            are padded, which is faster while all rows decode; a prompt then advances no faster than a decoding row.
        token_mask: Int32 `[batch, ceil(vocab / 32)]`. A row may sample token t only if bit `t % 32` of its word
            `t // 32` is set. It covers one token, so a step with a mask tries no drafts.
    """
    if token_mask is not None:
        token_mask = jnp.asarray(token_mask)
        check_dtype("token_mask", token_mask.dtype, (jnp.int32,))
        check_shape("token_mask", token_mask, batch=state.capacity.batch, words=mask_words(state.vocab_size))
    is_constrained = jnp.full(state.capacity.batch, token_mask is not None)
    state = state.replace(rows=state.rows._replace(is_constrained=is_constrained))
    state, forward, hidden = run_model(model, state, drafter, prefill=prefill)
    return choose_tokens(model, state, drafter, forward, hidden, token_mask, relaxed=relaxed, add=float_sum)


class Forward(NamedTuple):
    """What a step's first half hands to its second. In between, the host can work out a token mask.

    Attributes:
        counts: The tokens that each row fed, with its drafts.
        last: The hidden states of each row's last token and of its drafts.
    """

    counts: Int[Array, " batch"]
    drafts: Int[Array, "batch drafts"]
    last: Float[Array, "batch width features"]

    def feed(self, state: State, hidden: Float[Array, "*tokens features"]) -> Feed:
        """What was fed, given the first half's other results."""
        return Feed(state.pools, state.rows.cached, self.counts, hidden.shape[:-1], state.rows.prompt_length)


def run_model(model: Model, state: State, drafter: Drafter | None, *, prefill: bool) -> tuple[State, Forward, Array]:
    """The first half of a step: schedule, draft, and run the model's layers. It also gives all the hidden states."""
    drafter_windows = windows_of(drafter, state.capacity) if drafter else []
    if [cache.format.window for cache in state.memory.caches] != drafter_windows:
        raise ValueError("state was made for another drafter; give State.create the same drafter as the step")
    with jax.named_scope("schedule"):
        state, feed = schedule(state, width=step_width(drafter), prefill=prefill)
    rows, pools, memory = state.rows, state.pools, state.memory
    drafts = jnp.zeros((state.capacity.batch, 0), jnp.int32)

    if drafter:
        with jax.named_scope("draft"):
            counts, pools = assign_drafts(rows, pools, drafter.length)
            drafts, memory = drafter.propose(memory, rows, pools, counts)
            check_shape("drafter.propose's result", drafts, batch=len(counts), length=drafter.length)
            drafts = _usable(drafts, counts, state.vocab_size)
            rows = jax.vmap(Rows.with_tokens)(rows, jnp.maximum(drafts, 0))
            feed = feed._replace(pools=pools, counts=feed.counts + (drafts >= 0).sum(axis=1, dtype=jnp.int32))

    with jax.named_scope("model"):
        hidden, caches = feed.run(model, rows.tokens, state.caches)
        last = feed.select(hidden, rows.length[:, None] + jnp.arange(-1, drafts.shape[1], dtype=jnp.int32)[None])
    state = state.replace(rows=rows, pools=pools, caches=caches, memory=memory)
    return state, Forward(feed.counts, drafts, last), hidden


def choose_tokens(
    model: Model,
    state: State,
    drafter: Drafter | None,
    forward: Forward,
    hidden: Float[Array, "*tokens features"] | None,
    token_mask: Int[Array, "batch words"] | None,
    *,
    relaxed: Relaxed | None,
    add: Sum,
) -> tuple[State, Emitted]:
    """The second half of a step: sample, verify and stop. It needs no cache of the model's.

    Only a drafter needs `hidden`, without which this is the same program for every shape of step.
    """
    with jax.named_scope("model"):
        logits = model.logits(forward.last).astype(jnp.float32)
        check_shape("model.logits(hidden)", logits, batch=state.capacity.batch, width=None, vocab_size=state.vocab_size)

    with jax.named_scope("sample"), jax.enable_x64(False):
        one_row = functools.partial(advance, relaxed=relaxed, top=state.capacity.max_top_logprobs, add=add)
        rows, emitted = jax.vmap(one_row)(state.rows, forward.counts, forward.drafts, logits, token_mask)

    memory = state.memory
    if drafter and hidden is not None:
        with jax.named_scope("observe"):
            memory = drafter.observe(memory, rows, forward.feed(state, hidden), hidden)
    return state.replace(rows=rows, pools=release_pages(rows, state.pools), memory=memory), emitted


def mask_words(vocab_size: int) -> int:
    """The width of a token mask."""
    return -(-vocab_size // 32)


@jax.enable_x64(False)
def schedule(state: State, *, width: int, prefill: bool) -> tuple[State, Feed]:
    """Hand out pages, and choose the waiting tokens to feed, leaving room for `width` tokens of every row."""
    batch, shared = state.capacity.batch, state.capacity.prefill_tokens if prefill else 0
    rows, pools = assign_pages(state.rows, state.pools, state.capacity)
    counts = assign_tokens(rows, pools, each=width, shared=shared)
    shape = (batch * width + shared,) if prefill else (batch, width)
    return state.replace(rows=rows, pools=pools), Feed(pools, rows.cached, counts, shape, rows.prompt_length)


def run_steps(
    model: Model,
    state: State,
    drafter: Drafter | None = None,
    *,
    steps: int,
    relaxed: Relaxed | None = None,
    prefill: bool = True,
) -> tuple[State, Emitted]:
    """Take up to `steps` steps in one call, and stack what they emit.

    It stops early when no row has a token to feed, or when the next step needs the other value of `prefill`.
    """
    check_count("steps", steps)

    def goes_on(loop: tuple[Array, State, Emitted]) -> Array:
        taken, state, _ = loop
        is_suited = (taken == 0) | ((backlog(state.rows) > 0) == prefill)
        return (taken < steps) & (state.rows.waiting > 0).any() & is_suited

    def take_step(loop: tuple[Array, State, Emitted]) -> tuple[Array, State, Emitted]:
        taken, state, log = loop
        state, emitted = step(model, state, drafter, relaxed=relaxed, prefill=prefill)
        return taken + 1, state, jax.tree.map(lambda log, new: log.at[taken].set(new), log, emitted)

    nothing = Emitted.nothing((steps, state.capacity.batch), step_width(drafter), state.capacity.max_top_logprobs)
    return lax.while_loop(goes_on, take_step, (jnp.int32(0), state, nothing))[1:]


def step_width(drafter: Drafter | None) -> int:
    """The most tokens that a decoding row feeds, or gains, in a step."""
    return 1 + (drafter.length if drafter else 0)


def _usable(drafts: Int[Array, "batch length"], counts: Int[Array, " batch"], vocab_size: int) -> Array:
    """Each row's first `counts` drafts, up to the first that is not a token, and then -1."""
    drafts, index = drafts.astype(jnp.int32), jnp.arange(drafts.shape[1], dtype=jnp.int32)[None]
    is_usable = (index < counts[:, None]) & (drafts >= 0) & (drafts < vocab_size)
    return jnp.where(index < jnp.where(is_usable, index.size, index).min(axis=1, keepdims=True), drafts, -1)
