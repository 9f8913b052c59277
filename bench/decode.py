"""Times `paged_attention` beside its peers on a GPU, and writes bench/results/decode.json.

The bare read needs PyTorch, and XQA and fa2 need flashinfer-python as well. Without them those columns are left out.
Our 8-bit caches are conditioned, as a layer's are, except in the column that says otherwise.
"""

import argparse
import importlib.util
import os
from functools import partial

import numpy as np

from bench import peers, turns
from bench.shapes import MAIN, OTHER, K, Shape

FLASHINFER = [("xqa", "fp8"), ("xqa", "int8"), ("xqa", "bf16"), ("fa2", "fp8"), ("fa2", "bf16")]

under_jax = partial(turns.lazily, "bench.attention_jobs")


def binary_tree(tokens: int) -> np.ndarray:
    mask = np.eye(tokens, dtype=bool)
    for token in range(1, tokens):
        mask[token] |= mask[(token - 1) // 2]
    return mask


def our_jobs() -> dict[tuple[str, str], turns.Job]:
    ours, base = partial(under_jax, "ours"), MAIN["64 × 4k"]
    jobs = {(name, kind): partial(ours, kind, shape) for name, shape in MAIN.items() for kind in ("int8", "bf16")}
    jobs |= {(name, "unconditioned int8"): partial(ours, "int8", x, conditioned=False) for name, x in MAIN.items()}
    jobs |= {(name, "mma int8"): partial(ours, "int8", x, implementation="mosaic_mma") for name, x in MAIN.items()}
    jobs |= {(name, "int8"): partial(ours, "int8", shape) for name, shape in OTHER.items()}
    options = {
        "soft cap": {"logits_soft_cap": 30.0},
        "sink logits": {"sink_logits": np.linspace(0, 8, 32, dtype=np.float32)},
        "ALiBi": {"alibi_slopes": np.geomspace(2**-0.25, 2**-8, 32, dtype=np.float32)},
        "batch_invariant": {"batch_invariant": True},
        "4 query tokens": {"q_len": 4},
        "8 query tokens as a tree": {"q_len": 8, "tree_mask": np.stack([binary_tree(8)] * 64)},
    }
    jobs |= {("64 × 4k", name): partial(ours, "int8", base, **option) for name, option in options.items()}
    jobs["64 × 4k", "fp8"] = partial(ours, "fp8", base)
    jobs["64 × 4k", "4k window over 32k"] = partial(ours, "int8", Shape((32 * K,) * 64), sliding_window=4 * K)
    return jobs


def jax_peer_jobs() -> dict[tuple[str, str], turns.Job]:
    jobs = {(name, "cudnn bf16"): partial(under_jax, "cudnn", shape) for name, shape in MAIN.items()}
    xla = partial(under_jax, "ours", "int8", implementation="xla", calls=2)  # it takes milliseconds
    return jobs | {(name, "xla int8"): partial(xla, shape) for name, shape in MAIN.items()}


def torch_peer_groups() -> list[dict[tuple[str, str], turns.Job]]:
    groups = []
    if importlib.util.find_spec("torch"):
        groups.append(
            {(name, "bare read"): partial(peers.bare_read, shape) for name, shape in reversed((MAIN | OTHER).items())}
        )
    for peer in FLASHINFER if importlib.util.find_spec("flashinfer") else ():
        groups.append(
            {(name, " ".join(peer)): partial(peers.flashinfer_decode, *peer, x) for name, x in reversed(MAIN.items())}
        )
    if importlib.util.find_spec("flashinfer"):
        balanced = partial(peers.flashinfer_decode, "balanced", shape=MAIN["64 ragged"])
        groups.append({("64 ragged", f"balanced {kind}"): partial(balanced, kind) for kind in ("fp8", "bf16")})
    return groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=min(14, os.cpu_count() or 1), help="fewer need less memory")
    arguments = parser.parse_args()
    # The small shapes go last in their processes, well after the previous process has let go of the GPU.
    jobs = jax_peer_jobs() | dict(reversed(our_jobs().items()))
    results = turns.run([*turns.deal(jobs, arguments.processes), *torch_peer_groups()])
    table: dict[str, dict] = {name: {} for name in MAIN | OTHER}
    for (shape, column), result in sorted(results.items()):
        table[shape][column] = result

    from bench.timing import write_results

    print(write_results("decode", table, packages=("torch", "flashinfer-python", "nvidia-cudnn-cu13")))
    # XQA rounds its queries and probabilities to fp8, and the other peers to bf16.
    peers_that_round = [*map(" ".join, FLASHINFER), "balanced fp8", "balanced bf16", "cudnn bf16"]
    bounds = dict.fromkeys(peers_that_round, 1e-2) | {"xqa fp8": 6e-2}
    wrong = [key for key, x in results.items() if "failed" in x or not x.get("error", 0) <= bounds.get(key[1], 4e-3)]
    if wrong:
        raise SystemExit(f"failed or wrong: {wrong}")


if __name__ == "__main__":
    main()
