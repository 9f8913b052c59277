"""Which channels of a head form pairs, and the rotation of those pairs."""

import dataclasses
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxattn.rotary.checks import check_counts

type Pairing = Literal["half", "interleaved"]


@dataclasses.dataclass(frozen=True)
class Pairs:
    """`count` pairs of channels, from channel `offset` on."""

    count: int
    offset: int
    pairing: Pairing

    @classmethod
    def locate(cls, head_dim: int, rotary_dim: int | None, offset: int, pairing: Pairing) -> Self:
        """The pairs that `Rotary`'s attributes of these names describe, checked."""
        check_counts(1, head_dim=head_dim)
        check_counts(0, offset=offset)
        rotary_dim = max(head_dim - offset, 0) if rotary_dim is None else rotary_dim
        check_counts(0, rotary_dim=rotary_dim)
        if rotary_dim % 2:
            raise ValueError(f"rotary_dim={rotary_dim} must be even, since channels rotate in pairs")
        if offset + rotary_dim > head_dim:
            raise ValueError(f"offset={offset} plus rotary_dim={rotary_dim} must be at most head_dim={head_dim}")
        if pairing not in ("half", "interleaved"):
            raise ValueError(f"pairing={pairing!r} must be 'half' or 'interleaved'")
        return cls(rotary_dim // 2, offset, pairing)

    def channels(self) -> Int[np.ndarray, "2 pairs"]:
        """The first and the second channel of each pair."""
        channels = self.offset + np.arange(2 * self.count)
        return channels.reshape(2, self.count) if self.pairing == "half" else channels.reshape(self.count, 2).T

    def rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        end = self.offset + 2 * self.count
        part = x[..., self.offset : end].astype(jnp.float32)
        a, b = jnp.split(part, 2, -1) if self.pairing == "half" else (part[..., ::2], part[..., 1::2])
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], -2 if self.pairing == "half" else -1)
        return jnp.concatenate([x[..., : self.offset], turned.reshape(part.shape).astype(x.dtype), x[..., end:]], -1)
