"""The methods that the docs give as recipes, on a float32 cache and against float64."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import KVCache, Rotary, append_kv, apply_rotary, merge_attention, paged_attention
from tests import reference

TOKENS, TABLE = 20, np.array([[1, 0]])
RNG = np.random.default_rng(0)
Q, K, V = RNG.normal(size=(3, 1, TOKENS, 2, 8)).astype(np.float32)


def filled(k, v):
    cache = KVCache.create(pages=2, page_size=16, kv_heads=2, head_dim=8, dtype=jnp.float32)
    return append_kv(cache, k, v, TABLE, [TOKENS])


def attend_to_all(q, k, v, **options):
    return reference.attention(q, k, v, np.ones(k.shape[:2], bool), [k.shape[1]], **options)


def rotated(x, positions):
    angles = np.outer(positions, 1e4 ** -(np.arange(4) / 4))[:, None]
    z = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
    return np.concatenate([z.real, z.imag], axis=-1)


def test_two_merged_calls_number_the_kept_tokens_by_rank():
    size, sinks, rotary, positions, keys = 6, 2, Rotary(head_dim=8), np.arange(TOKENS), np.arange(32)

    @jax.jit
    def shifted(q, k, v):
        cache = filled(apply_rotary(k, positions, rotary), v)

        def attend(at, is_visible, length, **options):
            options |= {"bias": np.where(is_visible, 0, -np.inf), "return_lse": True, "implementation": "xla"}
            return paged_attention(apply_rotary(q, at, rotary), cache, TABLE, [length], **options)

        recent = attend(positions, keys >= sinks, TOKENS, sliding_window=size, num_sink_tokens=sinks)
        first = attend(np.minimum(positions, size - 1), keys <= positions[:, None], sinks, is_causal=False)
        return merge_attention(*recent, *first)[0]

    out = np.asarray(shifted(Q, K, V))
    for token in range(TOKENS):
        kept = [j for j in range(token + 1) if j < sinks or j > token - (size - sinks)]
        ranks = np.arange(len(kept))
        want, _ = attend_to_all(rotated(Q[:, [token]], ranks[-1:]), rotated(K[:, kept], ranks), V[:, kept])
        assert reference.relative_error(out[:, [token]], want) < 1e-5


def test_steps_and_zero_points_fold_away_under_sink_logits():
    (k_step, v_step), (k_zero, v_zero) = RNG.uniform(0.5, 2, (2, 2, 8)), RNG.normal(0, 3, (2, 2, 8))
    q, sinks = Q[:, :1], np.array([0.5, 3.0])
    offset = 8**-0.5 * (q * k_step * k_zero).sum(axis=-1)[0, 0]

    @jax.jit
    def attend(q, k, v):
        options = {"sink_logits": sinks + offset, "return_lse": True, "implementation": "xla"}
        return paged_attention(q, filled(k, v), TABLE, [TOKENS], **options)

    stored, lse = jax.device_get(attend(q * k_step, K / k_step + k_zero, V / v_step + v_zero))
    out = (stored - v_zero * (1 - np.exp(sinks + offset - lse))[..., None]) * v_step
    want, want_lse = attend_to_all(q, K, V, sink_logits=sinks)
    # Float32 rounding, of stored values that the zero points make some tens of times larger than the output.
    assert reference.relative_error(out, want) < 5e-5
    np.testing.assert_allclose(lse - offset, want_lse, atol=2e-5)
