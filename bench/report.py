"""Prints the decode tables of docs/benchmarks.md from bench/results/decode.json, and draws docs/decode.png."""

import json
import statistics

import matplotlib.pyplot as plt
import numpy as np

from bench.shapes import MAIN, OTHER
from bench.timing import RESULTS

EIGHT_BIT = {"int8": "jaxattn int8", "xqa fp8": "XQA fp8", "xqa int8": "XQA int8", "fa2 fp8": "FlashInfer fp8"}
SIXTEEN_BIT = {"bf16": "jaxattn bf16", "xqa bf16": "XQA", "fa2 bf16": "FlashInfer", "cudnn bf16": "cuDNN"}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), "", sep="\n")


def comparison(results: dict, columns: dict[str, str], rivals: list[str], ratio_name: str) -> None:
    ours, rows, ratios = next(iter(columns)), [], []
    for shape in MAIN:
        times = {name: result["us"] for name, result in results[shape].items()}
        ratios.append(times[ours] / min(times.get(rival, np.inf) for rival in rivals))
        rows.append([shape, *(f"{times[x]:.1f}" if x in times else "–" for x in columns), f"{ratios[-1]:.2f}"])
    errors = (max(results[shape].get(x, {}).get("error", 0) for shape in MAIN) for x in columns)
    rows.append(["geometric mean", *[""] * len(columns), f"**{statistics.geometric_mean(ratios):.2f}**"])
    rows.append(["worst error", *(f"{error:.1e}" if error else "" for error in errors), ""])
    print_table(["Shape", *columns.values(), ratio_name], rows)


def plot(results: dict, card: str) -> None:
    figure, axes = plt.subplots(figsize=(10, 3.8), layout="constrained")
    for i, (column, label) in enumerate(EIGHT_BIT.items()):
        speeds = [results[shape]["xqa fp8"]["us"] / results[shape][column]["us"] for shape in MAIN]
        error = max(results[shape][column]["error"] for shape in MAIN)
        color = ["#1565c0", "#555555", "#999999", "#cccccc"][i]
        axes.bar(np.arange(len(MAIN)) + (i - 1.5) * 0.2, speeds, 0.2, color=color, label=f"{label} (error {error:.1e})")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(MAIN)), [shape.replace(", ", "\n") for shape in MAIN])
    axes.set(ylabel="speed relative to XQA fp8", xlabel="batch × context", title=f"Decode attention on an {card}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig("docs/decode.png", dpi=110)


def main() -> None:
    record = json.loads((RESULTS / "decode.json").read_text(encoding="utf-8"))
    results = record["results"]
    comparison(
        results, EIGHT_BIT | {"xla int8": "our XLA path", "bare read": "bare read"}, ["xqa fp8"], "ours / XQA fp8"
    )
    comparison(results, SIXTEEN_BIT, list(SIXTEEN_BIT)[1:], "ours / best")
    rows = []
    for shape in MAIN:
        hopper, mma, read = (results[shape][x] for x in ("int8", "mma int8", "bare read"))
        rows.append([shape, f"{hopper['lone_us']:.0f}", f"{mma['us']:.1f}", f"{read['us'] / mma['us']:.0%}"])
    print_table(["Shape", "A lone call", '`"mosaic_mma"`', "Its share of the bare-read rate"], rows)
    others = {shape: (results[shape]["int8"]["us"], results[shape]["bare read"]["us"]) for shape in OTHER}
    rows = [[shape, f"{us:.1f}", f"{read / us:.0%}"] for shape, (us, read) in others.items()]
    print_table(["Shape", "µs", "Share of the bare-read rate"], rows)
    base = results["64 × 4k"]
    options = {name: x["us"] for name, x in base.items() if name not in results["1 × 4k"]}
    rows = [[name, f"{us:.1f}", f"{us / base['int8']['us']:.2f}"] for name, us in options.items()]
    print_table(["Option", "µs", "Against plain int8"], rows)
    plot(results, record["card"])


if __name__ == "__main__":
    main()
