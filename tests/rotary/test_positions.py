import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxattn.rotary import collapse_vision_span, token_positions

COUNTS = np.array([2, 0, 3])


def test_packed_rows_restart_their_positions():
    assert_array_equal(token_positions(COUNTS, COUNTS, (5,)), [0, 1, 0, 1, 2])


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 4), st.integers(0, 9)), min_size=3, max_size=3))
def test_new_tokens_follow_the_counted_past(rows):
    past, new, prefix = np.array(rows).T
    expected = [np.arange(start, start + count) for start, count in zip(past, new, strict=True)]
    padded, packed = (
        token_positions(prefix + past + new, new, shape, uncounted_prefix=prefix) for shape in [(3, 4), (12,)]
    )
    assert_array_equal(padded, [np.pad(row, (0, 4 - len(row))) for row in expected])
    assert_array_equal(packed, np.pad(np.concatenate(expected), (0, 12 - new.sum())))


def test_an_override_is_final_and_may_be_zero():
    positions = token_positions(COUNTS + 10, COUNTS, (5,), uncounted_prefix=4, overrides=np.array([-1, 0, -1, 50, -1]))
    assert_array_equal(positions, [6, 0, 6, 50, 8])


def test_a_shape_with_other_rows_is_refused():
    with pytest.raises(ValueError, match=r"shape=\(2, 4\)"):
        token_positions(COUNTS, COUNTS, (2, 4))


def test_a_vision_span_takes_one_position():
    start, length = np.array([[2, -1, 2, 2], [3, 3, -1, 0]])[..., None]
    assert_array_equal(collapse_vision_span(np.arange(8), start, length), [[0, 1, 2, 3, 3, 3, 4, 5], *[range(8)] * 3])
