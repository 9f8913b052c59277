import jax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxattn.rotary import DynamicNTK, Frequencies, LongRope, MRope, Rotary
from jaxattn.rotary.settings import channel_frequencies, channel_partners


def test_equal_settings_hash_alike():
    assert len({Rotary(head_dim=4, variant=Frequencies(values)) for values in ([1, 2], (1.0, 2.0), [1, 3])}) == 2


@pytest.mark.parametrize(
    ("pairing", "frequencies", "partners"),
    [
        ("half", [0, 1, 0.01, 1, 0.01, 0], [0, 3, 4, 1, 2, 5]),
        ("interleaved", [0, 1, 1, 0.01, 0.01, 0], [0, 2, 1, 4, 3, 5]),
    ],
)
def test_channels_know_their_frequency_and_partner(pairing, frequencies, partners):
    rotary = Rotary(head_dim=6, rotary_dim=4, offset=1, pairing=pairing)
    assert_allclose(channel_frequencies(rotary), frequencies, rtol=1e-6)
    assert_array_equal(channel_partners(rotary), partners)


def test_channel_frequencies_are_the_largest_at_any_length_even_while_tracing():
    rotary = Rotary(head_dim=4, variant=LongRope(short_factors=[1, 4], long_factors=[4, 2], trained_length=8))
    assert_allclose(jax.jit(channel_frequencies, static_argnums=0)(rotary), [1, 0.005, 1, 0.005], rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rotary_dim": 3}, "rotary_dim=3 must be even"),
        ({"rotary_dim": 6, "offset": 4}, "offset=4 plus rotary_dim=6"),
        ({"offset": -2}, "offset=-2"),
        ({"pairing": "neox"}, "pairing='neox'"),
        ({"base": 0}, "base=0"),
        ({"variant": "yarn"}, "variant='yarn'"),
        ({"variant": Frequencies([1.0])}, "values has 1 entries, but rotary_dim=8 needs 4"),
        ({"variant": DynamicNTK(factor=2, trained_length=8), "rotary_dim": 2}, "too narrow"),
        ({"mrope": MRope(time=1, height=1, width=1)}, "must add up to the 4 pairs"),
        ({"mrope": (2, 1, 1)}, r"mrope=\(2, 1, 1\) must be an MRope"),
        ({"query_scaling": 2.0}, "query_scaling=2.0 must be a function"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        Rotary(head_dim=8, **arguments)
