"""Everything that a step changes, and the ways to change it between steps."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxattn.cache import KVCache, copy_pages
from jaxattn.cache.format import Window
from jaxattn.checks import as_indices, check_number, check_shape
from jaxattn.step import seeds
from jaxattn.step.admission import Admission, admit, empty_rows
from jaxattn.step.capacity import Capacity
from jaxattn.step.drafters import Drafter, Memory
from jaxattn.step.feed import Cached, Model, check_model
from jaxattn.step.pool import PagePool
from jaxattn.step.request import Request
from jaxattn.step.rows import Rows
from jaxattn.step.schedule import Pools, preempt_rows, ranks, reach


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """A batch of requests and their caches. Donate it to the step, which then updates the caches in place.

    Attributes:
        rows: Each row's tokens, progress and options.
        pools: A page pool for each distinct window.
        caches: The model's cache for each layer.
        memory: What the drafter keeps.
    """

    rows: Rows
    pools: Pools
    caches: list[KVCache]
    memory: Memory
    capacity: Capacity = dataclasses.field(metadata={"static": True})
    vocab_size: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    @jax.jit(static_argnames="capacity")
    def create(model: Model, capacity: Capacity, drafter: Drafter | None = None) -> "State":
        """A state with every row empty. Give the step the same drafter."""
        check_model(model)
        if not isinstance(drafter, Drafter | None):
            raise ValueError(f"drafter is a {type(drafter).__name__}; give a Drafter, such as DraftModel(model)")
        caches, memory = _caches(model, capacity), Memory([], None, model.vocab_size)
        if drafter:
            memory = memory.replace(caches=_caches(drafter, capacity), state=drafter.init_state(capacity.batch))
        pools = tuple(
            PagePool.create(
                batch=capacity.batch,
                max_pages=capacity.pages_for(capacity.max_length),
                pages=capacity.pool_pages(window),
                page_size=capacity.page_size,
                window=window,
            )
            for window in dict.fromkeys(cache.format.window for cache in (*caches, *memory.caches))
        )
        return State(empty_rows(capacity), pools, caches, memory, capacity, model.vocab_size)

    def replace(self, **changes: object) -> Self:
        """A state with other values for some fields."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def admit(self, requests: Mapping[int, Request | None], *, hold: Collection[int] = ()) -> Self:
        """Put each request in the row of its key, in place of what was there. None cancels a row. Call it on the host.

        Rows in `hold` stop before the last token of their prompt, until `fork` gives them a stream.
        """
        if not isinstance(requests, Mapping) or not all(isinstance(x, Request | None) for x in requests.values()):
            raise ValueError(f"requests={requests!r:.60} must map rows to requests, as in {{0: Request(prompt)}}")
        if others := [row for row in hold if requests.get(row) is None]:
            raise ValueError(f"hold names row {others[0]}, which gets no request; a row is held as it is admitted")
        for row, request in requests.items():
            check_number("row", row, 0, self.capacity.batch - 1, whole=True)
            if request is not None:
                try:
                    self._check(request)
                except ValueError as error:
                    raise ValueError(f"the request for row {row}: {error}") from None
        fresh_seed = seeds.fresh()

        def admission(row: int, request: Request) -> Admission:
            return Admission(request, seeds.of(request.seed, fresh_seed, row), is_held=row in hold)

        admissions = {int(row): None if x is None else admission(int(row), x) for row, x in requests.items()}
        rows, pools = _copy((self.rows, self.pools))  # so that this state stays whole
        rows, pools = admit(rows, pools, self.capacity, admissions)
        return self.replace(rows=rows, pools=pools)

    def _check(self, request: Request) -> None:
        if request.stop:
            raise ValueError(f"stop={request.stop!r:.60} needs a tokenizer; use jaxattn.Engine, or stop_sequences")
        if request.constraint:
            raise ValueError(f"{request.constraint[0]} needs a tokenizer; use jaxattn.Engine, or the step's token_mask")
        request.check_vocabulary(self.vocab_size)
        self.capacity.check(request)
        self.capacity.check_pages(request, [pool.window for pool in self.pools])

    @jax.enable_x64(False)
    def preempt(self, mask: Bool[Array, " batch"]) -> Self:
        """Take the pages of the rows in `mask`. They compute their caches again, and go on as they would have."""
        mask = jnp.asarray(mask)
        if mask.dtype != jnp.bool_:
            raise ValueError(f"mask has dtype {mask.dtype}; use bool, such as jnp.arange(batch) == row")
        check_shape("mask", mask, batch=self.capacity.batch)
        rows, pools = preempt_rows(self.rows, self.pools, mask)
        return self.replace(rows=rows, pools=tuple(pool.forget(mask) for pool in pools))

    @jax.enable_x64(False)
    def fork(self, parents: Int[Array, " batch"], streams: Int[Array, " batch"] | None = None) -> Self:
        """Make row i a copy of row `parents[i]` that shares its pages. Jit it, and donate the state.

        Only pages that are written already are shared, so a row can be forked at any time. If there is no page for
        the copy of a partly filled one, the child starts as preempted.

        Copies sample alike until they get different `streams` of randomness; a request starts on stream 0. A row that
        is given a stream is no longer held, and -1 leaves a row as it was copied.
        """
        parents, row = as_indices("parents", parents, batch=self.capacity.batch), jnp.arange(self.capacity.batch)
        rows, drafter_state = jax.tree.map(lambda x: x[parents], (self.rows, self.memory.state))
        rows = rows._replace(rank=ranks(2 * rows.rank + (parents != row).astype(jnp.int32)))
        if streams is not None:
            streams = as_indices("streams", streams, batch=self.capacity.batch)
            stream = jnp.where(streams < 0, rows.stream, streams.astype(jnp.uint32))
            rows = rows._replace(stream=stream, is_held=rows.is_held & (streams < 0))
        pools, copies = zip(*(pool.fork(parents, self.rows.cached) for pool in self.pools), strict=True)
        by_window = {pool.window: pages for pool, pages in zip(pools, copies, strict=True)}

        def copied(caches: Sequence[KVCache]) -> list[KVCache]:
            return [copy_pages(cache, *by_window[cache.format.window]) for cache in caches]

        lacks_copy = (rows.cached % self.capacity.page_size > 0) & (reach(pools, rows.cached) == rows.cached)
        rows, pools = preempt_rows(rows, pools, lacks_copy)
        memory = self.memory.replace(caches=copied(self.memory.caches), state=drafter_state)
        return self.replace(rows=rows, pools=pools, caches=copied(self.caches), memory=memory)


def windows_of(layers: Cached, capacity: Capacity) -> list[Window | None]:
    """The window of each layer's cache."""
    caches = jax.eval_shape(
        lambda: layers.init_caches(pages=1, page_size=capacity.page_size, dtype=capacity.cache_dtype)
    )
    if not isinstance(caches, Sequence) or not all(isinstance(cache, KVCache) for cache in caches):
        raise ValueError(f"init_caches returned {caches!r:.60}; it must return a list with a KVCache for each layer")
    return [cache.format.window for cache in caches]


def _caches(layers: Cached, capacity: Capacity) -> list[KVCache]:
    """Each layer's cache, at the size for its window. Under jit, those that are not returned are never made."""

    @functools.cache
    def of_size(pages: int) -> Sequence[KVCache]:
        return layers.init_caches(pages=pages, page_size=capacity.page_size, dtype=capacity.cache_dtype)

    return [of_size(capacity.pool_pages(window))[layer] for layer, window in enumerate(windows_of(layers, capacity))]


@jax.jit
def _copy[T](tree: T) -> T:
    return jax.tree.map(jnp.copy, tree)
