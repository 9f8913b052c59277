"""Finding the pages that all rows begin with."""

import dataclasses

import jax.numpy as jnp

from jaxattn.batch import Batch, new_token_counts


def split_prefix(batch: Batch, shape: tuple[int, ...], page_size: int, is_causal: bool) -> tuple[Batch, Batch]:
    """One row that holds the shared pages, and the rows without them.

    A page is shared if every row with new tokens has it, at the same place, and all those tokens see all of it.
    """
    table, counts = batch.page_table, new_token_counts(batch, shape)
    is_live = (counts > 0) & (batch.lengths > 0)
    leader, entry = table[is_live.argmax()], jnp.arange(table.shape[1])
    seen = batch.lengths - (counts if is_causal else 1)  # a row keeps one token, as length 0 would make it padding
    agrees = (table == leader) & (entry < (seen // page_size)[:, None])
    shared = jnp.where((agrees | ~is_live[:, None]).all(axis=0) & is_live.any(), len(entry), entry).min()
    prefix = Batch(leader[None], shared[None] * page_size)
    own_table = table.at[:, entry + shared].get(mode="fill", fill_value=-1)
    own_lengths = jnp.where(is_live, batch.lengths - shared * page_size, 0)
    return prefix, dataclasses.replace(batch, page_table=own_table, lengths=own_lengths)
