"""Many requests through one engine with a tight pool: each is answered, every page comes back, and memory is flat.

    python -m bench.soak [--requests 20000] [--batch 64] [--max-length 1024] [--page-size 16] [--layers 2]

The requests share prefixes, take several turns and are cancelled, under a drafter, and the weights change at every
tenth of them. The engine is batch-invariant, so a sample of the results must equal those of the requests alone.
"""

import argparse
import collections
import dataclasses
import time
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from flax import nnx

from bench.timing import write_results
from jaxattn import Completion, Engine, Rotary
from jaxattn.models import Config, Decoder
from jaxattn.step import PromptLookup, Request, State

VOCAB, REPLAYS = 256, 200
LEAST_PREEMPTIONS = LEAST_EVICTIONS = 1000
# Growth that is allowed after the first tenth of the requests. Allocators round sizes, and keep what is freed.
SLACK_BYTES = {"device": 2 * 2**20, "host": 64 * 2**20}


def small_model(layers: int, seed: int) -> Decoder:
    """Random weights. Every other layer has a window, so that there are two pools."""
    sizes = {"vocab_size": VOCAB, "features": 128, "mlp_features": 256, "q_heads": 4, "kv_heads": 2, "head_dim": 64}
    windows = tuple(100 if layer % 2 else None for layer in range(layers))
    return Decoder(Config(**sizes, layers=layers, windows=windows, rotary=Rotary(head_dim=64)), rngs=nnx.Rngs(seed))


class Asked(NamedTuple):
    request: Request
    weights: int  # how often they had changed before
    cancel_after: int | None  # tokens


