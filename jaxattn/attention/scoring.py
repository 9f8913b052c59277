"""Which keys a query sees, and with what logit. The XLA path and the kernels both call these element-wise functions."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.cache.format import Window
from jaxattn.checks import check_bool, is_number

MAX_SOFT_CAP = 1000  # beyond this, the rounding of tanh would show in the logits
NOWHERE = -(2**30)
"""The position of a padding query, and of a key that is absent or that a tree hides."""


def precise_tanh(x: jax.Array) -> jax.Array:
    """The GPU's own tanh is off by 5e-4 of the cap, which would be 2% of a probability; this is off by 2e-7 of it."""
    return 1 - 2 / (1 + jnp.exp(jnp.minimum(2 * x, 30.0)))


class Range(NamedTuple):
    start: jax.Array
    end: jax.Array  # exclusive


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """The options that are fixed when attention is compiled, as callers give them. `paged_attention` explains each.

    A new one takes a field here, its effect in `Scoring`, and a keyword of `paged_attention` and `dense_attention`.
    Layers inherit it.
    """

    scale: float | None = None
    is_causal: bool = True
    sliding_window: int | None = None
    num_sink_tokens: int = 0
    logits_soft_cap: float | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and not is_number(self.scale):
            raise ValueError(f"scale={self.scale!r} must be a finite Python number; multiply q by a traced scale")
        check_bool("is_causal", self.is_causal)
        cap = self.logits_soft_cap
        if cap is not None and not (is_number(cap) and 0 < cap <= MAX_SOFT_CAP):
            raise ValueError(
                f"logits_soft_cap={cap!r} must be a Python number in (0, {MAX_SOFT_CAP}], or None for no cap"
            )
        if self.window is not None and not self.is_causal:
            raise ValueError(f"sliding_window={self.sliding_window} needs is_causal=True; or mask with bias")

    @property
    def window(self) -> Window | None:
        return Window.of(self.sliding_window, self.num_sink_tokens)

    def for_heads(self, head_dim: int, scale_factor: float = 1.0) -> "Scoring":
        """These options with their scale settled, and multiplied by `scale_factor`."""
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(ScoringOptions)}
        options["scale"] = (head_dim**-0.5 if self.scale is None else float(self.scale)) * scale_factor
        return Scoring(**options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scoring(ScoringOptions):
    """What the options mean."""

    scale: float = dataclasses.field()  # required

    @property
    def has_modifier(self) -> bool:
        """Whether any option is set beyond the scale, causality and the window, which fast paths apply on their own.

        If so, every logit must come from `logits`. A new option counts without being listed.
        """
        return self != Scoring(
            scale=self.scale,
            is_causal=self.is_causal,
            sliding_window=self.sliding_window,
            num_sink_tokens=self.num_sink_tokens,
        )

    def sink_chunks(self, size: int) -> int:
        """How many chunks of `size` tokens, such as pages, the sink tokens take up."""
        return math.ceil(self.num_sink_tokens / size) if self.sliding_window else 0

    def window_start(self, query: jax.Array) -> jax.Array:
        """The first position after the sink tokens that a query at this position sees."""
        assert self.sliding_window is not None
        return query - (min(self.sliding_window - self.num_sink_tokens, -NOWHERE) - 1)

    def has_score_modifier(self, slopes: object | None, bias: object | None) -> bool:
        """Whether, with these ALiBi slopes and this bias, a visible key's logit is anything but its scaled dot."""
        return self.has_modifier or slopes is not None or bias is not None

    def visible(self, query: jax.Array, key: jax.Array) -> jax.Array:
        """Whether a query sees a key, given their positions."""
        visible = (key != NOWHERE) & (key <= query if self.is_causal else query != NOWHERE)
        if self.sliding_window is not None:
            in_window = key >= self.window_start(query)
            visible &= in_window | (key < self.num_sink_tokens) if self.num_sink_tokens else in_window
        return visible

    def keys_seen(self, query: jax.Array, length: jax.Array) -> tuple[Range, Range]:
        """`visible` as ranges, in a sequence of `length`: the sink tokens that have left the window, and the rest."""
        zero = jnp.zeros_like(query)
        start = zero if self.sliding_window is None else jnp.maximum(self.window_start(query), 0)
        sinks_end = jnp.minimum(start, min(self.num_sink_tokens, -NOWHERE))
        return Range(zero, sinks_end), Range(start, query + 1 if self.is_causal else length)

    def queries_seeing(self, key: jax.Array, length: jax.Array) -> Range:
        """`visible` as a range of queries, in a sequence of `length`."""
        if self.window is None:
            return Range(key if self.is_causal else jnp.zeros_like(key), length)
        recent, sinks = (min(x, -NOWHERE) for x in self.window)
        return Range(key, jnp.where(key < sinks, length, jnp.minimum(key + recent, length)))

    def logits(
        self,
        dots: jax.Array,
        query: jax.Array,
        key: jax.Array,
        dot_offset: jax.Array | None = None,
        slope: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        """Scale, soft cap, biases and mask, in that order. A hidden key gets -inf, whatever NaN its dot holds."""
        logits = self.unmasked_logits(dots, query, key, dot_offset, slope, bias)
        return jnp.where(self.visible(query, key), logits, -jnp.inf)

    def unmasked_logits(
        self,
        dots: jax.Array,
        query: jax.Array,
        key: jax.Array,
        dot_offset: jax.Array | None = None,
        slope: jax.Array | None = None,
        bias: jax.Array | None = None,
        tanh: Callable[[jax.Array], jax.Array] = precise_tanh,
    ) -> jax.Array:
        """`logits`, for the pairs that are visible. A backward kernel brings a `tanh` with a cheaper derivative."""
        logits = (dots if dot_offset is None else dots + dot_offset) * float(self.scale)
        if self.logits_soft_cap is not None:
            logits = tanh(logits * (1 / float(self.logits_soft_cap))) * float(self.logits_soft_cap)
        if slope is not None:
            distance = (query - key).astype(jnp.float32)
            logits -= slope * (distance if self.is_causal else jnp.abs(distance))
        if bias is not None:
            logits = jnp.where(bias == -jnp.inf, -jnp.inf, logits + bias)
        return logits
