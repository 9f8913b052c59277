"""The host's index of full pages by their tokens and their whole past.

The device keeps and evicts the pages (step/pool.py), and is a few steps ahead of this index. So what is found here is
only a hint, which the device checks against the page's version before it uses it.
"""

import array
import dataclasses
import hashlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxattn.engine.arguments import WithKeywords
from jaxattn.engine.program import Flat
from jaxattn.engine.report import Report
from jaxattn.step import State
from jaxattn.step.admission import Hints
from jaxattn.step.decode import step_width
from jaxattn.step.feed import Feed

type Digest = bytes


class PageDigests:
    """A name for each page of a sequence: the SHA-256 of all that its keys and values depend on.

    Nobody can find two texts with one SHA-256, by chance or by design, so equal names are taken for equal pages.

    Args:
        tokens: The sequence, which may go on growing.
        salt: Anything else that all its pages depend on.
        tokens_ahead: How many of the tokens after a page count as its own.
    """

    def __init__(self, tokens: Sequence[int], page_size: int, *, salt: int, tokens_ahead: int):
        self._tokens, self._page_size, self._tokens_ahead = tokens, page_size, tokens_ahead
        self._hash, self._digests = hashlib.sha256(salt.to_bytes(8)), list[Digest]()

    def all(self) -> list[Digest]:
        """Those of the pages that a token follows. A sequence's last token is never taken from the cache."""
        size = self._page_size
        for start in range(len(self._digests) * size, len(self._tokens) - size, size):
            self._hash.update(array.array("i", self._tokens[start : start + size + self._tokens_ahead]))
            self._digests.append(self._hash.digest())
        return self._digests


class PrefixCache:
    """For each pool, which page holds what. It has at most one entry for each page."""

    def __init__(self, pool_pages: Sequence[int]):
        self._pools = [_PoolIndex(pages) for pages in pool_pages]

    def __contains__(self, digest: Digest) -> bool:
        return all(digest in pool.pages for pool in self._pools)

    def hints(self, digests: Sequence[Digest]) -> list[Hints]:
        return [pool.hints(digests) for pool in self._pools]

    def update(self, report: Report, digest_at: Callable[[int], Digest | None]) -> int:
        """Follow a call, and count its evictions. `digest_at` names a page by its flat index in the page table."""
        changes = zip(self._pools, report.versions, report.filled_by, strict=True)
        return sum(pool.update(versions, filled_by, digest_at) for pool, versions, filled_by in changes)


class _PoolIndex:
    def __init__(self, pages: int):
        self.pages: dict[Digest, int] = {}
        self._digests: dict[int, Digest] = {}
        self._versions, self._is_full = np.zeros(pages, np.int32), np.zeros(pages, bool)

    def hints(self, digests: Sequence[Digest]) -> Hints:
        pages = [self.pages.get(digest, -1) for digest in digests]
        return Hints(pages, self._versions[pages].tolist())

    def update(self, versions: np.ndarray, filled_by: np.ndarray, digest_at: Callable[[int], Digest | None]) -> int:
        is_reused, is_full = versions != self._versions, filled_by >= 0
        evictions = sum(self._forget(page) for page in np.flatnonzero(is_reused & self._is_full).tolist())
        filled = np.flatnonzero(is_full & (is_reused | ~self._is_full))
        for page, entry in zip(filled.tolist(), filled_by[filled].tolist(), strict=True):
            if digest := digest_at(entry):
                self._forget(self.pages.get(digest, -1))  # An older copy would be evicted sooner.
                self.pages[digest], self._digests[page] = page, digest
        self._versions, self._is_full = versions, is_full
        return evictions

    def _forget(self, page: int) -> bool:
        if digest := self._digests.pop(page, None):
            del self.pages[digest]
        return digest is not None


def reads_prompt_lengths(program: Flat, state: State) -> bool:
    """Whether the model's keys depend on the length of the prompt, as under a length-dependent rotary variant.

    It is read off the model's own program, so no model has to declare it.
    """
    jaxpr = _extend.trace(state.rows.prompt_length, program, state).jaxpr.jaxpr
    _, is_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return is_used[0]


@jax.jit
def _extend(prompt_lengths: jax.Array, program: Flat, state: State) -> object:
    rows, capacity, whole = state.rows, state.capacity, program.unflatten()
    # In the shape of the largest step, which can then reuse the layers' traces.
    model, shape = whole.model, (capacity.batch * step_width(whole.drafter) + capacity.prefill_tokens,)
    feed = Feed(state.pools, rows.cached, jnp.minimum(rows.waiting, 1), shape, prompt_lengths)
    if isinstance(model, WithKeywords):  # Under batch_invariant, `tokenwise` seems to use all that it is given.
        model = dataclasses.replace(model, for_extend=tuple(x for x in model.for_extend if x[0] != "batch_invariant"))
    return feed.run(model, rows.tokens, state.caches)
