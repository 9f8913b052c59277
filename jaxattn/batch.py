"""What all layers share in one step."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxattn.checks import as_indices, check_shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """The rows of one step. Layers with the same window share a `Batch`.

    Attributes:
        page_table: Each row's pages in order, with -1 for no page.
        lengths: Each row's tokens, including the new ones.
        q_lengths: Each row's new tokens. Required for packed tokens; otherwise the default is all `q_len`.
        positions: The new tokens' rotary positions, shaped like the tokens, with a leading 3 for M-RoPE. The
            default is a token's index in its sequence, or under `tree_mask` the index that its depth gives it.
        tree_mask: Which new tokens each new token sees.
        dropped_pages: Pages cut out of each row's table, after its sink pages, because they left the window.
        prompt_lengths: Each row's prompt. With these, a length-dependent rotary variant turns a token as if the prompt
            had come in one call and each later token in its own, however they do come.
        share_prefix: Read the pages that all rows begin with once for the whole batch. Static.
    """

    page_table: Int[Array, "batch max_pages"]
    lengths: Int[Array, " batch"]
    q_lengths: Int[Array, " batch"] | None = None
    _: dataclasses.KW_ONLY
    positions: Int[Array, "..."] | None = None
    tree_mask: Bool[Array, "batch q_len q_len"] | None = None
    dropped_pages: Int[Array, " batch"] | None = None
    prompt_lengths: Int[Array, " batch"] | None = None
    share_prefix: bool = dataclasses.field(default=False, metadata={"static": True})


def checked_batch(
    name: str,
    x: jax.Array,
    page_table: ArrayLike,
    lengths: ArrayLike,
    q_lengths: ArrayLike | None,
    dropped_pages: ArrayLike | None,
    tree_mask: ArrayLike | None = None,
) -> Batch:
    """Checks a call's row arguments against each other and against its tokens `x`, which errors call `name`."""
    if x.ndim not in (3, 4):
        raise ValueError(
            f"{name} has shape {x.shape}; it must be [batch, q_len, heads, head_dim] or, packed, "
            "[tokens, heads, head_dim]"
        )
    is_packed = x.ndim == 3
    if is_packed and q_lengths is None:
        raise ValueError(
            f"{name} has the packed shape {x.shape}, which needs q_lengths; for one token per row pass {name}[:, None]"
        )
    page_table = as_indices("page_table", page_table, batch=None if is_packed else len(x), max_pages=None)
    batch = len(page_table)
    if tree_mask is not None:
        tree_mask = jnp.asarray(tree_mask)
        if tree_mask.dtype != jnp.bool_:
            raise ValueError(f"tree_mask has dtype {tree_mask.dtype}; use bool (unpack_tree_mask reads packed masks)")
        q_len = tree_mask.shape[-1] if is_packed and tree_mask.ndim else x.shape[1]
        check_shape("tree_mask", tree_mask, batch=batch, q_len=q_len, new_keys=q_len)
    return Batch(
        page_table,
        as_indices("lengths", lengths, batch=batch),
        None if q_lengths is None else as_indices("q_lengths", q_lengths, batch=batch),
        tree_mask=tree_mask,
        dropped_pages=None if dropped_pages is None else as_indices("dropped_pages", dropped_pages, batch=batch),
    )


def new_token_counts(batch: Batch, shape: tuple[int, ...]) -> Int[Array, " batch"]:
    """Each row's new tokens, at most as many as fit the packed or padded `shape`."""
    if batch.q_lengths is None:
        return jnp.full_like(batch.lengths, shape[-1])
    return jnp.clip(batch.q_lengths, 0, shape[-1])


def dropped_tokens(batch: Batch, page_size: int) -> Int[Array, " batch"]:
    """How far each row's tokens have moved toward the start of its table."""
    if batch.dropped_pages is None:
        return jnp.zeros_like(batch.lengths)
    return jnp.clip(batch.dropped_pages, 0, jnp.iinfo(jnp.int32).max // page_size) * page_size
