import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from jaxattn.attention import paged_attention
from jaxattn.batch import Batch
from jaxattn.cache import KVCache, append_kv, read_kv
from jaxattn.device import card
from jaxattn.nn import AttentionOptions, DecoderAttention
from jaxattn.rotary import DynamicNTK, LogN, MRope, Rotary, Yarn

FEATURES, Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, LONGEST = 24, 4, 2, 8, 4, 12
TABLE = np.array([[4, 0, 7], [2, 8, 5], [1, 6, 3]], np.int32)
PLAIN = Rotary(head_dim=HEAD_DIM, base=100)
SETTINGS = {
    "plain": {"rotary": PLAIN},
    "weights": {
        "rotary": dataclasses.replace(PLAIN, variant=Yarn(factor=4, trained_length=8), softmax_scale_factor=1.3),
        "use_qkv_bias": True,
        "use_out_bias": True,
        "use_qk_norm": True,
        "use_sink_logits": True,
        "norm_epsilon": 0.1,
    },
    "options": {
        "options": AttentionOptions(
            scale=0.6,
            sliding_window=5,
            num_sink_tokens=2,
            logits_soft_cap=2.0,
            alibi_slopes=np.array([0.5, 0.2, 0.1, 0]),
        )
    },
    "dynamic": {
        "rotary": dataclasses.replace(
            PLAIN, variant=DynamicNTK(factor=2, trained_length=4), query_scaling=LogN(trained_length=4)
        )
    },
}
# Float32 rounding, on outputs of about 1.
ATOL = 2e-5


def make_layer(sizes=(FEATURES, Q_HEADS, KV_HEADS, HEAD_DIM), seed=0, **settings):
    """A layer in which every parameter is random, since the initialisers leave biases at 0 and gains at 1."""
    rng = np.random.default_rng(seed)
    layer = nnx.eval_shape(lambda: DecoderAttention(*sizes, **settings, rngs=nnx.Rngs(0)))

    def draw(path, shape):
        deviation = sizes[0] ** -0.5 if "kernel" in jax.tree_util.keystr(path) else 1
        return rng.normal(0, deviation, shape.shape).astype(shape.dtype)

    return jax.device_put(jax.tree.map_with_path(draw, layer))


def make_cache(layer):
    return layer.init_cache(pages=9, page_size=PAGE_SIZE, dtype=jnp.float32)


def random_tokens(*shape, features=FEATURES):
    return np.random.default_rng(1).normal(size=(*shape, features)).astype(np.float32)


