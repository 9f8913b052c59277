"""Rotating queries and keys, against a copy of the same bytes on the device.

python -m bench.rotary [--tokens 8192]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

from bench.timing import time_us, write_results
from jaxattn.rotary import Rotary, apply_rotary

Q_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
# One rotation is about as quick as the host can launch it, so each call works through several sets of inputs. Together
# they are also far larger than the L2 cache.
SETS = 16


def copy(q, k, positions):
    return jnp.copy(q), jnp.copy(k)


def rotation(pairing):
    rotary = Rotary(head_dim=HEAD_DIM, base=500000.0, pairing=pairing)
    return lambda q, k, positions: (apply_rotary(q, positions, rotary), apply_rotary(k, positions, rotary))


def make_inputs(tokens):
    rng = np.random.default_rng(0)
    q, k = (rng.standard_normal((tokens, heads, HEAD_DIM), np.float32) for heads in (Q_HEADS, KV_HEADS))
    arrays = q.astype(jnp.bfloat16), k.astype(jnp.bfloat16), np.arange(tokens, dtype=np.int32)
    return [jax.device_put(arrays) for _ in range(SETS)]


def count_fusions(function, inputs):
    program = jax.jit(function).lower(*inputs).compile().as_text()
    return program.partition("ENTRY")[2].count(" fusion(")


def time_per_set_us(function, sets):
    run = jax.jit(lambda sets: [function(*inputs) for inputs in sets])
    return time_us(lambda: run(sets), repeats=20) / len(sets)


def main():
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192 if on_gpu else 16)
    tokens = parser.parse_args().tokens

    sets = make_inputs(tokens)
    moved_bytes = 2 * sum(x.nbytes for x in sets[0][:2])
    results = {}
    for name, function in {"copy": copy, "half": rotation("half"), "interleaved": rotation("interleaved")}.items():
        row = results[name] = {"fusions": count_fusions(function, sets[0]), "time_us": time_per_set_us(function, sets)}
        row["gb_per_s"] = moved_bytes / row["time_us"] / 1e3
        row["share_of_copy"] = results["copy"]["time_us"] / row["time_us"]
        print("{:12} {} fusions {:8.1f} µs {:7.0f} GB/s {:5.0%} of a copy".format(name, *row.values()), flush=True)

    if on_gpu:
        write_results("rotary", {"tokens": tokens, **results})


if __name__ == "__main__":
    main()
