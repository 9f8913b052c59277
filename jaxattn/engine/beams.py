"""The host's side of beam search: it keeps the finished beams and decides when a search is over."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.cache.dtypes import CacheDTypeLike, checked_dtype
from jaxattn.checks import check_number
from jaxattn.engine import sizing
from jaxattn.engine.completion import Completion
from jaxattn.engine.job import check_callback, keep_in, progress_bar
from jaxattn.engine.ladder import Ladder
from jaxattn.engine.loop import Loop
from jaxattn.engine.placement import Placement
from jaxattn.engine.report import Report
from jaxattn.engine.requests import for_model, make_requests, naming
from jaxattn.engine.runner import Runner
from jaxattn.step import Capacity, Model, Request, State
from jaxattn.step.admission import Admission
from jaxattn.step.beams import Extensions, beam_step
from jaxattn.step.feed import check_model

DEFAULT_ROWS = 64  # Every step costs them all.


def beam_search(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    beams: int = 4,
    max_new_tokens: int | Sequence[int] = 32,
    length_penalty: float = 1.0,
    cache_dtype: CacheDTypeLike = jnp.int8,
    page_size: int = 64,
    max_length: int | None = None,
    max_batch: int | None = None,
    end_tokens: Sequence[int] | Sequence[Sequence[int]] | None = None,
    on_update: Callable[[int, list[Completion]], object] | None = None,
    progress: bool = True,
) -> list[list[Completion]]:
    """For each prompt, the `beams` best completions that beam search finds, best first.

    A completion's score is `sum(logprobs) / len(tokens) ** length_penalty`. As in transformers by default, a search
    ends once it has `beams` completions and no running beam scores better than the worst of them. Each beam takes a row
    of `max_batch`. `on_update` is called with a prompt's index and its beams when its search is over. The other
    arguments are those of `generate`.
    """
    check_model(model)
    check_callback(on_update)
    check_number("beams", beams, 1, min(model.vocab_size, sizing.MAX_BATCH), whole=True)
    beams = int(beams)
    check_number("length_penalty", length_penalty, -16, 16)
    if max_batch is not None:
        check_number("max_batch", max_batch, beams, sizing.MAX_BATCH, whole=True)
    requests = make_requests(prompts, {"max_new_tokens": max_new_tokens, "end_tokens": end_tokens})
    if not requests:
        return []
    length = sizing.length_for(requests, sizing.context_of(model, max_length))
    for index, request in enumerate(requests):
        with naming(index):
            requests[index] = for_model(request, model, length)

    placement = Placement.of(model)
    slots = max(1, sizing.batch_for(len(requests) * beams, max_batch or DEFAULT_ROWS) // beams)
    sizes: dict[str, Any] = {"max_length": length, "page_size": page_size, "cache_dtype": checked_dtype(cache_dtype)}
    capacity = _fit(model, placement, slots, beams, sizes)
    ladder = Ladder((capacity.batch,), capacity.prefill_tokens)
    loop = Loop(Runner(_BeamSearching(model, beams), capacity, ladder, placement), rows_per_task=beams)
    over = collections.deque[int]()  # Searches that have yet to be reported.
    with progress_bar(len(requests), show=progress) as bar:
        now = loop.runner.clock()
        searches = [
            _Search(request, beams, length_penalty, length, now, functools.partial(over.append, index))
            for index, request in enumerate(requests)
        ]
        loop.queue += searches

        def report_first() -> None:
            if on_update:
                on_update(over[0], searches[over[0]].finished)
            over.popleft()
            bar.update()

        try:
            for _ in searches:
                while not over:
                    loop.advance()
                report_first()
        except BaseException as error:
            keep_in(error, [search.finished if search.is_finished else [] for search in searches])
            while over and not isinstance(error, Exception):  # After Ctrl-C, the callback is not at fault.
                report_first()
            raise
        finally:
            loop.restart()
    return [search.finished for search in searches]


def _fit(model: Model, placement: Placement, slots: int, beams: int, sizes: dict[str, Any]) -> Capacity:
    """Up to `slots` searches, with pages for every beam at full length, since a search's beams advance together."""

    def of_slots(slots: int) -> Capacity:
        ladder = Ladder.create(slots * beams, sizes["max_length"], allow_bulk=False)
        return dataclasses.replace(sizing.capacity_for(model, ladder, **sizes), max_banned=1)

    budget = sizing.Budget(model, None, placement, of_slots(1))
    while slots and (size := budget.bytes_for(of_slots(slots))) > budget.room:
        slots //= 2
    if not slots:
        raise ValueError(
            f"{beams} beams of up to {sizes['max_length']} tokens would take {size / 2**30:.1f} GiB, and there is room "
            f"for {budget.room / 2**30:.1f} GiB; lower beams or max_new_tokens"
        )
    return of_slots(slots)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _BeamSearching:
    """The `Program` whose rows are beams."""

    model: Model
    beams: int = dataclasses.field(metadata={"static": True})
    drafter = None

    def begin(self, state: State, *, prefill: bool) -> tuple[State, list[Extensions], None]:
        """The whole step, since forking copies pages of the caches."""
        state, *extensions = beam_step(self.model, state, beams=self.beams, prefill=prefill)
        return state, extensions, None

    def end(self, state: State, begun: Any, hidden: None, token_mask: jax.Array) -> tuple[State, list[Extensions]]:
        return state, begun

    def blank_output(self, batch: int) -> list[Extensions]:
        ints, floats = (jnp.zeros((batch // self.beams, self.beams), dtype) for dtype in (jnp.int32, jnp.float32))
        return [Extensions(ints, ints, floats, floats)] * 2

    @staticmethod
    def read(outputs: list[Extensions]) -> list[Extensions]:
        """A search has no bursts, so there is one step."""
        return [Extensions(*(x[0] for x in extensions)) for extensions in outputs]


def _of(extensions: Extensions, slot: int) -> list[Extensions]:
    """One search's extensions, one by one."""
    each = map(Extensions._make, zip(*(x[slot].tolist() for x in extensions), strict=True))
    return [extension for extension in each if extension.total != -math.inf]


@dataclasses.dataclass(eq=False)
class _Search:
    """The `Task` of one prompt."""

    request: Request
    beams: int
    length_penalty: float
    max_length: int
    asked_at: float
    on_finish: Callable[[], object]
    is_finished: bool = False
    constraint: None = None
    running: list[Completion] = dataclasses.field(default_factory=lambda: [Completion()])
    finished: list[Completion] = dataclasses.field(default_factory=list)

    def admit(self) -> tuple[Admission, MutableSequence[int]]:
        return Admission(self.request), list(self.request.prompt)

    def collect(self, report: Report, slot: int, now: float) -> None:
        kept, best = (_of(extensions, slot) for extensions in report.output)
        if best and self.advance(kept, best, now - self.asked_at):  # There are none until its prompt is all cached.
            self.is_finished = True
            self.on_finish()

    def advance(self, kept: list[Extensions], best: list[Extensions], seconds: float) -> bool:
        """Follow one step of the device, and say whether the search is over."""

        def extend(extension: Any) -> Completion:
            parent = self.running[extension.beam]
            return Completion([*parent.tokens, extension.token], [*parent.logprobs, extension.logprob], seconds=seconds)

        if math.isnan(best[0].total):
            self.finished = [dataclasses.replace(self.running[best[0].beam], finish_reason="nan")]
            return True
        length = len(self.request.prompt) + len(self.running[0].tokens) + 1
        is_last = length == min(self.request.max_length, self.max_length)
        for extension in best:
            if (ends := extension.token in (self.request.end_tokens or ())) or is_last:
                self.finished.append(extend(extension))
                self.finished[-1].finish_reason = "end_token" if ends else "length"
        self.finished = sorted(self.finished, key=self.score, reverse=True)[: self.beams]
        self.running = [extend(extension) for extension in kept]
        if is_last or not self.running:
            return True
        return len(self.finished) == self.beams and self.score(self.running[0]) <= self.score(self.finished[-1])

    def score(self, completion: Completion) -> float:
        return sum(completion.logprobs) / len(completion.tokens) ** self.length_penalty