def reference(layer, x, positions=None, bias=0):
    """One whole sequence in float64. `positions` is [tokens], or [tokens, pairs] for M-RoPE."""
    weights = {
        ".".join(path): np.asarray(value[...], np.float64) for path, value in nnx.to_flat_state(nnx.state(layer))
    }
    options, rotary, index = layer.options, layer.rotary, np.arange(len(x))
    fused = np.tensordot(np.asarray(x, np.float64), weights["qkv.kernel"], 1) + weights.get("qkv.bias", 0)
    q = fused[:, :, :-2].reshape(len(x), layer.q_heads, -1)
    k, v = (np.repeat(fused[:, :, slot], layer.q_heads // layer.kv_heads, axis=1) for slot in (-2, -1))
    if "q_norm.scale" in weights:
        q = q / np.sqrt((q**2).mean(-1, keepdims=True) + layer.q_norm.epsilon) * weights["q_norm.scale"]
        k = k / np.sqrt((k**2).mean(-1, keepdims=True) + layer.k_norm.epsilon) * weights["k_norm.scale"]
    scale = options.scale or layer.head_dim**-0.5
    if rotary is not None:
        positions = (index if positions is None else positions).reshape(len(x), 1, -1)
        frequencies = np.asarray(frequencies_of(rotary, len(x)), np.float64)
        turn = rotary.variant.amplitude(1) * np.exp(1j * positions * frequencies)
        q, k = ((h[..., : len(frequencies)] + 1j * h[..., len(frequencies) :]) * turn for h in (q, k))
        if rotary.query_scaling is not None:
            q = q * np.maximum(1, np.log(positions + 1) / np.log(rotary.query_scaling.trained_length))
        scale *= rotary.softmax_scale_factor

    logits = scale * np.einsum("qhd,khd->hqk", q, k.conj()).real
    if options.logits_soft_cap:
        logits = options.logits_soft_cap * np.tanh(logits / options.logits_soft_cap)
    distance = index[:, None] - index
    logits += bias - np.reshape(options.alibi_slopes or 0, (-1, 1, 1)) * distance
    is_recent = distance < (options.sliding_window or np.inf) - options.num_sink_tokens
    shares = np.exp(logits) * ((distance >= 0) & (is_recent | (index < options.num_sink_tokens)))
    shares /= shares.sum(-1, keepdims=True) + np.exp(weights.get("sink_logits", -np.inf)).reshape(-1, 1, 1)
    return np.einsum("hqk,khd,hdf->qf", shares, v, weights["out.kernel"], optimize=True) + weights.get("out.bias", 0)


frequencies_of = jax.jit(Rotary.frequencies, static_argnums=0)
call = jax.jit(DecoderAttention.__call__)


@jax.jit(donate_argnames="cache")
def extend(layer, x, cache, batch, **keywords):
    return layer.extend(x, cache, batch, implementation="xla", **keywords)


def pad(rows, is_packed):
    """Ragged rows as one array, with NaN for padding."""
    x = np.full((len(rows), LONGEST, FEATURES), np.nan, np.float32)
    for slot, row in zip(x, rows, strict=True):
        slot[: len(row)] = row
    if is_packed:
        return x.reshape(-1, FEATURES)[np.argsort(np.isnan(x[..., 0]).ravel(), kind="stable")]
    return x


def unpad(y, counts):
    y = np.asarray(y)
    if y.ndim == 2:
        return np.split(y, np.cumsum(counts))[:-1]
    return [row[:count] for row, count in zip(y, counts, strict=True)]


@pytest.mark.parametrize(
    ("name", "is_packed"),
    [("plain", False), ("weights", True), ("options", False), ("options", True), ("dynamic", True)],
)
@given(st.lists(st.lists(st.integers(0, LONGEST), min_size=2, max_size=2).map(sorted), min_size=3, max_size=3))
def test_whole_sequences_and_any_two_chunks_match_the_reference(name, is_packed, ends):
    layer, rows = make_layer(**SETTINGS[name]), random_tokens(3, LONGEST)
    cuts, lengths = np.array(ends, np.int32).T
    expected = [reference(layer, row[:n]) if n else row[:0] for row, n in zip(rows, lengths, strict=True)]

    y = call(layer, rows, seq_len=lengths)
    chex.assert_trees_all_close(unpad(y, lengths), expected, atol=ATOL)

    cache = make_cache(layer)
    for starts, stops in ((0 * cuts, cuts), (cuts, lengths)):
        spans = list(map(slice, starts, stops))
        x = pad([row[span] for row, span in zip(rows, spans, strict=True)], is_packed)
        y, cache = extend(layer, x, cache, Batch(TABLE, stops, stops - starts), seq_len=lengths)
        wanted = [row[span] for row, span in zip(expected, spans, strict=True)]
        chex.assert_trees_all_close(unpad(y, stops - starts), wanted, atol=ATOL)


def test_each_row_takes_its_frequencies_from_its_own_length():
    layer, x, lengths = make_layer(**SETTINGS["dynamic"]), random_tokens(3, LONGEST), np.array([3, 12, 7], np.int32)
    y, _ = extend(layer, x, make_cache(layer), Batch(TABLE, lengths, lengths))
    expected = [reference(layer, row[:n]) for row, n in zip(x, lengths, strict=True)]
    chex.assert_trees_all_close(unpad(y, lengths), expected, atol=ATOL)


def test_a_bias_and_positions_keep_packed_documents_apart():
    layer, x = make_layer(rotary=PLAIN), random_tokens(5)
    document, positions = np.array([0, 0, 1, 1, 1]), np.array([0, 1, 0, 1, 2])
    y = call(layer, x, positions=positions, bias=np.where(document[:, None] == document, 0, -np.inf))
    np.testing.assert_allclose(y, [*reference(layer, x[:2]), *reference(layer, x[2:])], atol=ATOL)


def test_mrope_positions_and_a_bias_reach_both_passes():
    layer = make_layer(rotary=dataclasses.replace(PLAIN, mrope=MRope(time=2, height=1, width=1)))
    rng, x = np.random.default_rng(2), random_tokens(3, LONGEST)
    positions = rng.integers(30, size=(3, 3, LONGEST), dtype=np.int32)
    bias = rng.normal(size=(3, Q_HEADS, LONGEST, LONGEST)).astype(np.float32)
    expected = [reference(layer, x[row], positions[[0, 0, 1, 2], row].T, bias=bias[row]) for row in range(3)]

    batch = Batch(TABLE, np.full(3, LONGEST, np.int32), positions=positions)
    np.testing.assert_allclose(call(layer, x, positions=positions, bias=bias), expected, atol=ATOL)
    np.testing.assert_allclose(extend(layer, x, make_cache(layer), batch, bias=bias)[0], expected, atol=ATOL)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_tree_node_is_its_path_from_the_root(is_packed):
    layer, x, past = make_layer(rotary=PLAIN), random_tokens(3, LONGEST), np.array([5, 0, 8], np.int32)
    _, cache = extend(layer, x, make_cache(layer), Batch(TABLE, past, past), seq_len=past)
    paths = [[0], [0, 1], [0, 2], [0, 1, 3]]
    tree_mask = np.array([[[node in path for node in range(4)] for path in paths]] * 3)
    tree_mask[1, :, 3] = True  # Padding, which must not count towards a node's depth.
    nodes, counts = x[:, -4:], np.array([4, 3, 4], np.int32)
    new = np.concatenate(unpad(nodes, counts)) if is_packed else nodes
    y, _ = extend(layer, new, cache, Batch(TABLE, past + counts, counts, tree_mask=tree_mask))
    for row, outputs in enumerate(unpad(y, counts)):
        expected = [reference(layer, np.concatenate([x[row, : past[row]], nodes[row, path]]))[-1] for path in paths]
        np.testing.assert_allclose(outputs, expected[: counts[row]], atol=ATOL)


def test_rows_on_one_prompts_pages_may_share_its_reading():
    layer, x = make_layer(rotary=PLAIN), random_tokens(2, 9)
    x[1, :8], table = x[0, :8], np.int32([[4, 0, 7], [4, 0, 5]])
    _, cache = layer.extend(x[:1, :8], make_cache(layer), Batch(table[:1], np.int32([8])), implementation="xla")
    batch = Batch(table, np.int32([9, 9]), share_prefix=True)
    y, _ = layer.extend(x[:, 8:], cache, batch, implementation="xla")
    np.testing.assert_allclose(y, [reference(layer, row)[8:] for row in x], atol=ATOL)
    with pytest.raises(ValueError, match="share_prefix=True cannot be combined with batch_invariant"):
        layer.extend(x[:, 8:], cache, batch, batch_invariant=True, implementation="xla")


def test_a_window_decodes_for_ever_in_two_pages():
    layer, x = make_layer(rotary=PLAIN, options=AttentionOptions(sliding_window=5)), random_tokens(1, 30)
    cache, outputs = make_cache(layer), []
    for length in range(1, 31):
        dropped = max(length - 5, 0) // PAGE_SIZE
        table = np.array([[dropped, dropped + 1]], np.int32) % 2
        batch = Batch(table, np.array([length], np.int32), dropped_pages=np.array([dropped], np.int32))
        y, cache = extend(layer, x[:, length - 1 : length], cache, batch)
        outputs.append(np.asarray(y)[0, 0])
    np.testing.assert_allclose(outputs, reference(layer, x[0]), atol=ATOL)


def test_projections_compose_into_cross_attention():
    layer, x = make_layer(), random_tokens(1, 7)
    table, lengths = TABLE[:1], np.array([7], np.int32)

    @jax.jit
    def attend_to_all(layer, x):
        q, k, v = layer.project(x, jnp.arange(7))
        cache = append_kv(make_cache(layer), k, v, table, lengths)
        return layer.out(paged_attention(q, cache, table, lengths, is_causal=False, implementation="xla"))

    # With no positions, a token that comes last sees what it would see anywhere with no mask.
    expected = [reference(layer, np.roll(x[0], -1 - token, axis=0))[-1] for token in range(7)]
    np.testing.assert_allclose(attend_to_all(layer, x)[0], expected, atol=ATOL)
    unmasked = make_layer(options=AttentionOptions(is_causal=False))
    np.testing.assert_allclose(call(unmasked, x[0]), expected, atol=ATOL)


def test_every_parameters_gradient_is_the_references():
    layer, x = make_layer(**SETTINGS["weights"] | SETTINGS["options"]), random_tokens(1, 9)
    cotangent = random_tokens(9)[::-1]
    gradients = jax.tree.leaves(jax.jit(jax.grad(lambda layer: (layer(x)[0] * cotangent).sum()))(layer))
    weights, structure = jax.tree.flatten(jax.tree.map(lambda weight: np.asarray(weight, np.float64), layer))
    rng = np.random.default_rng(3)
    for index, gradient in enumerate(gradients):
        step = 1e-6 * rng.normal(size=gradient.shape)
        moved = [[*weights[:index], weights[index] + sign * step, *weights[index + 1 :]] for sign in (1, -1)]
        above, below = ((reference(structure.unflatten(each), x[0]) * cotangent).sum() for each in moved)
        np.testing.assert_allclose((np.asarray(gradient) * step).sum(), (above - below) / 2, rtol=1e-3)


def test_parameter_names_and_shapes_stay_as_checkpoints_have_them():
    state = nnx.to_flat_state(nnx.state(make_layer(**SETTINGS["weights"] | SETTINGS["options"])))
    assert {".".join(path): weight.shape for path, weight in state} == {
        "qkv.kernel": (24, 2, 4, 8),
        "qkv.bias": (2, 4, 8),
        "q_norm.scale": (8,),
        "k_norm.scale": (8,),
        "sink_logits": (4,),
        "out.kernel": (4, 8, 24),
        "out.bias": (24,),
    }


def test_new_weights_and_lengths_do_not_retrace():
    x, lengths = random_tokens(3, LONGEST), np.array([3, 12, 7], np.int32)
    first, second = (make_layer(seed=seed, **SETTINGS["options"]) for seed in (0, 1))
    _, cache = extend(first, x, make_cache(first), Batch(TABLE, lengths, lengths), seq_len=lengths)
    with jax.no_tracing(True):
        y, _ = extend(second, x, cache, Batch(TABLE, lengths - 1, lengths - 1), seq_len=lengths)
    np.testing.assert_allclose(np.asarray(y)[1, :11], reference(second, x[1, :11]), atol=ATOL)


def test_linen_wraps_the_layer_and_its_cache():
    wrapped = nnx.bridge.ToLinen(
        DecoderAttention, args=(FEATURES, Q_HEADS, KV_HEADS, HEAD_DIM), kwargs={"rotary": PLAIN}
    )
    x, batch = random_tokens(3, LONGEST), Batch(TABLE, np.full(3, LONGEST, np.int32))
    variables = jax.jit(wrapped.init)(jax.random.key(0), x)

    @jax.jit
    def both_passes(variables):
        cache = wrapped.apply(variables, pages=9, page_size=PAGE_SIZE, dtype=jnp.float32, nnx_method="init_cache")
        extended, _ = wrapped.apply(variables, x, cache, batch, implementation="xla", nnx_method="extend")
        return wrapped.apply(variables, x), extended

    layer = make_layer(rotary=PLAIN)
    nnx.update(layer, variables["params"])
    for y in both_passes(variables):
        np.testing.assert_allclose(y, [reference(layer, row) for row in x], atol=ATOL)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_huge_key_bias_costs_the_int8_cache_nothing(dtype):
    """Qwen2's keys have biases of several hundred, which use up the range of plain int8."""
    layer = make_layer((512, 1, 1, 128), rotary=Rotary(head_dim=128, base=1e6), use_qkv_bias=True, param_dtype=dtype)
    x, batch = random_tokens(1, 256, features=512).astype(dtype), Batch(np.arange(4)[None], np.array([256]))
    implementation = "xla" if dtype == jnp.float32 else None
    prefill = jax.jit(lambda layer, cache: layer.extend(x, cache, batch, implementation=implementation)[0])

    def error(key_bias, make_cache):
        bias = np.zeros((1, 3, 128), dtype)
        bias[0, 1, 60] = key_bias
        layer.qkv.bias.set_value(jnp.asarray(bias))
        y, expected = np.asarray(prefill(layer, make_cache()), np.float64)[0], reference(layer, x[0])
        return np.linalg.norm(y - expected) / np.linalg.norm(expected)

    unbiased, biased = (error(key_bias, lambda: layer.init_cache(pages=4)) for key_bias in (0, 400))
    # Rounding to int8 leaves 0.7% in the keys and as much in the values; bfloat16 adds 0.2% at each of a few steps.
    assert unbiased < 0.012
    assert biased < 1.1 * unbiased
    assert error(400, lambda: KVCache.create(pages=4, kv_heads=1, head_dim=128)) > 0.3


def int8_error(layer, x, cache):
    y, _ = extend(layer, x[None], cache, Batch(np.zeros((1, 1), np.int32), np.array([len(x)])))
    return np.linalg.norm(np.asarray(y)[0] - reference(layer, x)) / np.linalg.norm(reference(layer, x))


def test_conditioning_follows_the_gains_of_the_query_and_key_norms():
    layer, x = make_layer((256, 2, 1, 64), use_qk_norm=True), random_tokens(64, features=256)
    uneven = np.where(np.arange(64) < 4, 40, 1).astype(np.float32)
    layer.k_norm.scale.set_value(jnp.asarray(uneven))
    layer.q_norm.scale.set_value(jnp.asarray(1 / uneven))
    assert int8_error(layer, x, layer.init_cache(pages=1)) < 0.012
    assert int8_error(layer, x, KVCache.create(pages=1, kv_heads=1, head_dim=64)) > 0.03


@pytest.mark.parametrize(("gain", "bias"), [(1e4, 0), (1, 1e4)])
def test_conditioning_follows_the_input_norm(gain, bias):
    """One feature is huge. It alone feeds one key channel, through a weight that makes the channel look small."""
    layer, is_huge = make_layer((256, 2, 1, 64)), np.arange(256) == 0
    kernel = np.array(layer.qkv.kernel[...])
    kernel[:, 0, :2, 0] /= 30
    kernel[0], kernel[:, 0, 2, 0] = 0, 0
    kernel[0, 0, 2, 0] = 0.01
    layer.qkv.kernel.set_value(jnp.asarray(kernel))
    gains, biases = np.where(is_huge, gain, 1).astype(np.float32), np.where(is_huge, bias, 0).astype(np.float32)
    x = random_tokens(64, features=256) * gains + biases
    assert int8_error(layer, x, layer.init_cache(pages=1, input_gain=gains, input_bias=biases)) < 0.012
    assert int8_error(layer, x, layer.init_cache(pages=1)) > 0.03


def decode_once(layers, x, caches, batch):
    extended = []
    for layer, cache in zip(layers, caches, strict=True):
        x, cache = layer.extend(x, cache, batch)
        extended.append(cache)
    return x, extended


def decode_in_a_scan(layers, x, caches, batch):
    def step(carry, later):
        return decode_once(layers, *carry, dataclasses.replace(batch, lengths=batch.lengths + later)), None

    return jax.lax.scan(step, (x, caches), jnp.arange(3))[0]


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16])
@pytest.mark.parametrize("decode", [decode_once, decode_in_a_scan])
def test_decoding_never_copies_the_pool(decode, dtype):
    layers = [make_layer((128, 4, 2, 64), rotary=Rotary(head_dim=64), param_dtype=jnp.bfloat16)] * 2
    x, batch = random_tokens(3, 1, features=128).astype(jnp.bfloat16), Batch(TABLE, np.full(3, 16, np.int32))
    temporary_bytes = []
    for pages in (64, 16384):
        caches = jax.eval_shape(lambda: [layer.init_cache(pages=pages, dtype=dtype) for layer in layers])  # noqa: B023
        memory = jax.jit(decode, donate_argnames="caches").lower(layers, x, caches, batch).compile().memory_analysis()
        assert memory.alias_size_in_bytes >= sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(caches))
        temporary_bytes.append(memory.temp_size_in_bytes)
    # The larger pool takes 256 MiB or more in each layer.
    assert temporary_bytes[1] < temporary_bytes[0] + 2**20


