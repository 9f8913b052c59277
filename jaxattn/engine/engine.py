"""`Engine`: requests come and go while others run."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.cache.dtypes import CacheDTypeLike, checked_dtype
from jaxattn.checks import check_number
from jaxattn.engine import sizing
from jaxattn.engine.arguments import (
    WithKeywords,
    as_drafter,
    check_not_donated,
    check_same_shapes,
    for_decoding,
    model_keywords,
)
from jaxattn.engine.completion import Completion
from jaxattn.engine.constraints import Grammars
from jaxattn.engine.job import OnUpdate, check_callback, run_job
from jaxattn.engine.ledger import Ledger, Tracked
from jaxattn.engine.loop import Loop
from jaxattn.engine.placement import Placement
from jaxattn.engine.requests import check_samples, for_model, make_requests, naming
from jaxattn.engine.runner import Runner
from jaxattn.engine.sample import Sample, Sampling
from jaxattn.engine.scored import Scored, Text, make_texts
from jaxattn.engine.signals import signals_deferred
from jaxattn.engine.text import check_tokenizer
from jaxattn.step import Drafter, DraftModel, Model, Relaxed, Request, seeds
from jaxattn.step.feed import check_model
from jaxattn.step.request import MAX_LENGTH


class Engine:
    """Decodes requests with continuous batching, and keeps their pages for later requests that begin alike.

    It compiles during its first job and when it first scores, and never again. Call it from one thread at a time; under
    a mesh that spans processes, make the same calls in each.

    Args:
        model: Any `jaxattn.step.Model`.
        max_length: The most tokens of a prompt and its completion, which ends there. The default is the model's
            context (32,768 if it gives none), or what the pages can hold if that is less.
        max_batch: The most completions that run at once. The default is 64 on a CPU, and on a GPU up to 512, by its
            free memory and the drafter's length.
        pages: Pages in each layer's cache. The default is enough for every row, or what the device has room for.
            With fewer, rows wait or are preempted, which changes only the speed; but see `max_length`.
        draft: A smaller model with the same tokenizer, or a `jaxattn.step.Drafter`. It changes only the speed.
        relaxed: Accept drafts by a looser test, which changes the output.
        tokenizer: One of transformers', or from `jaxattn.models.load_tokenizer`. It gives completions their `text`,
            and lets requests have `stop` strings and constraints.
        batch_invariant: Give a request the same bits whatever else runs, and give `score` those same bits. The
            model's `extend` and `logits` get it as a keyword.
        implementation: As for `paged_attention`. If it is set, the model's `extend` gets it as a keyword.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_length: int | None = None,
        max_batch: int | None = None,
        pages: int | None = None,
        page_size: int = 64,
        cache_dtype: CacheDTypeLike = jnp.int8,
        draft: Model | Drafter | None = None,
        relaxed: Relaxed | None = None,
        tokenizer: Any = None,
        batch_invariant: bool = False,
        implementation: str | None = None,
    ):
        check_model(model)
        check_not_donated(model, draft)
        if tokenizer is not None:
            check_tokenizer(tokenizer)
        if batch_invariant and relaxed:
            raise ValueError(
                "relaxed makes the output depend on the drafts, and batch_invariant forbids that; drop one"
            )
        self._tokenizer, self._keywords = tokenizer, model_keywords(model, implementation, batch_invariant)
        self._grammars = Grammars(tokenizer, model.vocab_size)
        drafter = as_drafter(draft, relaxed, model)
        check_number("page_size", page_size, 1, MAX_LENGTH, whole=True)
        sizes: dict[str, Any] = {"page_size": int(page_size), "cache_dtype": checked_dtype(cache_dtype)}
        placement = Placement.of((model, drafter))
        self._for_decoding: Callable[[Any], Any] = functools.partial(for_decoding, placement, sizes)
        self._shapes = jax.tree.map(jax.typeof, model)
        if isinstance(drafter, DraftModel):
            drafter = dataclasses.replace(drafter, model=self._for_decoding(drafter.model))
        copy = self._for_decoding(WithKeywords(model, *self._keywords))
        plan = sizing.plan(copy.model, drafter, placement, max_length, max_batch, batch_invariant, pages=pages, **sizes)
        self._capacity, ladder, self._windows = plan
        program = Sampling(copy, drafter, relaxed, batch_invariant)
        self._loop = Loop(Runner(program, self._capacity, ladder, placement, batch_invariant))
        self._program = self._loop.runner.program.unflatten()  # a copy, since a Flax module can change in place
        self._fresh_seed, self._next_id, self._jobs = seeds.fresh(), 0, 0
        self._ledger = Ledger(self._loop)

    @property
    def max_length(self) -> int:
        """The most tokens of a prompt and its completion."""
        return self._capacity.max_length

    @property
    def is_busy(self) -> bool:
        """Whether some request has yet to be reported as finished."""
        return bool(self._ledger.samples)

    def add(self, request: Request, samples: int = 1) -> list[int]:
        """Queue a request, and return an id for each of its samples. One that can never fit is refused."""
        if not isinstance(request, Request):
            raise ValueError(f"request={request!r:.60} must be a jaxattn.step.Request, such as Request(token_ids)")
        check_samples(samples, prompts=1)
        made = self._make_samples([self._checked(request)], samples)
        self._ledger.add(made)
        return [sample.id for sample in made]

    def poll(self) -> dict[int, Completion]:
        """Advance by a step or a few, and return by id the completions that grew or finished since the last call."""
        if self._jobs:
            raise RuntimeError("poll was called from on_update, and would take the job's completions; call it after")
        self._loop.advance()
        completions = {id: self._ledger.samples[id].snapshot() for id in sorted(self._ledger.changed)}
        if any(completion.finish_reason not in (None, "cancelled") for completion in completions.values()):
            self._loop.finish_compiling()
        self._ledger.mark_reported(completions)
        return completions

    def cancel(self, id: int) -> None:
        """End a completion where it is. The next `poll` reports it as "cancelled", unless it had finished already."""
        if isinstance(id, bool) or not isinstance(id, numbers.Integral) or not 0 <= id < self._next_id:
            raise ValueError(f"{id=} is not an id that add has returned; cancel one completion at a time")
        self._ledger.cancel([int(id)])

    def set_model(self, model: Model) -> None:
        """Take new weights of the same shapes. Every token that is added to a completion from now on comes from them.

        The caches are made anew, so running requests compute theirs again.
        """
        check_same_shapes(model, self._shapes)
        check_not_donated(model)
        with signals_deferred():
            self._loop.restart()
            copy = self._for_decoding(WithKeywords(model, *self._keywords))
            self._loop.runner.set_program(dataclasses.replace(self._program, model=copy))
            self._program = self._loop.runner.program.unflatten()

    def release(self) -> None:
        """Give the caches' memory back until there is work again. Running requests then compute theirs again."""
        self._loop.restart()

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        samples: int = 1,
        on_update: OnUpdate | None = None,
        progress: bool = True,
        **options: Any,
    ) -> list[Completion]:
        """Continue each prompt, a list of token ids, and return the completions in order, a prompt's together.

        If it is interrupted, or `on_update` raises, the unfinished completions are cancelled, and the next `poll`
        returns them all. So does the exception's `completions`.

        Args:
            samples: Completions of each prompt.
            on_update: Called with a completion's index and the completion so far, whenever it grows or finishes.
            progress: Show a progress bar on a terminal, if the job takes more than a few seconds.
            options: The fields of `jaxattn.step.Request`. Each is one value for all prompts, or a list with one for
                each. One `seed` repeats the whole job, whose completions are still independent of each other.
        """
        return self._run(make_requests(prompts, options), samples, on_update, progress)

    def score(
        self,
        prompts: Sequence[Sequence[int]],
        continuations: Sequence[Sequence[int]],
        top_logprobs: int | Sequence[int] = 0,
        *,
        on_update: OnUpdate | None = None,
        progress: bool = True,
    ) -> list[Completion]:
        """The log-probabilities of each continuation after its prompt, as completions whose `tokens` are those given.

        `top_logprobs` is a request's option, and the rest is as in `generate`.
        """
        return self._score(make_texts(prompts, continuations, top_logprobs), on_update, progress)

    def _run(
        self, requests: Sequence[Request], samples: int, on_update: OnUpdate | None, progress: bool
    ) -> list[Completion]:
        """`generate`, for requests that are made already."""
        check_samples(samples, len(requests))
        check_callback(on_update)
        checked = []
        for index, request in enumerate(requests):
            with naming(index):
                checked.append(self._checked(request))
        return self._run_job(self._make_samples(checked, samples), on_update, progress)

    def _score(self, texts: Sequence[Text], on_update: OnUpdate | None, progress: bool) -> list[Completion]:
        """`score`, for texts that are made already."""
        check_callback(on_update)
        for index, text in enumerate(texts):
            with naming(index):
                text.check(self._program.model.vocab_size, self.max_length)
                self._capacity.check_pages(text.request, self._windows)
        now, ids = self._loop.runner.clock(), self._take_ids(len(texts))
        as_generated, on_change = self._program.batch_invariant, self._ledger.changed.add
        scored = [Scored(id, text, as_generated, now, on_change) for id, text in zip(ids, texts, strict=True)]
        try:
            self._loop.will_score = True
            return self._run_job(scored, on_update, progress)
        finally:
            self._loop.will_score = False  # If scoring cannot be compiled, other jobs go on without it.

    def _run_job(self, tasks: Sequence[Tracked], on_update: OnUpdate | None, progress: bool) -> list[Completion]:
        self._jobs += 1
        try:
            return run_job(self._ledger, tasks, on_update, progress)
        finally:
            self._jobs -= 1

    def _checked(self, request: Request) -> Request:
        if request.stop and self._tokenizer is None:
            raise ValueError(f"stop={request.stop!r:.60} needs a tokenizer; pass tokenizer=, or use stop_sequences")
        if request.constraint and self._tokenizer is None:
            raise ValueError(f"{request.constraint[0]} needs a tokenizer; pass tokenizer=")
        request = for_model(request, self._program.model.model, self.max_length)
        self._capacity.check_pages(request, self._windows)
        self._grammars.check(request)
        return request

    def _make_samples(self, requests: Sequence[Request], samples: int) -> list[Sample]:
        now, made, on_change = self._loop.runner.clock(), list[Sample](), self._ledger.changed.add
        for request in requests:
            ids = self._take_ids(samples)
            seed = seeds.of(request.seed, self._fresh_seed, ids[0])
            for stream, id in enumerate(ids):
                made.append(Sample(id, request, seed, stream, self._tokenizer, self._grammars, now, on_change))
        return made

    def _take_ids(self, count: int) -> range:
        self._next_id += int(count)
        return range(self._next_id - int(count), self._next_id)
