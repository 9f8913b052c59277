"""From logits to a token.

Every function here takes one position of one row; `jax.vmap` makes it a batch. Logits of any float type are taken as
float32, in which a small penalty is not rounded away.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

# Tokens are drawn by block and then within the block, so that noise is needed for few of them. Common vocabulary
# sizes are multiples of this.
BLOCK = 128
DRAWS = 4  # In one round of top-p. A batch goes on until its last row is done, and this makes one round the rule.

_SKIP_NEGATIVE: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


def one_row(name: str, x: ArrayLike, dtype: DTypeLike = jnp.int32) -> Array:
    """`x` as an array with one axis. A batch would otherwise be indexed by row, as if rows were tokens."""
    x = jnp.asarray(x, dtype)
    if x.ndim != 1:
        raise ValueError(f"{name} has shape {x.shape}; it must be one row, with one axis; for a batch use jax.vmap")
    return x


def penalize(
    logits: Float[Array, " vocab"],
    context: Int[Array, " context"],
    generated: Int[Array, " generated"],
    *,
    repetition: ArrayLike = 1.0,
    frequency: ArrayLike = 0.0,
    presence: ArrayLike = 0.0,
) -> Float[Array, " vocab"]:
    """Lower the logits of tokens that have appeared. Ids outside the vocabulary, such as -1, are ignored.

    A token in `context` has its logit divided by `repetition`, or multiplied if it is negative. Then a token that
    is c > 0 times in `generated` loses c · `frequency` + `presence`.
    """
    logits = one_row("logits", logits, jnp.float32)
    context, generated = one_row("context", context), one_row("generated", generated)
    # These touch only the tokens named, and the copies of a token all write the same value.
    seen = logits[context]
    logits = logits.at[context].set(jnp.where(seen < 0, seen * repetition, seen / repetition), **_SKIP_NEGATIVE)
    logits = logits.at[generated].set(logits[generated] - presence, **_SKIP_NEGATIVE)
    return logits.at[generated].subtract(frequency, **_SKIP_NEGATIVE)


def ban(logits: Float[Array, " vocab"], tokens: Int[Array, " banned"]) -> Float[Array, " vocab"]:
    """Give `tokens` a logit of -inf. Ids outside the vocabulary, such as -1, are ignored."""
    return one_row("logits", logits, jnp.float32).at[one_row("tokens", tokens)].set(-jnp.inf, **_SKIP_NEGATIVE)


def sample(
    key: PRNGKeyArray,
    logits: Float[Array, " vocab"],
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
) -> Int[Array, ""]:
    """Draw a token from softmax(logits / temperature), cut to the top k and then to the top p of what is left.

    A temperature of 0 takes the best token, and `top_k=0` cuts nothing. Tokens that tie are kept or cut together.

    Nothing is sorted. A token is within the top p if the likelier tokens weigh less than p. So draw a few
    tokens, weigh what is likelier than each, and take the first that passes. If none does, draw again from the tokens
    that are likelier than all of them. Each round reads the logits once. Draws use Gumbel noise, so with one key,
    similar distributions tend to give the same token.
    """
    logits = one_row("logits", logits, jnp.float32)
    best = jnp.argmax(logits)
    highest = logits[best]
    blocks = jnp.pad(logits, (0, -len(logits) % BLOCK), constant_values=-jnp.inf).reshape(-1, BLOCK)
    is_random = jnp.greater(temperature, 0)
    # A loop of one turn or none, because under vmap a cond would run even when no row needs it.
    turns = (is_random & jnp.greater(top_k, 0) & jnp.less(top_k, len(logits))).astype(jnp.int32)
    least = lax.fori_loop(0, turns, lambda *_: _kth_largest(logits, top_k), jnp.float32(-jnp.inf))

    def log_weights(x: Array, floor: ArrayLike) -> Array:
        return jnp.where((x >= least) & (x > floor), (x - highest) / temperature, -jnp.inf)

    def weigh_blocks(*floors: ArrayLike) -> list[Array]:
        weights = jnp.exp(log_weights(blocks, -jnp.inf))
        # Without the barrier, XLA reads all the logits again for the sum of these sums.
        return lax.optimization_barrier([jnp.where(blocks > floor, weights, 0).sum(axis=1) for floor in floors])

    def draw(search: tuple[Array, ...]) -> tuple[Array, ...]:
        _, _, attempt, floor, weights = search
        noise = jax.random.gumbel(jax.random.fold_in(key, attempt), (DRAWS, len(blocks) + BLOCK))
        block = jnp.argmax(jnp.log(weights) + noise[:, BLOCK:], axis=1)
        tokens = block * BLOCK + jnp.argmax(log_weights(blocks[block], floor) + noise[:, :BLOCK], axis=1)
        drawn = logits[tokens]
        likelier = jnp.stack(weigh_blocks(*drawn))
        is_within = likelier.sum(axis=1) < nucleus
        return ~is_within.any(), tokens[is_within.argmax()], attempt + 1, drawn.max(), likelier.min(axis=0)

    (weights,) = weigh_blocks(-jnp.inf)
    nucleus = top_p * weights.sum()
    start: tuple[Array, ...] = is_random & (nucleus > 0), best, jnp.int32(0), jnp.float32(-jnp.inf), weights
    # Each round rules a token out, so the bound is never met. But a loop in a CUDA graph needs a test to compute.
    return lax.while_loop(lambda search: search[0] & (search[2] < len(logits)), draw, start)[1]


def _kth_largest(x: Float[Array, " vocab"], k: ArrayLike) -> Float[Array, ""]:
    """Found bit by bit, as an integer that counts the float32 values from the lowest."""
    sign = jnp.uint32(1 << 31)

    def as_float(ordinal: Array) -> Array:
        return lax.bitcast_convert_type(jnp.where(ordinal >= sign, ordinal ^ sign, ~ordinal), jnp.float32)

    def try_bit(ordinal: Array, bit: Array) -> tuple[Array, None]:
        return jnp.where(len(x) - (x < as_float(ordinal | bit)).sum() >= k, ordinal | bit, ordinal), None

    return as_float(lax.scan(try_bit, jnp.uint32(0), sign >> jnp.arange(32, dtype=jnp.uint32))[0])
