import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxattn.step import Relaxed, verify
from jaxattn.step.verification import Candidates, top_p_candidates

NODES = 7


@pytest.mark.parametrize(
    ("drafts", "samples", "emitted"),
    [
        ([4, 5, 6, 7], [5, 6, 9, 2], [5, 6, 9]),
        ([4, 5, 6, 7], [5, 6, 7, 2], [5, 6, 7, 2]),
        ([4, 5, 6, 7], [8, 6, 7, 2], [8]),
        ([4, 5, -1, -1], [5, 6, 7, 2], [5, 6]),
    ],
)
def test_a_chain_is_accepted_while_it_equals_the_samples(drafts, samples, emitted):
    path = jax.jit(verify)(np.array(drafts), np.array(samples)).tolist()
    assert [samples[node] for node in path if node >= 0] == emitted


@given(st.integers(0, 9999))
def test_a_tree_gives_its_longest_accepted_path(seed):
    rng = np.random.default_rng(seed)
    tokens, samples = rng.integers(2, size=(2, NODES))
    paths = [[0]]
    for node in range(1, NODES):
        paths.append([*paths[rng.integers(node)], node])
    mask = np.array([[node in path for node in range(NODES)] for path in paths])
    best = max((path for path in paths if (samples[path[:-1]] == tokens[path[1:]]).all()), key=len)
    assert jax.jit(verify)(tokens, samples, mask).tolist() == best + [-1] * (NODES - len(best))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[4, 5], [4, 5]], [[5, 1], [5, 1]]), r"tokens has shape \(2, 2\).*jax.vmap"),
        (([4, 5, 6], [5]), r"samples has shape \(1,\); it must be \[nodes=3\]"),
        (([4, 5], [5, 1], np.ones((1, 2, 2), bool)), r"tree_mask has shape \(1, 2, 2\)"),
    ],
)
def test_shapes_that_would_broadcast_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        verify(*arguments)


def test_each_position_may_have_its_own_top_p():
    find = jax.jit(top_p_candidates, static_argnums=2)
    assert find(np.float32([[0.1, 0.5, 0.3, 0.1]] * 2), np.float32([0.4, 0.95]), 3).length.tolist() == [1, 3]


@pytest.mark.parametrize(("top_p", "length"), [(0.7, 2), (0.5, 1), (0.0, 1), (0.95, 3)])
def test_candidates_are_all_kept_and_the_length_marks_the_top_p(top_p, length):
    found = jax.jit(top_p_candidates, static_argnums=2)(np.float32([0.1, 0.5, 0.3, 0.1]), top_p, 3)
    assert (found.tokens.tolist(), found.length) == ([1, 2, 0], length)
    np.testing.assert_array_equal(found.probabilities, np.float32([0.5, 0.3, 0.1]))


@pytest.mark.parametrize(
    ("drafts", "lengths", "lookahead", "accepted"),
    [
        ([5, 6, 7], [1, 1, 1], 2, 3),
        ([5, 6, 7], [1, 1, 1], None, 0),
        ([5, 6, 1], [1, 1, 1], 2, 0),
        ([5, 6, -1], [1, 1, 1], 2, 0),
        ([8, 0, 7], [1, 1, 1], 2, 1),
        ([5, 0, 1], [2, 2, 1], None, 2),
    ],
    ids=["second best", "no lookahead", "a later one fails", "too few follow", "past the end", "within top p"],
)
def test_relaxed_acceptance(drafts, lengths, lookahead, accepted):
    candidates = Candidates(np.array([[8, 5], [6, 0], [7, 1]]), np.full((3, 2), 0.4), np.array(lengths))
    assert jax.jit(Relaxed.accept)(Relaxed(lookahead=lookahead), np.array(drafts), candidates) == accepted


def test_a_banned_token_is_no_candidate():
    candidates = Candidates(np.array([[8, 5]]), np.float32([[1, 0]]), np.array([2]))
    assert jax.jit(Relaxed.accept)(Relaxed(lookahead=0), np.array([5]), candidates) == 0