def test_decoding_in_a_scan_matches_the_reference():
    layer, x = make_layer(**SETTINGS["weights"]), random_tokens(3, LONGEST)

    def step(cache, token):
        batch = Batch(TABLE, jnp.full(3, token + 1))
        y, cache = layer.extend(jnp.asarray(x)[:, token, None], cache, batch, implementation="xla")
        return cache, y[:, 0]

    _, y = jax.lax.scan(step, make_cache(layer), np.arange(LONGEST))
    np.testing.assert_allclose(np.swapaxes(np.asarray(y), 0, 1), [reference(layer, row) for row in x], atol=ATOL)


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        ((24, 3, 2, 8), {}, "q_heads=3 is not a multiple of kv_heads=2"),
        ((24, 4, 0, 8), {}, "kv_heads=0 must be"),
        ((24, 4, 2, 16), {"rotary": PLAIN}, "rotary.head_dim=8 must be the layer's head_dim=16"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(sizes, settings, message):
    with pytest.raises(ValueError, match=message):
        make_layer(sizes, **settings)


@pytest.mark.parametrize(
    ("x", "changes", "keywords", "message"),
    [
        (random_tokens(3, 1, features=5), {}, {}, r"x is float32 \(3, 1, 5\); it must be .*features=24"),
        (np.zeros((3, 1, FEATURES), np.int32), {}, {}, "x is int32"),
        (random_tokens(3), {}, {}, r"needs q_lengths; for one token per row pass x\[:, None\]"),
        (random_tokens(2, 1), {}, {}, r"page_table has shape \(3, 3\); it must be \[batch=2"),
        (random_tokens(3, 1), {"lengths": np.ones(2, np.int32)}, {}, r"lengths has shape \(2,\)"),
        (random_tokens(3, 2), {"tree_mask": np.ones((2, 2), bool)}, {}, "tree_mask has shape"),
        (random_tokens(3, 1), {"positions": np.ones(3, np.int32)}, {}, "positions"),
        (random_tokens(3, 1), {}, {"seq_len": np.ones(2, np.int32)}, "seq_len has shape"),
    ],
)
def test_wrong_arguments_are_named(x, changes, keywords, message):
    layer = make_layer(rotary=PLAIN)
    batch = dataclasses.replace(Batch(TABLE, np.ones(3, np.int32)), **changes)
    with pytest.raises(ValueError, match=message):
        extend(layer, x, make_cache(layer), batch, **keywords)


def test_extend_passes_on_the_callers_scales():
    layer = DecoderAttention(16, 2, 1, 64, rngs=nnx.Rngs(0))
    cache, table = KVCache.create(pages=1, kv_heads=1, head_dim=64), np.zeros((1, 1), np.int32)
    extend = jax.jit(lambda layer, *arguments: layer.extend(*arguments, k_scale=0.25, v_scale=0.5)[1])
    cache = extend(layer, np.ones((1, 1, 16), np.float32), cache, Batch(table, np.ones(1, np.int32)))
    for stored, step in zip(read_kv(cache, table), (0.25, 0.5), strict=True):
        assert np.any(stored)
        assert not np.any(np.asarray(stored) % step)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sliding_window": -5}, "sliding_window=-5"),
        ({"sliding_window": 4, "is_causal": False}, "needs is_causal=True"),
        ({"logits_soft_cap": -1}, "logits_soft_cap=-1"),
        ({"scale": np.nan}, "scale=nan"),
        ({"alibi_slopes": [0.5, np.nan]}, "alibi_slopes="),
    ],
)
def test_bad_options_are_refused_when_they_are_made(options, message):
    with pytest.raises(ValueError, match=message):
        AttentionOptions(**options)


