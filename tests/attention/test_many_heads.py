"""Many queries over a latent cache, which Hopper's decode takes 64 to a CTA."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import append_kv
from jaxattn.attention.kernels.decode.latent import LatentCTA
from tests import reference
from tests.problems import Problem, random_trees
from tests.slow import slow

SMALL = {"heads": (40, 1), "head_dim": 192, "value_dim": 128, "latent": True}
DEEPSEEK = {"heads": (128, 1), "head_dim": 576, "value_dim": 512, "latent": True}
INT8, BFLOAT16 = {"conditioned": True}, {"dtype": jnp.bfloat16}
WINDOW = {"sliding_window": 70, "num_sink_tokens": 2}
EITHER = [slow(SMALL | INT8, id="int8"), slow(SMALL | BFLOAT16, id="bfloat16")]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(SMALL | INT8, id="int8"),
        pytest.param(SMALL | BFLOAT16 | WINDOW | {"page_size": 32}, id="bfloat16, window"),
        slow(DEEPSEEK | INT8, id="DeepSeek"),
        slow(DEEPSEEK | BFLOAT16, id="DeepSeek, bfloat16"),
        slow(SMALL | {"page_size": 16, "q_dtype": jnp.float32, "logits_soft_cap": 5.0}, id="not conditioned"),
        slow(SMALL | INT8 | {"head_dim": 320, "value_dim": 256, "dtype": jnp.float8_e4m3fn}, id="256 + 64, fp8"),
        slow(SMALL | {"dtype": jnp.float16, "q_dtype": jnp.float16}, id="float16"),
    ],
)
def test_decode(mosaic, case):
    Problem.random([200, 0, 3], **case).check(mosaic)


@pytest.mark.parametrize("case", EITHER)
def test_whole_tiles_are_masked_for_padding_later_tokens_and_missing_pages(mosaic, case):
    problem = Problem.random([129, 130, 200], [4, 2, 4], q_len=4, **case | {"heads": (16, 1)})
    problem.page_table[2, 1] = -1
    problem.check(mosaic)


@pytest.mark.parametrize("case", EITHER)
def test_a_tree_of_drafts_with_every_option(mosaic, case):
    rng = np.random.default_rng(0)
    per_head = {name: rng.uniform(0, 0.2, 16).astype(np.float32) for name in ("sink_logits", "alibi_slopes")}
    options = {"tree_mask": random_trees(rng, 2, 6), "bias": rng.normal(size=(2, 16, 6, 192)), **per_head, **WINDOW}
    Problem.random([150, 9], [6, 2], q_len=6, **case | {"heads": (16, 1)}, **options).drop_pages().check(mosaic)


@pytest.mark.parametrize("case", EITHER)
def test_nan_reaches_only_its_own_query_and_those_that_see_it(mosaic, case):
    problem = Problem.random([9, 9], q_len=2, **case)
    want, is_spoiled = problem.expected()[0], np.zeros((2, 2, 40), bool)
    k = np.ones((2, 1, 1, 192), np.float32)
    k[0, 0, 0, 100] = problem.q[1, 0, 3, 100] = np.nan  # in the second warpgroup's channels
    is_spoiled[0, 1] = is_spoiled[1, 0, 3] = True
    problem.cache = append_kv(problem.cache, k, None, problem.page_table, problem.lengths, np.int32([1, 0]))
    out = problem.run(mosaic)[0].astype(float)
    assert np.isnan(out[is_spoiled]).all()
    assert reference.relative_error(out[~is_spoiled], want[~is_spoiled]) <= 4e-3  # as in `Problem.check`


@pytest.mark.parametrize("heads", [16, 40])
@pytest.mark.parametrize("case", EITHER)
def test_a_token_keeps_its_bits_in_a_block_of_any_width(mosaic, without_fma, monkeypatch, case, heads):
    # The interpreter multiplies with NumPy, whose BLAS sums in an order that depends on the row.
    monkeypatch.setattr(np, "matmul", functools.partial(np.einsum, "...ik,...kj->...ij", casting="unsafe"))
    drafts = Problem.random([514, 70], q_len=4, batch_invariant=True, **case | {"heads": (heads, 1)})
    alone = dataclasses.replace(drafts, q=drafts.q[:, :1], lengths=drafts.lengths - 3)
    for first, among_drafts in zip(alone.run(mosaic), drafts.run(mosaic), strict=True):
        np.testing.assert_array_equal(first, among_drafts[:, :1])


@pytest.mark.parametrize(("case", "suits"), [({}, True), ({"q_dtype": jnp.float32}, False), (INT8, False)])
def test_queries_are_never_rounded_to_bfloat16(case, suits):
    problem = Problem.random([1], **SMALL, **BFLOAT16, **case)
    assert LatentCTA.suits(problem.cache.format, 64, problem.q.dtype) == suits


@pytest.mark.gpu
@pytest.mark.parametrize("case", [INT8, BFLOAT16], ids=["int8", "bfloat16"])
def test_long_rows_on_every_multiprocessor(case):
    Problem.random([20_000, 1, 0, 2000], **DEEPSEEK, **case).check("mosaic")
