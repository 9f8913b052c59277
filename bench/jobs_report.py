"""Prints the tables of whole jobs in docs/benchmarks.md from bench/results, and draws docs/jobs.png."""

import json
import statistics

import matplotlib.pyplot as plt
import numpy as np

from bench import RESULTS
from bench.report import print_table

MODELS = {"8B": "#1565c0", "0.6B": "#64b5f6"}  # with their colours
JOBS = "chat", "uniform", "rollouts", "long prompts", "shared prompt", "one"


def seconds(pattern: str, job: str) -> float:
    """The least among these records."""
    records = [json.loads(path.read_text(encoding="utf-8")) for path in RESULTS.glob(f"{pattern}.json")]
    return min(jobs[job]["seconds"] for record in records if job in (jobs := record["results"]["jobs"]))


def plot(speeds: dict[str, list[float]]) -> None:
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for i, (model, color) in enumerate(MODELS.items()):
        bars = axes.bar(np.arange(len(JOBS)) + (i - 0.5) * 0.38, speeds[model], 0.38, color=color, label=model)
        axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(JOBS)), JOBS)
    axes.set(ylabel="speed relative to vLLM", title="Whole jobs on an H200, each engine with its defaults")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.1)
    axes.legend(frameon=False)
    figure.savefig("docs/jobs.png", dpi=110)


def compare(title: str, suffix: str) -> dict[str, list[float]]:
    """Prints the table of our records that have this suffix, and returns each model's speeds."""
    rows, speeds = [[job] for job in JOBS], {model: [] for model in MODELS}
    for model in MODELS:
        for row, job in zip(rows, JOBS, strict=True):
            ours, theirs = seconds(f"jobs_{model}{suffix}", job), seconds(f"vllm_{model}_*", job)
            speeds[model].append(theirs / ours)
            row += f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}"
    header = ["Job", *(column for model in MODELS for column in (f"{model}: jaxattn", "vLLM", "Speed"))]
    print_table(title, header, rows)
    means = {model: statistics.geometric_mean(x) for model, x in speeds.items()}
    print("Geometric means:", means, "and of all:", statistics.geometric_mean(means.values()))
    return speeds


def main() -> None:
    plot(compare("Whole jobs", ""))
    compare("With a bfloat16 cache", "_bfloat16")


if __name__ == "__main__":
    main()