def test_a_layer_takes_a_cache_only_if_it_keeps_the_layers_window():
    narrow, wide = (make_layer(options=AttentionOptions(sliding_window=window)) for window in (4, 40))
    x, batch = random_tokens(3, LONGEST), Batch(TABLE, np.full(3, LONGEST, np.int32))
    np.testing.assert_allclose(extend(narrow, x, make_cache(wide), batch)[0][0], reference(narrow, x[0]), atol=ATOL)
    with pytest.raises(ValueError, match=r"with sliding_window=40 sees .* made with sliding_window=4 does not keep"):
        extend(wide, x, make_cache(narrow), batch)


def test_a_bias_for_each_row_is_not_taken_for_one_for_each_head():
    layer, x = make_layer(), random_tokens(Q_HEADS, 5)
    bias = random_tokens(Q_HEADS, 5, features=5)
    with pytest.raises(ValueError, match=r"bias has shape \(4, 5, 5\), .*batch=4 .*\[q_heads, q_len, keys\]"):
        call(layer, x, bias=bias)
    np.testing.assert_allclose(call(layer, x, bias=bias[:, None])[2], reference(layer, x[2], bias=bias[2]), atol=ATOL)
    np.testing.assert_allclose(call(layer, x[:3], bias=bias)[2], reference(layer, x[2], bias=bias), atol=ATOL)


