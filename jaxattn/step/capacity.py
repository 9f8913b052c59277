"""The sizes that a step is compiled for."""

import dataclasses
from collections.abc import Collection

import jax.numpy as jnp

from jaxattn.cache.dtypes import CacheDTypeLike
from jaxattn.cache.format import Window
from jaxattn.checks import check_number
from jaxattn.step.request import MAX_LENGTH, MAX_TOP_LOGPROBS, Request

MAX_PAGES = 2**31 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacity:
    """Every size that shapes the state. Changing one compiles the step again.

    Attributes:
        batch: Rows, each of which holds one request at a time.
        max_length: Tokens in a row, with its prompt.
        pages: Pages in each layer's cache. The default is enough for every row at full length.
        page_size: Tokens in a page.
        cache_dtype: How keys and values are stored.
        prefill_tokens: Prompt tokens that one step takes, beside the decoding rows and the places of idle ones.
        max_banned: Banned tokens in a request.
        max_stop: A request's end tokens, its stop sequences, the tokens in each of those, and the tokens that close
            its thinking.
        max_logit_bias: Tokens in a request's `logit_bias`.
        max_top_logprobs: A request's `top_logprobs`, up to 20.
    """

    batch: int
    max_length: int
    pages: int | None = None
    page_size: int = 64
    cache_dtype: CacheDTypeLike = jnp.int8
    prefill_tokens: int = 512
    max_banned: int = 16
    max_stop: int = 8
    max_logit_bias: int = 16
    max_top_logprobs: int = 0

    def __post_init__(self) -> None:
        sizes = "batch", "max_length", "page_size", "prefill_tokens", "max_banned", "max_stop", "max_logit_bias"
        limits = dict.fromkeys(sizes, (1, MAX_LENGTH)) | {"max_top_logprobs": (0, MAX_TOP_LOGPROBS)}
        if self.pages is not None:
            limits["pages"] = 1, MAX_PAGES
        for name, (low, high) in limits.items():
            check_number(name, getattr(self, name), low, high, whole=True)
            object.__setattr__(self, name, int(getattr(self, name)))  # An array would not be hashable.

    @property
    def stop_sequences(self) -> int:
        """The stop sequences that a row has room for."""
        return self.max_stop

    def pages_for(self, tokens: int) -> int:
        """The pages that `tokens` fill."""
        return -(-tokens // self.page_size)

    def row_pages(self, window: Window | None) -> int:
        """The most pages that a row can use at once."""
        whole = self.pages_for(self.max_length)
        if window is None:
            return whole
        # One more for a window that starts inside a page, and one to grow into.
        return min(whole, self.pages_for(window.sinks) + self.pages_for(window.recent + self.prefill_tokens) + 2)

    def pool_pages(self, window: Window | None) -> int:
        """Pages in the cache of a layer. With a window, it gets no more than its rows can use."""
        usable = self.batch * self.row_pages(window)
        if self.pages is None:
            return usable
        return self.pages if window is None else min(self.pages, usable)

    def chunk_tokens(self, window: Window | None) -> int:
        """How many of a row's waiting tokens get their pages at once: all, or with a window, a chunk that fits."""
        if window is None:
            return self.max_length
        room = (self.pool_pages(window) - self.pages_for(window.sinks) - 1) * self.page_size - window.recent + 2
        # With no room for a whole window, `check_pages` lets in only requests that fit whole.
        return min(room, self.prefill_tokens) if room > 0 else self.prefill_tokens

    def pages_needed(self, length: int, window: Window | None) -> int:
        """The smallest pool in which a row can grow to `length` tokens. Its last token is never cached."""
        whole = self.pages_for(length - 1)
        if window is None:
            return whole
        return min(whole, self.pages_for(window.sinks) + self.pages_for(window.recent - 1) + 1)

    def holds(self, length: int, windows: Collection[Window | None]) -> bool:
        """Whether a row alone can grow to `length` tokens in the pools of these windows."""
        return all(self.pages_needed(length, window) <= self.pool_pages(window) for window in windows)

    def check(self, request: Request) -> None:
        """Refuse a request that a row has no room for."""
        sizes = {
            "the prompt with max_new_tokens": (request.max_length, "max_length", self.max_length),
            "banned_tokens": (len(request.banned_tokens), "max_banned", self.max_banned),
            "end_tokens, stop_sequences or thinking": (request.max_stop, "max_stop", self.max_stop),
            "logit_bias": (len(request.logit_bias or ()), "max_logit_bias", self.max_logit_bias),
            "top_logprobs": (request.top_logprobs, "max_top_logprobs", self.max_top_logprobs),
        }
        for name, (size, limit, most) in sizes.items():
            if size > most:
                raise ValueError(f"{name} has {size} entries, but {limit}={most}; raise {limit}")

    def check_pages(self, request: Request, windows: Collection[Window | None]) -> None:
        """Refuse a request that can never finish in the pools of these windows."""
        length = min(request.max_length, self.max_length)
        if not self.holds(length, windows):
            needed = max(self.pages_needed(length, window) for window in windows)
            raise ValueError(
                f"a prompt of {len(request.prompt)} tokens with max_new_tokens={request.max_new_tokens} needs "
                f"{needed} pages of {self.page_size}, but pages={self.pages}; raise pages or ask for fewer tokens"
            )
