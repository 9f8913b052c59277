"""A token that is not finite gives NaN to exactly the queries that see it."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import append_kv
from tests import reference
from tests.problems import Problem

SIBLINGS = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], bool)
BAD_TOKENS = [(1, np.nan), (1, np.inf), (np.nan, 1), (-np.inf, 1)]  # a key and a value, for each row


def check(implementation, token, sees_it, **options):
    """Spoils new token number `token` of each row."""
    rows, q_len = len(BAD_TOKENS), len(sees_it)
    problem = Problem.random([q_len + 5] * rows, q_len=q_len, heads=(1, 1), **options)
    want, _ = problem.expected()
    k, v = np.ones((2, rows, 1, 1, 64), np.float32)
    k[:, 0, 0, 7], v[:, 0, 0, 7] = np.transpose(BAD_TOKENS)
    problem.cache = append_kv(problem.cache, k, v, problem.page_table, [5 + token + 1] * rows)
    out, sees_it = problem.run(implementation)[0].astype(float), np.array(sees_it, bool)
    assert np.isnan(out[:, sees_it]).all()
    assert reference.relative_error(out[:, ~sees_it], want[:, ~sees_it]) <= 4e-3  # as in `Problem.check`


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn, jnp.bfloat16])
def test_earlier_tokens_and_those_past_the_window_are_spared(implementation, dtype):
    check(implementation, 1, [0, 1, 1, 0], dtype=dtype, sliding_window=2)


def test_a_trees_siblings_are_spared_under_a_soft_cap(implementation):
    trees = np.array([SIBLINGS] * len(BAD_TOKENS))
    check(implementation, 1, [0, 1, 0, 0], tree_mask=trees, logits_soft_cap=2.0, conditioned=True)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_a_bias_hides_it_too(dtype):
    bias = np.where(np.arange(3)[:, None] == 1, -np.inf, np.zeros(64))
    check("xla", 0, [1, 0, 1], dtype=dtype, bias=bias)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16])
def test_the_start_of_a_prompt_is_spared(prefill, dtype):
    check(prefill, 30, np.arange(37) >= 30, dtype=dtype)