@pytest.mark.parametrize("q_len", [1, 40])
def test_a_token_with_no_page_gives_nan(implementation, monkeypatch, q_len):
    """Row 1 lacks its last token's page. Row 2 has no page at all, so its tokens see nothing. Row 3 is idle."""
    monkeypatch.setattr(card, "multiprocessors", lambda: 1)  # so that the prefill kernel takes the long rows
    layer, x = make_layer((FEATURES, 1, 1, 64)), random_tokens(4, q_len)
    batch = Batch(np.int32([[0, 1], [2, -1], [-1, -1], [-1, -1]]), np.int32([65, 65, 65, 0]))
    y, cache = layer.extend(x, layer.init_cache(pages=3), batch, implementation=implementation)
    expected = np.zeros(y.shape, bool)
    expected[1, -1] = expected[2] = True
    np.testing.assert_array_equal(np.isnan(y), expected)
    assert cache.overflowed


@pytest.mark.parametrize("kind", [nnx.RMSNorm, nnx.LayerNorm])
def test_the_keys_go_through_the_norm_that_the_layer_holds(kind):
    layer, x = DecoderAttention(8, 2, 1, 4, use_qk_norm=True, rngs=nnx.Rngs(0)), random_tokens(3, features=8)
    layer.k_norm = kind(4, epsilon=0.5, rngs=nnx.Rngs(0))
    with jax.numpy_rank_promotion("allow"):
        chex.assert_trees_all_close(layer.project(x, 0)[1], layer.k_norm(layer.qkv(x)[..., -2, :]), atol=1e-6)
