"""Prints the kernels' tables of docs/benchmarks.md from bench/results, and draws docs/decode.png."""

import statistics

import matplotlib.pyplot as plt
import numpy as np

from bench.shapes import MAIN, OTHER
from bench.timing import read_results

EIGHT_BIT = {"int8": "jaxattn int8", "xqa fp8": "XQA fp8", "xqa int8": "XQA int8", "fa2 fp8": "FlashInfer fp8"}
SIXTEEN_BIT = {"bf16": "jaxattn bf16", "xqa bf16": "XQA", "fa2 bf16": "FlashInfer", "cudnn bf16": "cuDNN"}
SHARING = "shared 8k prefix, share_prefix"
PROMPTS = [  # a label and its job, then a baseline's label and the jobs that add up to it
    ("An 8k prompt", "8k prompt", "cuDNN", ["8k prompt, cuDNN"]),
    ("The same without key conditioning", "8k prompt, unconditioned", "cuDNN", ["8k prompt, cuDNN"]),
    ("A chunk of 2k on 30k", "2k on 30k", "cuDNN", ["2k on 30k, cuDNN"]),
    ('An 8k prompt on `"mosaic_mma"`', "8k prompt, mma", "cuDNN", ["8k prompt, cuDNN"]),
    ("32 prompts of 256", "32 prompts of 256", "One of 8k", ["8k prompt"]),
    ("63 rows at 4k and a chunk of 512", "63 × 4k and a chunk of 512", "The two apart", ["63 × 4k", "a chunk of 512"]),
    ("64 rows of 256 on one 8k prefix, with `share_prefix`", SHARING, "Distinct pages", ["distinct 8k prefixes"]),
    ("The same", SHARING, "Shared pages, without `share_prefix`", ["shared 8k prefix"]),
]


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"## {title}\n")
    print(*(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), "", sep="\n")


def comparison(title: str, results: dict, columns: dict[str, str], rivals: list[str], ratio_name: str) -> None:
    ours, rows, ratios = next(iter(columns)), [], []
    for shape in MAIN:
        times = {name: result["us"] for name, result in results[shape].items()}
        ratios.append(times[ours] / min(times.get(rival, np.inf) for rival in rivals))
        rows.append([shape, *(f"{times[x]:.1f}" if x in times else "–" for x in columns), f"{ratios[-1]:.2f}"])
    errors = (max(results[shape].get(x, {}).get("error", 0) for shape in MAIN) for x in columns)
    rows.append(["geometric mean", *[""] * len(columns), f"**{statistics.geometric_mean(ratios):.2f}**"])
    rows.append(["worst error", *(f"{error:.1e}" if error else "" for error in errors), ""])
    print_table(title, ["Shape", *columns.values(), ratio_name], rows)


def plot(record: dict) -> None:
    results, title = record["results"], f"Decode attention on an {record['card']}, under JAX {record['jax']}"
    figure, axes = plt.subplots(figsize=(10, 3.8), layout="constrained")
    for i, (column, label) in enumerate(EIGHT_BIT.items()):
        speeds = [results[shape]["xqa fp8"]["us"] / results[shape][column]["us"] for shape in MAIN]
        error = max(results[shape][column]["error"] for shape in MAIN)
        color = ["#1565c0", "#555555", "#999999", "#cccccc"][i]
        axes.bar(np.arange(len(MAIN)) + (i - 1.5) * 0.2, speeds, 0.2, color=color, label=f"{label} (error {error:.1e})")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(MAIN)), [shape.replace(", ", "\n") for shape in MAIN])
    axes.set(ylabel="speed relative to XQA fp8", xlabel="batch × context", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig("docs/decode.png", dpi=110)


def decode_tables(results: dict) -> None:
    others = {"unconditioned int8": "ours, unconditioned", "xla int8": "our XLA path", "bare read": "bare read"}
    eight_bit = EIGHT_BIT | {"balanced fp8": "`BatchAttention` fp8"} | others
    sixteen_bit = SIXTEEN_BIT | {"balanced bf16": "`BatchAttention`"}
    comparison("8-bit caches", results, eight_bit, ["xqa fp8"], "ours / XQA fp8")
    comparison("bfloat16 caches", results, sixteen_bit, list(sixteen_bit)[1:], "ours / best")
    rows = []
    for shape in MAIN:
        hopper, mma, read = (results[shape][x] for x in ("int8", "mma int8", "bare read"))
        rows.append([shape, f"{hopper['lone_us']:.0f}", f"{mma['us']:.1f}", f"{read['us'] / mma['us']:.0%}"])
    header = ["Shape", "A lone call", '`"mosaic_mma"`', "Its share of the bare-read rate"]
    print_table("A lone call, and the kernel for other cards", header, rows)
    times = {shape: (results[shape]["int8"]["us"], results[shape]["bare read"]["us"]) for shape in OTHER}
    rows = [[shape, f"{us:.1f}", f"{read / us:.0%}"] for shape, (us, read) in times.items()]
    print_table("Other shapes", ["Shape", "µs", "Share of the bare-read rate"], rows)
    base = results["64 × 4k"]
    options = {name: x["us"] for name, x in base.items() if name not in results["1 × 4k"]}
    rows = [[name, f"{us:.1f}", f"{us / base['int8']['us']:.2f}"] for name, us in options.items()]
    print_table("Options", ["Option", "µs", "Against no option"], rows)


def layer_table(results: dict) -> None:
    rows = []
    for label, x in results["shapes"].items():
        low, high = x["quartiles_us"]
        rows.append([label, f"{x['without_us']:.1f}", f"{x['us']:.1f}", f"{low:.1f} and {high:.1f}"])
    print_table("The rest of a layer", ["Shape", "Attention alone", "Rotary and append", "Quartiles"], rows)
    print(f"A first `paged_attention` call compiles in {results['compile_s']:.1f} s.\n")


def prefill_table(results: dict) -> None:
    rows = []
    for label, job, baseline_label, baseline_jobs in (row for row in PROMPTS if row[1] in results):
        us, parts = results[job]["us"], [results[name]["us"] for name in baseline_jobs]
        rows.append(
            [label, f"{us:.0f}", baseline_label, " + ".join(f"{x:.0f}" for x in parts), f"{us / sum(parts):.2f}"]
        )
    rows.append(["worst error", f"{max(x.get('error', 0) for x in results.values()):.1e}", "", "", ""])
    print_table("Prompts", ["What", "µs", "Compared with", "µs", "Ratio"], rows)


def main() -> None:
    for name, print_tables in {"decode": decode_tables, "layer": layer_table, "prefill": prefill_table}.items():
        record = read_results(name)
        print(f"`python -m bench.{name}` on an {record['card']}, under JAX {record['jax']}.\n")
        print_tables(record["results"])
    plot(read_results("decode"))


if __name__ == "__main__":
    main()
