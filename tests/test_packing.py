import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxattn import packing

token_layout = jax.jit(packing.token_layout, static_argnums=1)
pack, unpack, partition = (jax.jit(f, static_argnums=2) for f in (packing.pack, packing.unpack, packing.partition))
unpartition, last_tokens = map(jax.jit, (packing.unpartition, packing.last_tokens))
classes_from_hybrid_meta = jax.jit(packing.classes_from_hybrid_meta, static_argnums=1)

PADDED = np.arange(1, 13).reshape(3, 4)


def test_layout_skips_empty_rows_and_marks_padding():
    counts = np.array([2, 0, 3])
    assert packing.row_starts(counts).tolist() == [0, 2, 2]
    row, column, is_real = jax.device_get(token_layout(counts, (6,)))
    np.testing.assert_array_equal([row, column, is_real], [[0, 0, 2, 2, 2, 0], [0, 1, 0, 1, 2, 0], [1] * 5 + [0]])
    assert (row * 4 + column - np.arange(6))[is_real].tolist() == [0, 0, 6, 6, 6]  # FastDeploy's padding_offset
    np.testing.assert_array_equal(token_layout(counts, (3, 4)).is_real, np.arange(4) < counts[:, None])


@given(st.lists(st.integers(0, 4), min_size=3, max_size=3))
def test_pack_joins_rows_and_unpack_undoes_it(counts):
    counts = np.array(counts)
    is_real = np.arange(4) < counts[:, None]
    packed = pack(PADDED, counts, 12)
    np.testing.assert_array_equal(packed, np.pad(PADDED[is_real], (0, 12 - counts.sum())))
    np.testing.assert_array_equal(unpack(packed, counts, 4), PADDED * is_real)
    np.testing.assert_array_equal(last_tokens(packed, counts), PADDED[range(3), counts - 1] * (counts > 0))


def test_tokens_that_do_not_fit_become_zeros():
    counts = np.array([2, 0, 3])
    assert unpack(pack(PADDED, counts, 3), counts, 4).tolist() == [[1, 2, 0, 0], [0] * 4, [9, 0, 0, 0]]


def test_numpy_arrays_work_outside_jit():
    x, q_lengths = np.arange(3), np.array([2, 1])
    assert packing.unpack(x, q_lengths, 2).tolist() == [[0, 1], [2, 0]]
    assert packing.last_tokens(x, q_lengths).tolist() == [1, 2]


def test_a_count_beyond_its_row_takes_nothing_from_the_next():
    assert pack(PADDED, np.array([5, 0, 1]), 12).tolist() == [1, 2, 3, 4, 0, 9] + [0] * 6


def test_hybrid_meta_splits_prefill_from_decode():
    meta = np.array([[0, 0, 3, 0, 3], [1, 0, 2, 3, 5], [0, 3, 5, 5, 7]])
    x, classes = np.arange(1, 9), classes_from_hybrid_meta(meta, 8)
    prefill, decode, overflowed = partition(x, classes, (5, 2))
    assert (prefill.tolist(), decode.tolist(), bool(overflowed)) == ([1, 2, 3, 6, 7], [4, 5], False)
    assert unpartition(prefill, decode, classes).tolist() == [1, 2, 3, 4, 5, 6, 7, 0]


def test_the_first_matching_group_wins():
    assert classes_from_hybrid_meta(np.array([[1, 0, 2, 0, 2], [0, 0, 2, 1, 3]]), 4).tolist() == [1, 1, 0, -1]


def test_a_mask_gives_the_classes():
    is_image = np.array([0, 1, 2, 0, 1]) != 0
    text, image, _ = partition(np.arange(5), is_image, (2, 3))
    assert (text.tolist(), image.tolist()) == ([0, 3], [1, 2, 4])


@pytest.mark.parametrize("capacities", [None, (2, 4), (0, 6)])
@given(classes=st.lists(st.integers(-1, 2), min_size=6, max_size=6))
def test_partition_is_stable_and_reports_overflow(capacities, classes):
    x, classes = np.arange(1, 19).reshape(6, 3).astype(jnp.bfloat16), np.array(classes)
    *parts, overflowed = jax.device_get(partition(x, classes, capacities))
    is_kept = np.zeros(6, bool)
    for which, (part, capacity) in enumerate(zip(parts, capacities or (6, 6), strict=True)):
        members = np.flatnonzero(classes == which)[:capacity]
        np.testing.assert_array_equal(part, np.pad(x[members], ((0, capacity - len(members)), (0, 0))), strict=True)
        is_kept[members] = True
    assert overflowed == (is_kept.sum() < np.isin(classes, (0, 1)).sum())
    np.testing.assert_array_equal(unpartition(*parts, classes), x * is_kept[:, None])


def test_a_class_may_be_empty():
    x, classes = np.arange(3), np.ones(3, int)
    text, image, overflowed = partition(x, classes, (0, 3))
    assert (text.shape, bool(overflowed), unpartition(text, image, classes).tolist()) == ((0,), False, [0, 1, 2])


def test_zero_tokens_are_no_error():
    x, counts = np.zeros((0, 2)), np.zeros(3, int)
    classes = classes_from_hybrid_meta(np.zeros((0, 5), int), 0)
    first, second, overflowed = partition(x, classes, (2, 0))
    assert not overflowed
    assert unpartition(first, second, classes).shape == (0, 2)
    assert pack(PADDED, counts, 0).shape == (0,)
    assert pack(np.zeros((3, 0)), counts, 2).tolist() == [0, 0]
    np.testing.assert_array_equal(unpack(x, counts, 4), np.zeros((3, 4, 2)))
    np.testing.assert_array_equal(last_tokens(x, counts), np.zeros((3, 2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack(PADDED, np.array([1, 1]), 4), "q_lengths has shape"),
        (lambda: partition(np.ones(3), np.ones(4, int), None), "classes has shape"),
        (lambda: partition(np.ones(3), np.ones(3, int), (1, 1, 1)), "capacities="),
        (lambda: classes_from_hybrid_meta(np.ones((2, 4), int), 4), "hybrid_meta has shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
