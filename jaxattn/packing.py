"""Ragged layouts: where each row's tokens lie in a packed or padded array."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class TokenLayout(NamedTuple):
    """For each token: its row, its index among the row's tokens, and whether it is real. Padding has 0, 0, False."""

    row: Int[Array, "*tokens"]
    column: Int[Array, "*tokens"]
    is_real: Bool[Array, "*tokens"]


def row_starts(counts: Int[Array, " batch"]) -> Int[Array, " batch"]:
    """Where each row begins when rows of `counts` tokens lie end to end."""
    return jnp.cumsum(counts) - counts


def token_layout(counts: Int[Array, " batch"], shape: tuple[int, ...]) -> TokenLayout:
    """The layout of rows of `counts` tokens in an array of `shape`: packed `(tokens,)` or padded `(batch, q_len)`."""
    if len(shape) == 2:
        row, column = jnp.indices(shape, jnp.int32)
        is_real = column < counts[:, None]
    else:
        token = jnp.arange(shape[0], dtype=jnp.int32)
        row = jnp.searchsorted(jnp.cumsum(counts), token, side="right", method="compare_all")
        is_real = row < len(counts)
        column = token - row_starts(counts).at[row].get(mode="clip")
    return TokenLayout(jnp.where(is_real, row, 0), jnp.where(is_real, column, 0), is_real)
