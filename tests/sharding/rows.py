"""Four rows of four pages, to split in every way."""

import jax
import numpy as np

from jaxattn import KVCache, append_kv, read_kv
from tests import reference
from tests.problems import random_trees

Q_HEADS, PAGE_SIZE, Q_LEN = 8, 16, 3
# The new tokens of rows 0 and 1 lie either side of a device's last column.
LENGTHS, Q_LENGTHS = np.int32([33, 50, 0, 64]), np.int32([3, 3, 1, 2])
rng = np.random.default_rng(0)
OPTIONS = {
    "alibi_slopes": rng.uniform(0, 0.2, Q_HEADS).astype(np.float32),
    "sink_logits": rng.normal(2, 1, Q_HEADS).astype(np.float32),
    "bias": rng.normal(size=(4, Q_HEADS, Q_LEN, 64)).astype(np.float32),
    "tree_mask": random_trees(rng, 4, Q_LEN),
    "logits_soft_cap": 20.0,
    "sliding_window": 40,
}


def table_for(rows=1, columns=1):
    """Four rows of four pages, shuffled within the pool of the device that serves each entry."""
    row, column = np.indices((4, 4))
    owner = row * rows // 4 * columns + column * columns // 4
    table = np.empty(16, np.int32)
    table[np.lexsort((np.random.default_rng(1).permutation(16), owner.ravel()))] = range(16)
    return table.reshape(4, 4)


def tokens(kv_heads, head_dim=16):
    rng = np.random.default_rng(2)
    k, v = rng.normal(size=(2, 4, 64, kv_heads, head_dim)).astype(np.float32)
    return rng.normal(size=(4, Q_LEN, Q_HEADS, head_dim)).astype(np.float32), k, v


def create(kv_heads, head_dim=16, **axes):
    mean, scale = np.random.default_rng(3).uniform(0.5, 1.5, (2, kv_heads, head_dim)).astype(np.float32)
    sizes = {"pages": 16, "page_size": PAGE_SIZE, "kv_heads": kv_heads, "head_dim": head_dim}
    return KVCache.create(**sizes, key_mean=mean, key_scale=scale, **axes)


@jax.jit
def fill(cache, k, v, table):
    v_scale = np.linspace(0.03, 0.06, 4 * cache.kv_heads, dtype=np.float32).reshape(4, -1)
    cache = append_kv(cache, k, v, table, LENGTHS, LENGTHS, v_scale=v_scale)
    return cache, read_kv(cache, table)


def assert_matches_reference(results, q, k, v, tolerance, **options):
    want, want_lse = reference.attention(q, k, v, np.ones((4, 64), bool), LENGTHS, Q_LENGTHS, **options)
    assert reference.relative_error(results[0], want) < tolerance
    np.testing.assert_allclose(results[1], want_lse, atol=5 * tolerance)
