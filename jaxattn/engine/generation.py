"""`generate` and `score`: an engine for one job."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from jaxattn.cache.dtypes import CacheDTypeLike
from jaxattn.engine import sizing
from jaxattn.engine.arguments import as_drafter
from jaxattn.engine.completion import Completion
from jaxattn.engine.engine import Engine
from jaxattn.engine.job import OnUpdate
from jaxattn.engine.requests import check_samples, make_requests
from jaxattn.engine.scored import make_texts
from jaxattn.step import Drafter, Model, Relaxed, Request
from jaxattn.step.feed import check_model


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    samples: int = 1,
    on_update: OnUpdate | None = None,
    progress: bool = True,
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
    **options: Any,
) -> list[Completion]:
    """`Engine.generate`, on an engine that is no larger than the job needs. The keywords are those of the two."""
    check_model(model)
    requests = make_requests(prompts, options)
    check_samples(samples, len(requests))
    if not requests:
        return []
    with _engine_for(
        model,
        requests,
        len(requests) * samples,
        max_length=max_length,
        max_batch=max_batch,
        pages=pages,
        page_size=page_size,
        cache_dtype=cache_dtype,
        draft=draft,
        relaxed=relaxed,
        tokenizer=tokenizer,
        batch_invariant=batch_invariant,
        implementation=implementation,
    ) as engine:
        return engine._run(requests, samples, on_update, progress)


def score(
    model: Model,
    prompts: Sequence[Sequence[int]],
    continuations: Sequence[Sequence[int]],
    top_logprobs: int | Sequence[int] = 0,
    *,
    on_update: OnUpdate | None = None,
    progress: bool = True,
    **engine_options: Any,
) -> list[Completion]:
    """`Engine.score`, on an engine that is no larger than the job needs. The other keywords are those of `Engine`."""
    check_model(model)
    if not (texts := make_texts(prompts, continuations, top_logprobs)):
        return []
    with _engine_for(model, [text.request for text in texts], len(texts), **engine_options) as engine:
        return engine._score(texts, on_update, progress)


@contextlib.contextmanager
def _engine_for(model: Model, requests: Sequence[Request], rows: int, **options: Any) -> Iterator[Engine]:
    length = sizing.length_for(requests, sizing.context_of(model, options.get("max_length")))
    drafter = as_drafter(options.get("draft"), options.get("relaxed"), model)
    batch = sizing.batch_for(rows, sizing.most_rows(model, drafter, options.get("max_batch"), length))
    options.update(max_length=length, max_batch=batch)
    engine = Engine(model, **options)
    engine._loop.will_rehearse = False
    try:
        yield engine
    finally:
        engine.release()  # A traceback would keep the caches alive.
