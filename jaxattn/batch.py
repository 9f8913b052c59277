"""What all layers share in one step."""

import dataclasses

import jax
from jaxtyping import Array, Bool, Int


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
    """

    page_table: Int[Array, "batch max_pages"]
    lengths: Int[Array, " batch"]
    q_lengths: Int[Array, " batch"] | None = None
    positions: Int[Array, "..."] | None = None
    tree_mask: Bool[Array, "batch q_len q_len"] | None = None
    dropped_pages: Int[Array, " batch"] | None = None
