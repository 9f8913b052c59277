"""A cache's format: all that is fixed when a program that uses it is compiled."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxattn.cache.quantize import QUANTIZED_DTYPES, Rounding
from jaxattn.checks import check_count

TILE = 64  # tokens that a kernel takes at once: the rows of one tensor-core product
KEY_ALIGNMENT = 32  # channels that one int8 tensor-core product contracts
VALUE_ALIGNMENT = 16  # bytes in a row of one of `ldmatrix`'s matrices


class Window(NamedTuple):
    """What a windowed cache keeps: a sequence's first `sinks` tokens and its last `recent`, the query's included."""

    recent: int
    sinks: int = 0

    @classmethod
    def of(cls, sliding_window: int | None, num_sink_tokens: int) -> Self | None:
        """From the public arguments, which it checks. None is no window."""
        check_count("num_sink_tokens", num_sink_tokens, minimum=0)
        if sliding_window is None:
            return None
        check_count("sliding_window", sliding_window)
        if sliding_window <= num_sink_tokens:
            raise ValueError(
                f"sliding_window={sliding_window} must be more than num_sink_tokens={num_sink_tokens}, "
                "since it counts them and the query's own token"
            )
        return cls(int(sliding_window - num_sink_tokens), int(num_sink_tokens))

    def __str__(self) -> str:
        return f"sliding_window={self.recent + self.sinks}" + f", num_sink_tokens={self.sinks}" * (self.sinks > 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheFormat:
    """How tokens are stored, and for how long. Kernels, append and sizing ask this, and never the arrays.

    A page is cut into *strips* of at most one kernel tile, so that each copy is contiguous. Keys and values are stored
    token by token. Transposed values would suit 8-bit tensor cores, but a new token would dirty a whole strip.

    In a *latent* cache a key begins with its value. Those channels are stored once, as the value, and the stored key is
    the rest: the rotary channels. So each part has a scale of its own.
    """

    key_dtype: jnp.dtype
    value_dtype: jnp.dtype
    page_size: int
    head_dim: int
    value_dim: int
    is_latent: bool = False
    is_conditioned: bool = False
    rounding: Rounding = "even"
    window: Window | None = None

    def __post_init__(self) -> None:
        if self.is_latent and self.value_dim >= self.head_dim:
            raise ValueError(
                f"latent=True needs a value_dim under head_dim={self.head_dim}, and it is {self.value_dim}; "
                "head_dim counts the latent channels and the rotary ones, as in head_dim=576, value_dim=512"
            )
        if self.key_dim % self.key_packing or self.value_dim % self.value_packing:
            raise ValueError(
                f"head_dim={self.head_dim} and value_dim={self.value_dim} must be even where they are stored in int4, "
                "since two channels share a byte"
            )

    @property
    def dtype(self) -> jnp.dtype:
        """Of the stored arrays and of the tensor cores' operands. It is int8 for int4 too (nibbles.py)."""
        return jnp.dtype(jnp.int8) if self.key_dtype == jnp.int4 else self.key_dtype

    @property
    def bits(self) -> int:
        """Of an element of the stored arrays."""
        return jax.dtypes.itemsize_bits(self.dtype)

    @property
    def key_packing(self) -> int:
        """How many key channels share an element."""
        return self.bits // jax.dtypes.itemsize_bits(self.key_dtype)

    @property
    def value_packing(self) -> int:
        return self.bits // jax.dtypes.itemsize_bits(self.value_dtype)

    @property
    def is_quantized(self) -> bool:
        """Whether each token and head has a key scale and a value scale."""
        return self.dtype in QUANTIZED_DTYPES

    @property
    def has_hadamard_values(self) -> bool:
        """Whether values are stored after a Hadamard transform, which attention undoes on its output."""
        return self.value_dtype == jnp.int4 or (self.is_latent and self.is_conditioned)

    @property
    def has_hadamard(self) -> bool:
        """Whether keys or values are."""
        return self.is_conditioned or self.has_hadamard_values

    @property
    def is_wide(self) -> bool:
        """Whether its tiles are so large that only a kernel of their own can take them."""
        return self.is_latent or self.head_dim > 256

    @property
    def key_dim(self) -> int:
        """The channels of a stored key."""
        return self.head_dim - self.value_dim * self.is_latent

    @property
    def key_width(self) -> int:
        """The same with their padding."""
        return pl.align_to(self.key_dim, KEY_ALIGNMENT)

    @property
    def value_width(self) -> int:
        return pl.align_to(self.value_dim, VALUE_ALIGNMENT)

    @property
    def strip(self) -> int:
        """The tokens of a strip."""
        return TILE if self.page_size % TILE == 0 else self.page_size

    @property
    def key_shape(self) -> tuple[int, int]:
        """Of a strip's keys."""
        return self.strip, self.key_width // self.key_packing

    @property
    def value_shape(self) -> tuple[int, int]:
        """Of a strip's values."""
        return self.strip, self.value_width // self.value_packing

    @property
    def sink_pages(self) -> int:
        """The leading pages of a sequence that its window never lets go."""
        return 0 if self.window is None else pl.cdiv(self.window.sinks, self.page_size)

    def check_keeps(self, attended: Window | None) -> None:
        """Refuses attention that reaches tokens whose pages may have been freed."""
        kept = self.window
        if kept is not None and (attended is None or attended.recent > kept.recent or attended.sinks > kept.sinks):
            raise ValueError(
                f"attention with {attended or 'sliding_window=None'} sees tokens that a cache made with {kept} does "
                "not keep; attend with the cache's window, or give KVCache.create the window that you attend with"
            )
