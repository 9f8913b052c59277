"""Times 4-bit caches, latent caches and heads of 512, and prints each beside what it is measured against.

    python -m bench.formats [PART ...] [--tiny]

Each part writes bench/results/formats_PART.json. The peer of "latent" needs `pip install torch flashinfer-python`.
The targets are for an H100.
"""

import argparse
import dataclasses
import importlib.util
import math
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bench import peers, turns
from bench.shapes import MAIN, RAGGED, K, Shape

MAX_ERROR, MAX_PEER_ERROR = 4e-3, 1e-2  # The peer rounds its probabilities to bfloat16.
FOUR_BITS = ("int8,int4", "int4")

decode = partial(turns.lazily, "bench.attention_jobs", "ours")
prompt = partial(turns.lazily, "bench.prompt_jobs", "ours")
other = partial(turns.lazily, "bench.format_jobs")


class Case(NamedTuple):
    """Jobs on one shape. The first is the baseline, and `targets` are the most time that others may take of its."""

    jobs: dict[str, turns.Job]
    targets: dict[str, float]


type Resize = Callable[[Shape], Shape]


def int4(resize: Resize) -> dict[str, Case]:
    def case(job: Callable[[str], turns.Job], *targets: float) -> Case:
        return Case({kind: job(kind) for kind in ("int8", *FOUR_BITS)}, dict(zip(FOUR_BITS, targets, strict=False)))

    cases = {name: case(partial(_decode, resize(MAIN[name])), 0.83, 0.65) for name in ("64 × 4k", "16 × 8k")}
    cases["1 × 4k"] = case(partial(_decode, resize(MAIN["1 × 4k"])))
    return cases | {"an 8k prompt": case(partial(_prompt, resize(Shape((8 * K,)))), 1.15, 1.15)}


def latent(resize: Resize) -> dict[str, Case]:
    def shape(lengths: tuple[int, ...], heads: int) -> Shape:
        return resize(Shape(lengths, q_heads=heads, kv_heads=1, head_dim=576, latent_dim=512))

    def case(shape: Shape, **targets: float) -> Case:
        ours = {kind: _decode(shape, kind) for kind in ("bf16", "int8")}
        return Case({"FlashInfer": partial(peers.flashinfer_mla, shape)} | ours, targets)

    return {
        "128 × 4k, 16 heads": case(shape((4 * K,) * 128, 16), bf16=1.05, int8=0.75),
        **{f"128 × 4k, {heads} heads": case(shape((4 * K,) * 128, heads)) for heads in (64, 128)},
        "1 × 4k, 16 heads": case(shape((4 * K,), 16)),
        "64 ragged, 16 heads": case(shape(RAGGED, 16)),
        "an 8k prompt, 16 heads": Case({kind: _prompt(shape((8 * K,), 16), kind) for kind in ("bf16", "int8")}, {}),
    }


def wide(resize: Resize) -> dict[str, Case]:
    shape = resize(Shape((4 * K,) * 32, kv_heads=4, head_dim=512))
    return {
        f"32 × 4k, 32/4 heads of 512, {kind}": Case(
            {"bare read": partial(other, "bare_read", shape.kv_bytes(itemsize)), kind: _decode(shape, kind)},
            {kind: 1 / 0.8},
        )
        for kind, itemsize in (("int8", 1), ("bf16", 2))
    }


def engine(resize: Resize) -> dict[str, Case]:
    jobs = {kind: partial(other, "whole_job", kind, resize(Shape((8 * K,) * 32))) for kind in ("int8", *FOUR_BITS)}
    return {"32 requests of 7k tokens in and 1k out": Case(jobs, dict.fromkeys(FOUR_BITS, 1.0))}


PARTS = {part.__name__: part for part in (int4, latent, wide, engine)}


def _decode(shape: Shape, kind: str) -> turns.Job:
    return partial(decode, kind, shape, **{"calls": 2} if max(shape.lengths) < K else {})


def _prompt(shape: Shape, kind: str) -> turns.Job:
    return partial(prompt, shape, list(shape.lengths), cache_type=kind)


def _tiny(shape: Shape) -> Shape:
    return dataclasses.replace(shape, lengths=(16,) * min(2, len(shape.lengths)))


def run(cases: dict[str, Case], rounds: int) -> dict[str, dict[str, dict]]:
    jobs = {(name, column): job for name, case in cases.items() for column, job in case.jobs.items()}
    under_torch = {key: jobs.pop(key) for key in list(jobs) if key[1] == "FlashInfer"}
    groups = turns.deal(jobs, min(14, os.cpu_count() or 1))
    results = turns.run(groups + [under_torch] * bool(importlib.util.find_spec("flashinfer")), rounds)
    return {name: {column: results.get((name, column), {}) for column in case.jobs} for name, case in cases.items()}


def report(name: str, case: Case, results: dict[str, dict]) -> bool:
    """Prints a line for each job, and returns whether all that ran were right."""
    (baseline, first), verdicts = next(iter(results.items())), []
    for column, result in results.items():
        us, error, target = result.get("us", math.nan), result.get("error", 0), case.targets.get(column)
        ratio = us / first.get("us", math.nan)
        verdicts.append("failed" not in result and error <= (MAX_PEER_ERROR if column == "FlashInfer" else MAX_ERROR))
        notes = [f"error {error:.1e}"] * ("error" in result) + ["FAILED OR WRONG"] * (not verdicts[-1])
        if target:
            verdict = "NOT MEASURED" if math.isnan(ratio) else "met" if ratio <= target else "NOT MET"
            notes.append(f"target {target:.2f}, {verdict}")
        print(f"{name:40}{column:11}{us:12.1f} µs {ratio:7.3f} of {baseline:11}", "; ".join(notes))
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="default: all")
    parser.add_argument("--tiny", action="store_true", help="a dry run for a CPU, which writes nothing")
    arguments, verdicts = parser.parse_args(), []
    for part in arguments.parts or PARTS:
        cases = PARTS[part](_tiny if arguments.tiny else lambda shape: shape)
        results = run(cases, rounds=1 if arguments.tiny or part == "engine" else 3)
        verdicts += [report(name, case, results[name]) for name, case in cases.items()]
        if not arguments.tiny:
            turns.lazily("bench.timing", "write_results", f"formats_{part}", results, ("flashinfer-python",))
    if not all(verdicts):
        raise SystemExit("Some job failed or was wrong.")


if __name__ == "__main__":
    main()
