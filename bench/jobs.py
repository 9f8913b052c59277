"""Times whole jobs on one engine with its defaults, on a model with random weights.

    python -m bench.jobs MODEL [JOB ...] [--cache-dtype TYPE] [--profile JOB ...]

The models and jobs are those of bench/workloads.py. The engine is warmed on other prompts first.
"""

import argparse
import collections
import functools
import json
import time
from unittest import mock

import jax
from flax import nnx

from bench import workloads
from bench.breakdown import breakdown
from bench.timing import write_results
from jaxattn import Engine
from jaxattn.engine.job import OnUpdate
from jaxattn.models import Decoder

PROFILED_TOKENS = 64


def random_model(name: str, context: int = workloads.CONTEXT) -> Decoder:
    return jax.block_until_ready(Decoder(workloads.config(name, max_length=context), rngs=nnx.Rngs(0)))


def run(engine: Engine, job: workloads.Job, on_update: OnUpdate | None = None) -> dict[str, object]:
    runner, shapes, preemptions = engine._loop.runner, collections.Counter(), engine._loop.preemptions
    begin, burst = runner.begin, runner.burst

    def counted_begin(prefill_tokens):
        shapes[f"{runner.state.capacity.batch} rows + {prefill_tokens}"] += 1
        return begin(prefill_tokens)

    def counted_burst(steps):
        shapes[f"{runner.state.capacity.batch} rows in bursts"] += steps
        return burst(steps)

    options = {"max_new_tokens": job.new_tokens, "samples": job.samples, "temperature": workloads.TEMPERATURE}
    with mock.patch.multiple(runner, begin=counted_begin, burst=counted_burst):
        start = time.perf_counter()
        completions = engine.generate(job.prompts, on_update=on_update, progress=False, **options, **dict(job.options))
        seconds = time.perf_counter() - start
    if [len(completion.tokens) for completion in completions[:: job.samples]] != job.new_tokens:
        raise RuntimeError("some completion has the wrong length")
    return {
        "seconds": seconds,
        "new_tokens_per_s": job.samples * sum(job.new_tokens) / seconds,
        "prompt_tokens_reused": sum(x.cached for x in completions) / (job.samples * sum(map(len, job.prompts))),
        "preemptions": engine._loop.preemptions - preemptions,
        "steps": dict(shapes),
    }


def start_afresh(engine: Engine) -> None:
    """Empties the prefix cache, and warms the engine again."""
    engine.release()
    run(engine, workloads.WARM_UP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=list(workloads.MODELS))
    parser.add_argument("jobs", nargs="*", help="default: all of the model's")
    parser.add_argument("--cache-dtype", default="int8")
    parser.add_argument("--profile", nargs="+", default=[], help="profile their first tokens")
    args = parser.parse_args()

    jobs = workloads.jobs_of(args.model)
    if unknown := {*args.jobs, *args.profile} - set(jobs):
        parser.error(f"{args.model} has no job {unknown.pop()!r}; choose from {list(jobs)}")
    model = random_model(args.model, workloads.context_of(args.model))
    # Other runs must not replace the record of the defaults.
    record = [args.model, *[args.cache_dtype] * (args.cache_dtype != "int8"), *["some"] * bool(args.jobs)]
    start, updates = time.perf_counter(), []
    engine = Engine(model, cache_dtype=args.cache_dtype)
    run(engine, workloads.WARM_UP, on_update=lambda *_: updates.append(time.perf_counter()))
    results = {
        "first_token_seconds": updates[0] - start,
        "start_up_seconds": time.perf_counter() - start,  # A first job returns when all compilation is over.
        "pages": engine._capacity.pool_pages(None),
        "jobs": {},
    }
    print(results, flush=True)

    def save(kind: str, results: dict) -> None:
        if args.model != "tiny":
            write_results("_".join([kind, *record]), results)

    for name in args.jobs or jobs:
        if jobs[name].options:  # It has the prompts of an earlier job.
            start_afresh(engine)
        results["jobs"][name] = run(engine, jobs[name])
        print(name, results["jobs"][name], flush=True)
        save("jobs", results)
    profiles = {}
    for name in args.profile:
        start_afresh(engine)  # or the job would find its own prompts in the cache
        # The profiler's buffer holds only so many kernels.
        job = jobs[name]._replace(new_tokens=[min(n, PROFILED_TOKENS) for n in jobs[name].new_tokens])
        profiles[name] = breakdown(functools.partial(run, engine, job))
        print(name, json.dumps(profiles[name], indent=1), flush=True)
        save("profiles", profiles)


if __name__ == "__main__":
    main()
