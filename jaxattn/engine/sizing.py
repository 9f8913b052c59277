"""Choosing an engine's sizes from its model and the memory that is free."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import next_power_of_2

from jaxattn.cache.format import Window
from jaxattn.checks import check_number
from jaxattn.device.memory import free_bytes
from jaxattn.engine.ladder import Ladder
from jaxattn.engine.placement import Placement
from jaxattn.step import Capacity, Drafter, Model, Request, State
from jaxattn.step.decode import step_width
from jaxattn.step.request import MAX_LENGTH, MAX_LOGIT_BIAS, MAX_STOP, MAX_TOP_LOGPROBS

CPU_BATCH, MAX_BATCH = 64, 4096
DECODING_TOKENS = 512  # in a step on an accelerator; from here on a product's time grows with its rows
LOGITS_SHARE, LOGITS_COPIES = 0.1, 4  # of the free memory; and the float32 arrays of that size that sampling holds
# For a model that does not give its context: an engine's rows, and the most that one job may ask for.
DEFAULT_LENGTH, MAX_UNDECLARED_LENGTH = 2**15, 2**20
MAX_TOKENS = 2**28  # in all rows together, which is a table of 1 GiB
CACHE_SHARE = 0.7  # The rest of a device's free memory is left for activations and logits.
HOST_CACHE_BYTES = 4 * 2**30  # A CPU shares its memory, and is too slow to make use of more.


def plan(
    model: Model,
    drafter: Drafter | None,
    placement: Placement,
    max_length: int | None,
    max_batch: int | None,
    batch_invariant: bool,
    **sizes: Any,
) -> tuple[Capacity, Ladder, list[Window | None]]:
    """An engine's sizes, from those that its user gave, and the windows of its pools."""
    length = context_of(model, max_length) or DEFAULT_LENGTH
    batch = most_rows(model, drafter, max_batch, length)
    if max_length is None:
        length = min(length, MAX_TOKENS // batch)
    # The bits of an invariant engine rest on a step's second half being one program, so it has no bursts.
    size = math.inf if batch_invariant else array_bytes((model, drafter), placement)
    ladder = Ladder.create(batch, int(length), allow_bulk=placement.platform != "cpu", array_bytes=size)
    capacity = capacity_for(model, ladder, max_length=length, **sizes)
    budget = Budget(model, drafter, placement, capacity)
    capacity = budget.fit_pages(capacity)
    if max_length is None:
        capacity = budget.fit_length(capacity)
    return capacity, ladder, budget.windows


def context_of(model: Model, max_length: int | None) -> int | None:
    """The most tokens that a sequence may have, if the user or the model says."""
    if max_length is None:
        max_length = getattr(model, "max_length", None)
        if isinstance(max_length, int):
            max_length = min(max_length, MAX_LENGTH)
    if max_length is not None:
        check_number("max_length", max_length, 2, MAX_LENGTH, whole=True)
    return max_length


def length_for(requests: Sequence[Request], context: int | None) -> int:
    """The `max_length` of an engine for one job, rounded up so that similar jobs share their compiled steps."""
    longest = max(request.max_length for request in requests)
    if context is None and longest > MAX_UNDECLARED_LENGTH:
        raise ValueError(
            f"a prompt with its max_new_tokens comes to {longest} tokens, and the model gives no context to stop at; "
            f"ask for at most {MAX_UNDECLARED_LENGTH}, or set max_length"
        )
    return min(next_power_of_2(max(128, longest)), context or MAX_LENGTH)


def most_rows(model: Model, drafter: Drafter | None, max_batch: int | None, max_length: int) -> int:
    """`max_batch`, or by default as many rows as make a step efficient and leave the caches their memory."""
    if max_batch is not None:
        check_number("max_batch", max_batch, 1, MAX_BATCH, whole=True)
        return int(max_batch)
    placement = Placement.of((model, drafter))
    rows: float = CPU_BATCH
    if placement.platform != "cpu":
        affordable = placement.least(free_bytes) * LOGITS_SHARE / (LOGITS_COPIES * 4 * model.vocab_size)
        rows = min(DECODING_TOKENS, affordable) / step_width(drafter)
    most = max(int(min(rows, MAX_TOKENS / max_length)), 1)
    return 1 << (most.bit_length() - 1)  # rounded down to a power of two


def array_bytes(weights: Any, placement: Placement) -> float:
    """The mean size of the arrays on each device. A CPU is so slow that no model is small for it."""
    sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(weights) if hasattr(x, "dtype")]
    if placement.platform == "cpu" or not sizes:
        return math.inf
    return sum(sizes) / len(sizes) / max(placement.mesh.size, 1)


