"""Times attention's forward and backward pass beside cuDNN's, and writes bench/results/train.json.

It exits with 1 if a job misses its target, or if its gradients differ from those of a peer that computes the same.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bench.timing import time_us, write_results
from jaxattn import Rotary
from jaxattn.attention import dense_attention
from jaxattn.nn import AttentionOptions, DecoderAttention

MAX_ERROR = 2e-2  # between two sets of gradients that are each rounded to bfloat16 several times
MAX_MEMORY_GROWTH = 2.1  # for twice the tokens


class Sizes(NamedTuple):
    features: int = 4096
    heads: tuple[int, int] = 32, 8
    head_dim: int = 128
    tokens: int = 8192
    window: int = 1024
    packed_tokens: int = 32768
    document_lengths: tuple[int, int] = 100, 4000


TINY = Sizes(32, (4, 2), 16, 48, 8, 1100, (300, 600))


class Job(NamedTuple):
    """Each call returns gradients."""

    name: str
    ours: Callable[[], Any]
    peer: Callable[[], Any]
    target: float | None
    error: float | None  # if the two compute the same


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32).astype(jnp.bfloat16))


def both_passes(function: Callable[..., Any]) -> Any:
    """The output is its own cotangent, so that the forward pass cannot be left out."""

    def gradients(*arguments: Any) -> Any:
        out, backward = jax.vjp(function, *arguments)
        return backward(out)

    return jax.jit(gradients)


def difference(got: Any, want: Any) -> float:
    """The largest relative error of any array."""
    pairs = zip(*(map(np.float32, jax.tree.leaves(x)) for x in (got, want)), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def layer_jobs(sizes: Sizes, peer: str, kernel: str) -> Iterator[Job]:
    x = normal(1, sizes.tokens, sizes.features)

    def layer(use_sink_logits: bool = False, **options: Any) -> DecoderAttention:
        settings = {"rotary": Rotary(head_dim=sizes.head_dim), "options": AttentionOptions(**options)}
        settings |= {"use_sink_logits": use_sink_logits, "param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        return DecoderAttention(sizes.features, *sizes.heads, sizes.head_dim, **settings)

    def around_peer(layer: DecoderAttention, x: jax.Array) -> jax.Array:
        q, k, v = layer.project(x, jnp.arange(sizes.tokens))
        window = layer.options.sliding_window
        masks = {"is_causal": True, "local_window_size": window and (window - 1, 0)}
        return layer.out(jax.nn.dot_product_attention(q, k.astype(q.dtype), v, **masks, implementation=peer))

    causal, windowed, theirs = layer(), layer(sliding_window=sizes.window), both_passes(around_peer)
    for name, own, plain, implementation, target in (
        ("causal", causal, causal, peer, 1.05),
        (f"window of {sizes.window}", windowed, windowed, peer, 1.05),
        (f"causal, {kernel}", causal, causal, kernel, None),
        (f"soft cap, {kernel}", layer(logits_soft_cap=30.0), causal, kernel, 1.4),
        (f"sink logits, {kernel}", layer(use_sink_logits=True), causal, kernel, 1.4),
    ):
        ours = both_passes(functools.partial(DecoderAttention.__call__, implementation=implementation))
        calls = functools.partial(ours, own, x), functools.partial(theirs, plain, x)
        yield Job(f"layer, {name}", *calls, target, difference(*(call() for call in calls)) if own is plain else None)


def document_ids(sizes: Sizes) -> np.ndarray:
    lengths = np.random.default_rng(0).integers(*sizes.document_lengths, size=sizes.packed_tokens, endpoint=True)
    lengths -= lengths % 2  # JAX refuses cuDNN's backward pass for an odd length.
    lengths = lengths[: np.searchsorted(lengths.cumsum(), sizes.packed_tokens) + 1]
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None, : sizes.packed_tokens]


def packed_passes(kernel: str) -> Any:
    def gradients(heads: list[jax.Array], ids: jax.Array) -> Any:
        return both_passes(functools.partial(dense_attention, segment_ids=ids, implementation=kernel))(*heads)

    return jax.jit(gradients)


def packed_heads(sizes: Sizes, tokens: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((1, tokens, n, sizes.head_dim), jnp.bfloat16) for n in (*sizes.heads, sizes.heads[1])]


def packed_job(sizes: Sizes, peer: str, kernel: str) -> Job:
    ids, (q, k, _) = document_ids(sizes), (normal(*x.shape) for x in packed_heads(sizes, sizes.packed_tokens))
    heads, starts = [q, k, k[:, ::-1]], np.flatnonzero(np.diff(ids[0])) + 1
    documents = jax.device_put(list(zip(*(np.split(np.asarray(x), starts, axis=1) for x in heads), strict=True)))
    alone = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=peer)
    ours = functools.partial(packed_passes(kernel), heads, jnp.asarray(ids))
    theirs = functools.partial(both_passes(lambda documents: [alone(*each) for each in documents]), documents)
    want = [np.concatenate(parts, axis=1) for parts in zip(*theirs()[0], strict=True)]
    return Job(f"{len(documents)} packed documents, {kernel}", ours, theirs, 1.5, difference(ours(), want))


def packed_temporary_bytes(sizes: Sizes, kernel: str, tokens: int) -> int:
    lowered = packed_passes(kernel).lower(packed_heads(sizes, tokens), jax.ShapeDtypeStruct((1, tokens), jnp.int32))
    return lowered.compile().memory_analysis().temp_size_in_bytes


def measure(job: Job, rounds: int) -> dict[str, Any]:
    """The two take turns, since a card slows as it warms."""
    turns = [[time_us(call, samples=1) for call in (job.ours, job.peer)] for _ in range(rounds)]
    us, peer_us = map(statistics.median, zip(*turns, strict=True))
    is_met = us / peer_us <= (job.target or np.inf) and (job.error is None or job.error <= MAX_ERROR)
    error = "" if job.error is None else f", error {job.error:.1e}"
    print(f"{job.name}: {us:.0f} µs, {us / peer_us:.3f} times the peer's {peer_us:.0f} (target {job.target}){error}")
    return {"us": us, "peer_us": peer_us, "target": job.target, "error": job.error, "is_met": is_met}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--implementation", default="mosaic", help="for what cuDNN lacks")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs, with XLA on both sides")
    arguments = parser.parse_args()
    sizes, peer, kernel = (TINY, "xla", "xla") if arguments.tiny else (Sizes(), "cudnn", arguments.implementation)

    rounds = 1 if arguments.tiny else 5
    results = {job.name: measure(job, rounds) for job in layer_jobs(sizes, peer, kernel)}
    packed = packed_job(sizes, peer, kernel)
    results[packed.name] = measure(packed, rounds)
    small, large = (packed_temporary_bytes(sizes, kernel, n * sizes.packed_tokens) for n in (1, 2))
    print(f"temporaries: {small / 1e6:.0f} MB, and {large / small:.2f} times that for twice the tokens (target 2)")
    results["temporaries"] = {"bytes": [small, large], "is_met": large <= MAX_MEMORY_GROWTH * small}
    if not arguments.tiny:
        print(write_results("train", results, packages=("nvidia-cudnn-cu13",)))
        if missed := [name for name, result in results.items() if not result["is_met"]]:
            raise SystemExit(f"missed: {missed}")


if __name__ == "__main__":
    main()
