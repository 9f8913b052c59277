"""Checks the kernels on a Hopper GPU in about three minutes: their tests, and then their speed.

Times are compared with the tables in bench/results, which may be from another machine, or with another checkout:

    git worktree add /tmp/before main && python -m bench.check --baseline /tmp/before
"""

import argparse
import importlib
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from bench import decode, prefill, turns

# Machines of one model differ by up to 5%.
RECORDED_TOLERANCE, BASELINE_TOLERANCE = 0.05, 0.02
TESTS = [
    *(f"tests/attention/test_{name}.py" for name in ("paged", "prefill", "options", "mma", "nan_queries", "formats")),
    *(f"tests/cache/test_{name}.py" for name in ("append", "formats")),
    *("-k", "not xla and not float32_is_exact"),
]
DECODE_JOBS = [
    *((shape, "int8") for shape in ("1 × 4k", "8 × 2k", "64 × 4k", "256 × 1k", "64 ragged", "64 × 4k, page size 16")),
    *(("64 × 4k", column) for column in ("bf16", "mma int8", "soft cap", "4 query tokens", "8 query tokens as a tree")),
    ("1 × 32k", "mma int8"),
]
PREFILL_JOBS = ["8k prompt", "63 × 4k and a chunk of 512", "shared 8k prefix, share_prefix"]


def jobs() -> dict[str, turns.Job]:
    chosen = {": ".join(key): decode.our_jobs()[key] for key in DECODE_JOBS}
    return chosen | {name: prefill.jobs()[name] for name in PREFILL_JOBS}


def recorded() -> dict[str, dict]:
    from bench.timing import read_results

    decoding, prompts = read_results("decode"), read_results("prefill")
    print(f"Recorded on an {decoding['card']}, under JAX {decoding['jax']}.")
    decoded = {f"{shape}: {column}": decoding["results"][shape][column] for shape, column in DECODE_JOBS}
    return decoded | prompts["results"]


def with_jaxattn_from(checkout: Path, job: turns.Job) -> object:
    """Prepares the job in a process that has not imported jaxattn from anywhere else."""
    sys.path.insert(0, str(checkout))
    package = importlib.import_module("jaxattn")
    sys.path.pop(0)
    assert Path(package.__file__).is_relative_to(checkout), f"{checkout} has no jaxattn"
    return job()


def measure(baseline: Path | None) -> tuple[dict[str, dict], dict[str, dict]]:
    """The results before and now. Each job is timed right after its baseline."""
    groups = []
    for name, job in jobs().items():
        if baseline:
            groups.append({("before", name): partial(with_jaxattn_from, baseline.resolve(), job)})
        groups.append({("now", name): job})
    results = turns.run(groups, rounds=3)
    before, now = ({name: x for (when, name), x in results.items() if when == side} for side in ("before", "now"))
    return before or recorded(), now


def compare(before: dict[str, dict], now: dict[str, dict], tolerance: float) -> bool:
    """Prints a table, and returns whether every job was right and fast enough."""
    print(f"{'':32}{'before':>10}{'now':>10}{'ratio':>8}")
    verdicts = []
    for name, result in now.items():
        old_us, us = (x.get("us", float("nan")) for x in (before[name], result))
        is_right = result.get("error", 1) <= 4e-3 and "failed" not in before[name]
        verdicts.append("FAILED OR WRONG" if not is_right else "SLOWER" if us > old_us * (1 + tolerance) else "")
        print(f"{name:32}{old_us:10.1f}{us:10.1f}{us / old_us:8.3f}  {verdicts[-1]}")
    return not any(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, help="a checkout of another revision, to time in the same run")
    parser.add_argument("--no-tests", action="store_true", help="only compare the speed")
    arguments = parser.parse_args()
    if not arguments.no_tests:
        command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "16", "--dist", "worksteal"]
        # Autotuning XLA's own kernels would take most of the time.
        environment = {"OMP_NUM_THREADS": "1", "XLA_FLAGS": "--xla_gpu_autotune_level=0"} | dict(os.environ)
        if subprocess.run([*command, *TESTS], env=environment).returncode:
            raise SystemExit("The kernels' tests failed.")
    tolerance = BASELINE_TOLERANCE if arguments.baseline else RECORDED_TOLERANCE
    before, now = measure(arguments.baseline)
    if not compare(before, now, tolerance):
        raise SystemExit(f"Some job failed, was wrong, or was more than {tolerance:.0%} slower.")


if __name__ == "__main__":
    main()