def batch_for(rows: int, most: int) -> int:
    """The `max_batch` of an engine for one job that could fill this many rows, rounded up as its length is."""
    return min(next_power_of_2(int(rows)), most)


class _EngineCapacity(Capacity):
    """An engine finds stop sequences on the host, so its rows have no room for them."""

    @property
    def stop_sequences(self) -> int:
        return 0


def capacity_for(model: Model, ladder: Ladder, *, max_length: int, **sizes: Any) -> Capacity:
    """Room in each row for any request of up to `max_length` tokens."""
    if (batch := ladder.rows[-1]) * max_length > MAX_TOKENS:
        raise ValueError(
            f"{batch} rows of {max_length} tokens are more than {MAX_TOKENS} in all; "
            "lower max_batch or max_length, or in a call of generate max_new_tokens"
        )
    return _EngineCapacity(
        batch=batch,
        max_length=max_length,
        prefill_tokens=ladder.most_tokens,
        max_banned=model.vocab_size,
        max_stop=MAX_STOP,
        max_logit_bias=MAX_LOGIT_BIAS,
        max_top_logprobs=MAX_TOP_LOGPROBS,
        **sizes,
    )


class Budget:
    """What a model's caches take on each device, and what the devices have room for."""

    def __init__(self, model: Model, drafter: Drafter | None, placement: Placement, capacity: Capacity):
        one_page = Capacity(
            batch=1, max_length=1, pages=1, page_size=capacity.page_size, cache_dtype=capacity.cache_dtype
        )
        state = State.create.eval_shape(model, one_page, drafter)
        self._caches = [
            (cache.format.window, cache.bytes_per_device) for cache in (*state.caches, *state.memory.caches)
        ]
        self._row_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state.memory.state))
        self._placement = placement
        self.windows = [pool.window for pool in state.pools]
        self.room = placement.least(_room_for_caches)

    def bytes_for(self, capacity: Capacity) -> int:
        caches = sum(capacity.pool_pages(window) * page_bytes for window, page_bytes in self._caches)
        tables = jnp.dtype(jnp.int32).itemsize * (capacity.max_length + capacity.max_banned)
        return caches + capacity.batch * (tables + self._row_bytes)

    def fit_pages(self, capacity: Capacity) -> Capacity:
        """The capacity with as many pages as its rows can use and there is room for, unless it names a number."""
        rows = f"max_batch={capacity.batch} or max_length={capacity.max_length}"
        cause = rows if capacity.pages is None else f"pages={capacity.pages}, or else {rows}"
        if capacity.pages is None and self.bytes_for(capacity) > self.room:
            most = max(map(capacity.pool_pages, self.windows))
            pages = _largest(most, lambda n: self.bytes_for(dataclasses.replace(capacity, pages=n)) <= self.room)
            # Rounded down to three bits, so that engines share their compiled steps though the free memory varies.
            spare_bits = max(pages.bit_length() - 3, 0)
            capacity = dataclasses.replace(capacity, pages=pages >> spare_bits << spare_bits)
        if (size := self.bytes_for(capacity)) > (free := self._placement.least(free_bytes)):
            raise ValueError(
                f"the caches would take {size / 2**30:.1f} GiB, and the device has {free / 2**30:.1f} GiB free; "
                f"lower {cause}"
            )
        return capacity

    def fit_length(self, capacity: Capacity) -> Capacity:
        """The capacity with rows no longer than its pool can hold."""
        longest = _largest(capacity.max_length, lambda length: capacity.holds(length, self.windows))
        return dataclasses.replace(capacity, max_length=longest)


def _room_for_caches(device: Any) -> float:
    room = CACHE_SHARE * free_bytes(device)
    return min(room, HOST_CACHE_BYTES) if device.platform == "cpu" or room == float("inf") else room


def _largest(most: int, is_allowed: Callable[[int], bool]) -> int:
    """The largest allowed number up to `most`, or 1 if none is."""
    return max(1, bisect.bisect(range(1, most + 1), False, key=lambda n: not is_allowed(n)))
