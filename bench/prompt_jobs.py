"""Jobs that time rows of many new tokens under JAX."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from bench.attention_jobs import CALLS, DTYPES, next_query, random_cache
from bench.shapes import K, Shape
from bench.timing import threaded, time_us
from tests import reference


def timer(attend: Callable, q: np.ndarray, make_caches: Callable, *rows: np.ndarray, calls: int) -> Callable[[], float]:
    """Chains `calls` calls over the caches in turn. A lone call keeps its queries, and so its spread of weights."""
    make_caches = jax.jit(make_caches).lower().compile()

    def chain(q: jax.Array, caches: list, *rows: jax.Array) -> jax.Array:
        for i in range(calls):
            out = attend(q, caches[i % len(caches)], *rows)
            q = next_query(q, out) if calls > 1 else out
        return q

    chain = jax.jit(chain, donate_argnums=(0,) if calls > 1 else ()).lower(q, make_caches.out_info, *rows).compile()

    def measure() -> float:
        first, *rest = jax.device_put((q, make_caches(), *rows))
        call = threaded(lambda q: chain(q, *rest), first) if calls > 1 else lambda: chain(first, *rest)
        # The host's jitter would show in a queue of under 10 ms.
        return time_us(call, repeats=max(10, int(1e4 / time_us(call, samples=1)))) / calls

    return measure


def ours(
    shape: Shape,
    counts: list[int],
    *,
    cache_type: str = "int8",
    shared_pages: int = 0,
    conditioned: bool = True,
    **options: object,
) -> Callable[[], dict]:
    """Rows with equal counts of new tokens go padded, and others packed."""
    table, lengths, counts = shape.page_table(), np.int32(shape.lengths), np.int32(counts)
    pages, is_packed = int(table.max()) + 1, len(set(counts)) > 1
    table[:, :shared_pages] = table[0, :shared_pages]
    tokens = (counts.sum(),) if is_packed else (len(counts), counts[0])
    q = np.random.default_rng(0).normal(size=(*tokens, shape.q_heads, shape.head_dim)).astype(jnp.bfloat16)
    rows = (table, lengths, counts) if is_packed else (table, lengths)
    make_cache = partial(random_cache, shape, DTYPES[cache_type], pages, conditioned=conditioned)
    attend = partial(jaxattn.paged_attention, **options)

    cache = jax.jit(make_cache)()
    # The reference is slow, so it checks three tokens of the first key head and the last.
    heads, errors = np.arange(shape.q_heads).reshape(shape.kv_heads, -1)[[0, -1]].ravel(), []
    asked, out = (np.asarray(x).reshape(-1, *x.shape[-2:])[:, heads] for x in (q, attend(q, cache, *rows)))
    for token in {len(out) // 50, len(out) // 3, len(out) - 1}:
        row = np.searchsorted(counts.cumsum(), token, side="right")
        k, v = (x[:, :, [0, -1]] for x in jaxattn.read_kv(cache, table[row, None]))
        seen = [lengths[row] - (counts.cumsum()[row] - 1 - token)]
        want, _ = reference.attention(asked[None, None, token], k, v, np.ones(k.shape[:2], bool), seen)
        errors.append(reference.relative_error(out[token], want[0, 0]))

    calls = 1 if counts.sum() >= K else CALLS
    measure = timer(attend, q, lambda: [make_cache() for _ in range(min(calls, shape.copies(1)))], *rows, calls=calls)
    return lambda: {"us": measure(), "error": max(errors)}


def cudnn(q_len: int, keys: int, *, is_causal: bool) -> Callable[[], dict]:
    def make_cache() -> list:
        return [[jax.random.normal(jax.random.key(seed), (1, keys, 8, 128), jnp.bfloat16) for seed in range(2)]]

    def attend(q: jax.Array, kv: list[jax.Array]) -> jax.Array:
        return jax.nn.dot_product_attention(q, *kv, is_causal=is_causal, implementation="cudnn")

    q = np.random.default_rng(0).normal(size=(1, q_len, 32, 128)).astype(jnp.bfloat16)
    measure = timer(attend, q, make_cache, calls=1)
    return lambda: {"us": measure()}
