"""A wrong call fails while it is traced, with an error that names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import KVCache, append_kv, merge_attention, paged_attention, read_kv
from jaxattn.device import card

SIZES = {"pages": 4, "page_size": 16, "kv_heads": 2, "head_dim": 8}
CONDITIONED = {"key_mean": np.zeros((2, 8)), "key_scale": np.ones((2, 8))}
ROWS = {"page_table": np.zeros((3, 2), int), "lengths": np.ones(3, int)}
KV, Q = np.ones((3, 1, 2, 8)), np.ones((3, 1, 4, 8))

BAD_ROWS = [
    ({"page_table": np.zeros(3, int)}, "page_table has shape"),
    ({"page_table": np.zeros((2, 2), int)}, "page_table has shape .*batch=3"),
    ({"page_table": np.zeros((3, 0), int)}, "page_table has shape .*not empty"),
    ({"page_table": np.zeros((3, 2))}, "page_table has dtype float32"),
    ({"lengths": 1}, "lengths has shape"),
    ({"lengths": np.ones(3)}, "lengths has dtype float32"),
    ({"q_lengths": np.ones(2, int)}, "q_lengths has shape"),
    ({"dropped_pages": np.ones(2, int)}, "dropped_pages has shape"),
]


def trace(function, create=None, **arguments):
    jax.eval_shape(lambda: function(cache=KVCache.create(**SIZES | (create or {})), **arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pages": 0}, "pages=0"),
        ({"page_size": 16.0}, "page_size=16.0"),
        ({"kv_heads": True}, "kv_heads=True"),
        ({"head_dim": -8}, "head_dim=-8"),
        ({"pages": 2**26}, "use fewer pages"),
        ({"dtype": None}, "dtype None; use one of int8"),
        ({"latent": "no"}, "latent='no' must be True or False"),
        ({"latent": 1}, "latent=1 must be True or False"),
        ({"dtype": jnp.uint8}, "dtype uint8; use one of int8"),
        ({"dtype": (jnp.int4, jnp.int8)}, r"dtype int4,int8; use one of .* \(int8, int4\)"),
        ({"dtype": jnp.int4, "head_dim": 7}, "head_dim=7 and value_dim=7 must be even"),
        ({"value_dim": 0}, "value_dim=0"),
        ({"latent": True}, "latent=True needs a value_dim under head_dim=8"),
        ({"rounding": "up"}, "rounding='up'"),
        ({"sliding_window": -5}, "sliding_window=-5"),
        ({"num_sink_tokens": 1.5}, "num_sink_tokens=1.5"),
        ({"sliding_window": 4, "num_sink_tokens": 4}, "must be more than num_sink_tokens=4"),
        ({"key_mean": np.zeros((2, 8))}, "key_mean and key_scale go together"),
        (CONDITIONED | {"key_scale": np.ones(8)}, "key_scale has shape"),
    ],
)
def test_create_names_a_bad_argument(change, message):
    with pytest.raises(ValueError, match=message):
        trace(lambda cache: cache, change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *BAD_ROWS,
        ({"k": KV[0, 0]}, "k has shape"),
        ({"k": KV[:, 0]}, "needs q_lengths"),
        ({"k": Q}, "k has shape .*kv_heads=2"),
        ({"v": Q}, "v has shape"),
        ({"k": KV.astype(np.int8)}, "k has dtype int8"),
        ({"v": KV.astype(np.int32)}, "v has dtype int32"),
        ({"v": None}, "v is None, which only a latent cache takes"),
        ({"create": {"value_dim": 4}}, "v has shape .* the cache's value_dim"),
        ({"create": {"value_dim": 4, "latent": True}}, "v must be None"),
        ({"v": None, "k_scale": 1.0, "create": {"value_dim": 4, "latent": True}}, "k_scale does not go with a latent"),
        ({"v_scale": 1.0, "create": {"dtype": (jnp.int8, jnp.int4)}}, "v_scale is for 8-bit caches.* int4"),
        ({"k_scale": np.ones((2, 8))}, "k_scale has shape"),
        ({"v_scale": 1.0, "create": {"dtype": jnp.bfloat16}}, "v_scale is for 8-bit caches"),
        ({"k_scale": 1.0, "create": CONDITIONED}, "k_scale cannot apply to conditioned keys"),
    ],
)
def test_append_names_a_bad_argument(change, message):
    with pytest.raises(ValueError, match=message):
        trace(append_kv, **ROWS | {"k": KV, "v": KV} | change)


@pytest.mark.parametrize("page_table", [np.zeros(3, int), np.zeros((3, 2))])
def test_read_names_a_bad_table(page_table):
    with pytest.raises(ValueError, match="page_table has"):
        trace(read_kv, page_table=page_table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *BAD_ROWS,
        ({"q": Q[:, 0]}, r"needs q_lengths; for one token per row pass q\[:, None\]"),
        ({"q": Q[..., :4]}, "q has shape .*head_dim=8"),
        ({"q": Q[:, :, :3]}, "q_heads=3 is not a multiple of kv_heads=2"),
        ({"q": Q.astype(np.int8)}, "q has dtype int8"),
        ({"scale": np.inf}, "scale=inf"),
        ({"logits_soft_cap": 0}, "logits_soft_cap=0"),
        ({"sliding_window": 0}, "sliding_window=0"),
        ({"num_sink_tokens": -1}, "num_sink_tokens=-1"),
        ({"sink_logits": np.ones(2)}, "sink_logits has shape"),
        ({"alibi_slopes": np.ones(2)}, "alibi_slopes has shape"),
        ({"bias": np.ones(5)}, "bias has shape .*keys=32"),
        ({"bias": np.ones(32, bool)}, "bias has dtype bool"),
        ({"bias": np.ones((3, 1, 32))}, r"bias has shape \(3, 1, 32\), which begins with batch=3 .*bias\[:, None\]"),
        ({"q": Q[:, 0], "q_lengths": np.ones(3, int), "bias": np.ones((3, 32))}, r"read as \[q_len, keys\]"),
        ({"is_causal": "no"}, "is_causal='no' must be True or False"),
        ({"is_causal": 2}, "is_causal=2 must be True or False"),
        ({"tree_mask": np.ones((3, 1, 1), int)}, "unpack_tree_mask"),
        ({"tree_mask": np.ones((3, 2, 2), bool)}, "tree_mask has shape"),
        ({"implementation": "triton"}, "implementation='triton'"),
        ({"sliding_window": 4, "num_sink_tokens": 4}, "must be more than num_sink_tokens=4"),
        ({"sliding_window": 4, "is_causal": False}, "sliding_window=4 needs is_causal=True"),
        ({"tree_mask": np.ones((3, 1, 1), bool), "is_causal": False}, "tree_mask needs is_causal=True"),
        ({"dropped_pages": np.ones(3, int)}, "dropped_pages needs sliding_window"),
    ],
)
def test_attention_names_a_bad_argument(change, message):
    with pytest.raises(ValueError, match=message):
        trace(paged_attention, **ROWS | {"q": Q} | change)


@pytest.mark.parametrize(
    ("attended", "named"),
    [
        ({}, "sliding_window=None"),
        ({"sliding_window": 9, "num_sink_tokens": 2}, "sliding_window=9, num_sink_tokens=2"),
        ({"sliding_window": 8, "num_sink_tokens": 3}, "sliding_window=8, num_sink_tokens=3"),
        ({"sliding_window": 7}, "sliding_window=7"),  # the cache keeps only 6 recent tokens
    ],
)
def test_attention_may_not_reach_further_back_than_the_cache_keeps(attended, named):
    kept = {"sliding_window": 8, "num_sink_tokens": 2}
    with pytest.raises(ValueError, match=f"with {named} sees .* made with sliding_window=8, num_sink_tokens=2"):
        trace(paged_attention, kept, q=Q, **ROWS, **attended)


@pytest.mark.skipif(jax.default_backend() != "cpu" or jax.__version_info__ < (0, 12), reason="needs a CPU, in JAX 0.12")
def test_a_named_kernel_never_falls_back_to_xla(monkeypatch):
    monkeypatch.setattr(card, "capability", lambda: (9, 0))  # as if the process had a GPU that the call is not on
    cache = KVCache.create(**SIZES)
    assert paged_attention(Q, cache, **ROWS).shape == Q.shape
    with pytest.raises(ValueError, match="on CPU backend"):
        paged_attention(Q, cache, **ROWS, implementation="mosaic")


@pytest.mark.parametrize(
    ("create", "reason"),
    [({"dtype": jnp.float32}, "float32 cache"), ({"page_size": 7}, "page_size=7"), ({"head_dim": 12}, "head_dim=12")],
)
def test_the_kernel_says_what_it_cannot_read(create, reason):
    q = np.ones((3, 1, 4, (SIZES | create)["head_dim"]))
    with pytest.raises(NotImplementedError, match=f'({reason}|needs a Hopper GPU).*use "xla"'):
        trace(paged_attention, create, q=q, implementation="mosaic", **ROWS)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [(append_kv, ROWS | {"k": KV, "v": KV}), (paged_attention, ROWS | {"q": Q}), (read_kv, {"page_table": [[0]]})],
)
def test_a_list_of_caches_is_not_a_cache(function, arguments):
    with pytest.raises(TypeError, match="cache is a list"):
        trace(lambda cache: function(cache=[cache], **arguments))


@pytest.mark.parametrize("name", ["lse_a", "out_b", "lse_b"])
def test_merge_names_a_mismatched_shape(name):
    arguments = {"out_a": Q, "lse_a": Q[..., 0], "out_b": Q, "lse_b": Q[..., 0]}
    with pytest.raises(ValueError, match=f"{name} has shape"):
        merge_attention(**arguments | {name: arguments[name][:1]})
