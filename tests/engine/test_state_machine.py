"""Any order of calls on one engine gives each request what a plain float64 decoder gives it alone."""

import collections
import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

from jaxattn import Engine
from jaxattn.engine import ladder, sizing
from jaxattn.step import DraftHead, DraftModel, PromptLookup
from tests.slow import slow
from tests.step.toys import NEARLY_TOY, TOY, WINDOW, Toy, ToyHead, decode_greedily, mixed_requests

SIZES = {"max_length": 96, "max_batch": 4, "pages": 24, "page_size": 4, "cache_dtype": jnp.float32}
SETUPS = {
    "sinks and lookup": (Toy(TOY.table, windows=(None, 9), sinks=2), PromptLookup(length=2)),
    "only a window, and a model": (
        Toy(TOY.table, windows=(41,)),
        DraftModel(Toy(NEARLY_TOY.table, (WINDOW,)), length=2),
    ),
    "a head": (TOY, DraftHead(ToyHead(NEARLY_TOY.table), length=2)),
}


class Calls(stateful.RuleBasedStateMachine):
    def __init__(self, model, draft, seen):
        super().__init__()
        self.model, self.seen = model, seen
        self.engine = Engine(model, draft=draft, **SIZES)
        self.requests, self.weights, self.cancelled = {}, {}, set()  # By id; `weights` has a model for each token.
        self.texts = [[]]

    @stateful.rule(
        seed=st.integers(0, 999), text=st.integers(0, 99), shared=st.integers(0, 56), samples=st.integers(1, 3)
    )
    def add(self, seed, text, shared, samples):
        """A prompt that begins like an earlier prompt or conversation, or is wholly part of one."""
        [request] = mixed_requests(seed, 1)
        start = self.texts[-1 - text % len(self.texts)][: 56 - shared]
        prompt = start if start and seed % 3 == 0 else [*start, *request.prompt][:56]
        request = dataclasses.replace(request, prompt=prompt)
        self.texts.append(prompt)
        for id in self.engine.add(request, samples):
            self.requests[id], self.weights[id] = request, []

    @stateful.rule(count=st.sampled_from([1, 2, 5, 20]))
    def poll(self, count):
        for _ in range(count):
            for id, completion in self.engine.poll().items():
                self.weights[id] += [self.model] * (len(completion.tokens) - len(self.weights[id]))
                assert completion.finish_reason or id not in self.cancelled
                if completion.finish_reason:
                    self.check(id, completion)
            assert not self.cancelled & self.requests.keys()

    def check(self, id, completion):
        request, weights = self.requests.pop(id), self.weights.pop(id)
        tokens, logprobs, reason = decode_greedily(self.model, request, lambda i: (weights[i:] or [self.model])[0])
        if id in self.cancelled:
            tokens, logprobs, reason = tokens[: len(weights)], logprobs[: len(weights)], "cancelled"
        assert (completion.tokens, completion.finish_reason) == (tokens, reason)
        np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-5)
        self.texts.append([*request.prompt, *tokens])
        self.seen.update(cached=completion.cached, accepted=completion.accepted, cancelled=id in self.cancelled)
        self.seen["weights changed on the way"] += len({x.table.tobytes() for x in weights}) > 1

    @stateful.precondition(lambda self: self.requests)
    @stateful.rule(nth=st.integers(0, 99))
    def cancel(self, nth):
        id = list(self.requests)[nth % len(self.requests)]
        self.engine.cancel(id)
        self.cancelled.add(id)

    @stateful.rule()
    def set_model(self):
        self.poll(3)  # so that some requests are under way
        self.model = dataclasses.replace(self.model, table=np.roll(self.model.table, 1, axis=0))
        self.engine.set_model(self.model)

    @stateful.rule()
    def release(self):
        self.poll(3)
        self.engine.release()

    @stateful.invariant()
    def every_page_is_free_cached_or_owned(self):
        assert self.engine.is_busy == bool(self.requests)
        if (state := self.engine._loop.runner.state) is None:
            return
        rows, pools = jax.device_get((state.rows, state.pools))
        for pool in pools:
            assert sorted(pool.queue.tolist()) == list(range(pool.pages))  # So each can be handed out once it is free.
            row, column = np.nonzero(pool.page_table >= 0)
            page, end = pool.page_table[row, column], (column + 1) * pool.page_size
            assert rows.is_running[row].all()
            assert ((pool.filled_by[page] >= 0) == (end <= rows.cached[row])).all()
            assert (pool.filled_by[np.bincount(page, minlength=pool.pages) > 1] >= 0).all()  # Shared pages are full.
        assert not any(cache.overflowed for cache in (*state.caches, *state.memory.caches))

    def teardown(self):
        # Alone, a request takes at most 39 steps to decode, and a few to start.
        self.poll(50 * len(self.requests))
        assert not self.engine.is_busy
        loop = self.engine._loop
        assert loop.runner.state is None or not any(
            (np.array(x.page_table) >= 0).any() for x in loop.runner.state.pools
        )
        self.seen.update(preemptions=loop.preemptions, evictions=loop.evictions)


@pytest.mark.parametrize("setup", [x if "lookup" in name else slow(x) for name, x in SETUPS.items()], ids=SETUPS)
def test_every_completion_is_that_of_the_model_alone_and_no_page_is_lost(setup, monkeypatch):
    if isinstance(setup[1], DraftHead):  # Its state has to follow the rows from rung to rung.
        monkeypatch.setattr(ladder, "RUNGS", (1,))
    monkeypatch.setattr(sizing, "array_bytes", lambda *_: 1)  # so that it has bursts, as on a GPU
    seen = collections.Counter()
    settings = hypothesis.settings(
        max_examples=12, stateful_step_count=30, phases=[hypothesis.Phase.generate]
    )  # shrinking takes minutes
    stateful.run_state_machine_as_test(lambda: Calls(*setup, seen), settings=settings)
    reached = "preemptions", "evictions", "cached", "accepted", "cancelled", "weights changed on the way"
    assert [event for event in reached if not seen[event]] == []