class Users:
    """Log-uniform lengths. Half are sampled, a third may meet an end token, and a fifth share their beginnings."""

    def __init__(self, max_length: int):
        self._rng, self._max_length = np.random.default_rng(0), max_length
        self._common = self._text(max_length // 2)
        self._histories = collections.deque[list[int]]()  # of conversations that wait for their next turn
        self.asked = self.later_turns = 0

    def ask(self, weights: int) -> Asked:
        seed, self.asked = self.asked, self.asked + 1
        # Rows that start small and grow are the ones that run out of pages.
        length, new_tokens = (int((self._max_length / share + 1) ** self._rng.random()) for share in (32, 2))
        if self._histories:
            prompt, self.later_turns = self._histories.popleft() + self._text(3), self.later_turns + 1
        elif seed % 20 < 4:  # These come together, since so tight a pool soon evicts a page.
            prompt = self._common[: 1 + self._rng.integers(len(self._common))]
        else:
            prompt = self._text(length)
        options = {"temperature": seed % 2, "seed": seed, "end_tokens": () if seed % 3 else range(8)}
        cancel_after = None if seed % 17 else int(self._rng.integers(new_tokens))
        return Asked(Request(prompt, max_new_tokens=new_tokens, **options), weights, cancel_after)

    def hear(self, request: Request, completion: Completion) -> None:
        """A third go on with another turn, if there is room."""
        history = [*request.prompt, *completion.tokens]
        if self._rng.random() < 1 / 3 and len(history) + 3 <= self._max_length // 2:
            self._histories.append(history)

    def _text(self, length: int) -> list[int]:
        return self._rng.integers(VOCAB, size=length).tolist()


def is_answer(asked: Asked, completion: Completion) -> bool:
    request, tokens = asked.request, completion.tokens
    if completion.finish_reason == "cancelled":
        ends_well = asked.cancel_after is not None and asked.cancel_after <= len(tokens) < request.max_new_tokens
    elif completion.finish_reason == "end_token":
        ends_well = tokens[-1] in request.end_tokens and len(tokens) <= request.max_new_tokens
    else:
        ends_well = (completion.finish_reason, len(tokens)) == ("length", request.max_new_tokens)
    return (
        ends_well
        and len(tokens) == np.isfinite(completion.logprobs).sum()
        and not set(tokens[:-1]) & set(request.end_tokens)
    )


def is_the_same_alone(engine: Engine, model: Decoder, request: Request, completion: Completion) -> bool:
    engine.set_model(model)  # which also empties the prefix cache
    [id], latest = engine.add(dataclasses.replace(request, max_new_tokens=len(completion.tokens))), {}
    while engine.is_busy:
        latest |= engine.poll()
    return (latest[id].tokens, latest[id].logprobs) == (completion.tokens, completion.logprobs)


def has_lost_pages(state: State) -> bool:
    """Whether a page is missing from its pool or held by a row that does not run, or a token found none."""
    is_idle = ~np.array(state.rows.is_running)
    return any(cache.overflowed for cache in state.caches) or any(
        sorted(pool.queue.tolist()) != list(range(pool.pages)) or (np.array(pool.page_table)[is_idle] >= 0).any()
        for pool in state.pools
    )


def memory_bytes() -> dict[str, int]:
    arrays = sum(array.nbytes for array in jax.live_arrays())
    return {
        "device": (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", arrays),
        "host": psutil.Process().memory_info().rss,
    }


def soak(*, requests: int, batch: int, max_length: int, page_size: int, layers: int) -> dict[str, Any]:
    # A few pages for each row, though many requests need far more; but no less than the longest request needs.
    pages, models = max(5 * batch // 2, -(-max_length // page_size)), [small_model(layers, seed) for seed in range(2)]
    sizes = {"max_batch": batch, "max_length": max_length, "pages": pages, "page_size": page_size}
    engine = Engine(models[0], **sizes, draft=PromptLookup(length=3), batch_invariant=True)
    users, waiting, loop = Users(max_length), dict[int, Asked](), engine._loop
    counts, replays, memory, seconds = collections.Counter[str](), [], [], []
    while counts["answered"] < requests:
        while users.asked < requests and len(waiting) < 2 * batch:
            asked = users.ask(len(memory))
            waiting[id := engine.add(asked.request)[0]] = asked
            if asked.cancel_after == 0:
                engine.cancel(id)
        for id, completion in engine.poll().items():
            if not completion.finish_reason:
                if (most := waiting[id].cancel_after) is not None and len(completion.tokens) >= most:
                    engine.cancel(id)
                continue
            asked = waiting.pop(id)
            users.hear(asked.request, completion)
            counts.update(answered=1, answered_right=is_answer(asked, completion), tokens=len(completion.tokens))
            counts.update(cached_tokens=completion.cached, accepted_drafts=completion.accepted)
            counts.update(cancelled=completion.finish_reason == "cancelled")
            is_due = len(replays) * max(requests / REPLAYS, 4) < counts["answered"]
            if is_due and completion.tokens and asked.weights == len(memory):
                replays.append((models[asked.weights % 2], asked.request, completion))
        if (tenths := counts["answered"] * 10 // requests) > len(memory) and loop.runner.state:
            counts.update(lost_pages=has_lost_pages(loop.runner.state))
            memory.append(memory_bytes())
            seconds.append(time.perf_counter())
            print(f"{counts['answered']} answered, bytes: {memory[-1]}", flush=True)
            if tenths < 10:
                engine.set_model(models[len(memory) % 2])

    return {
        **counts,
        "pages": pages,
        "later_turns": users.later_turns,
        "preemptions": loop.preemptions,
        "evictions": loop.evictions,
        "pages_in_use": sum(int((pool.reference_counts() > 0).sum()) for pool in loop.runner.state.pools),
        "replayed": len(replays),
        "the_same_alone": sum(is_the_same_alone(engine, *replay) for replay in replays),
        "seconds_per_tenth": np.diff(seconds).round(2).tolist(),
        "growth_bytes": {kind: max(sample[kind] for sample in memory) - first for kind, first in memory[0].items()},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    defaults = {"--requests": 20_000, "--batch": 64, "--max-length": 1024, "--page-size": 16, "--layers": 2}
    for flag, default in defaults.items():
        parser.add_argument(flag, type=int, default=default)
    sizes = vars(parser.parse_args())
    results = sizes | soak(**sizes)
    print(results, write_results("soak", results), sep="\n")
    checks = {
        "every request is answered": results["answered_right"] == results["requests"],
        "results are those of the requests alone": results["the_same_alone"] == results["replayed"],
        "rows were preempted": results["preemptions"] >= LEAST_PREEMPTIONS,
        "pages were evicted": results["evictions"] >= LEAST_EVICTIONS,
        "every page comes back": not results["pages_in_use"] and not results["lost_pages"],
        "memory is flat": all(results["growth_bytes"][kind] <= slack for kind, slack in SLACK_BYTES.items()),
    }
    failed = [name for name, holds in checks.items() if not holds]
    print(*(f"FAILED: {name}" for name in failed), sep="\n")
    return len(failed)


if __name__ == "__main__":
    raise SystemExit(main())
