"""Appending inside a decode kernel, in a step of one new token for each row.

The token's key and value arrive behind its queries. A block's last split quantises them as the append kernel would,
adds them to its softmax, and stores them once it has read their tile. So no tile waits for a store.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxattn.attention.kernels.decode.softmax import Key
from jaxattn.attention.kernels.softmax import LOG2_E
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.cache.append_kernel import Place, Token, Writer
from jaxattn.cache.quantize import MIN_SCALE
from jaxattn.device import mosaic


@dataclasses.dataclass(frozen=True)
class NewToken:
    """One head of a block's new token. Every split encodes it, which saves a branch, but only one owns it."""

    token: Token
    place: Place
    is_own: jax.Array
    writer: Writer

    def score(
        self,
        scoring: Scoring,
        q: jax.Array,
        positions: jax.Array,
        dot_offset: jax.Array | None,
        slope: jax.Array | None,
    ) -> Key:
        """For the queries `q`, in the stored basis. The last three arguments are `[columns]`."""
        token = self.token
        k, v = (jnp.concatenate([piece.astype(jnp.float32) for piece in x]) for x in (token.k, token.v))
        dots = (q * mosaic.spread(k, q.shape, 0)).sum(axis=0) * (1.0 if token.k_scale is None else token.k_scale)
        key = mosaic.signed(jnp.where(self.is_own, positions, NOWHERE))
        logits = scoring.logits(dots, positions, key, dot_offset, slope) * LOG2_E
        log_v_scale = 0.0 if token.v_scale is None else jnp.log2(jnp.maximum(token.v_scale, MIN_SCALE))
        return Key(logits, log_v_scale, v)

    def store(self, head: jax.Array) -> None:
        self.writer.write(self.place._replace(strip=jnp.where(self.is_own, self.place.strip, -1)), head, self.token)
