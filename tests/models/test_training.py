"""`logprobs`, weights that are wider than the computation, and the copy of them that decodes."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, struct

from jaxattn import Batch, Rotary
from jaxattn.models import Config, Decoder, load, logprobs
from jaxattn.models.precision import decoding_copy
from jaxattn.nn import DecoderAttention
from tests.attention.test_cards import as_if_on
from tests.models.checkpoints import LLAMA, random_tensors, reference_logits, write_checkpoint

SIZES = {"features": 16, "mlp_features": 16, "layers": 1, "q_heads": 2, "kv_heads": 1, "head_dim": 8}
CONFIG = Config(vocab_size=300, **SIZES, rotary=Rotary(head_dim=8), use_qkv_bias=True)
MIXED = {"dtype": jnp.bfloat16, "param_dtype": jnp.float32}
CACHE = {"page_size": 4, "cache_dtype": jnp.int8}


@pytest.fixture(autouse=True)
def three_blocks(monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_PER_BLOCK", 1)


@pytest.fixture(scope="module")
def mixed():
    return Decoder(CONFIG, **MIXED, rngs=nnx.Rngs(0))


def from_logits(model, tokens):
    return jnp.take_along_axis(jax.nn.log_softmax(model(tokens))[:-1], tokens[1:, None], axis=1)


def test_each_segment_has_the_references_logprobs_and_padding_has_none(tmp_path):
    config = LLAMA | {"vocab_size": 300, "num_hidden_layers": 1}
    tensors = random_tensors(config)
    model = load(write_checkpoint(tmp_path, config, tensors), jnp.float32)
    tokens = np.int32([[5, 299, 128, 127, 0, 256], [-100, 7, 999, 8, 9, 1], [-1] * 6])
    ids = np.int32([[0, 0, 1, 0, 2, 1], [-1, 3, -1, 3, 3, 4], [-1] * 6])
    expected = np.zeros(tokens.shape)
    for row, columns in (0, [0, 1, 3]), (0, [2, 5]), (1, [1, 3, 4]):
        text = tokens[row, columns]
        logits = reference_logits(config, tensors, text, [None])[:-1]
        expected[row, columns[1:]] = logits[range(len(logits)), text[1:]] - np.log(np.exp(logits).sum(axis=1))
    run = jax.jit(Decoder.logprobs)
    np.testing.assert_allclose(run(model, tokens, ids), expected, atol=2e-5)  # float32 rounding
    tokens[0, 5] = 300
    assert np.argwhere(np.isnan(run(model, tokens, ids))).tolist() == [[0, 5]]


@pytest.mark.parametrize(("dtype", "atol"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02)])  # roundings of each type
def test_the_gradient_is_that_of_the_whole_logits(dtype, atol):
    config = dataclasses.replace(CONFIG, tie_embeddings=True)
    model, tokens = Decoder(config, dtype=dtype, param_dtype=jnp.float32, rngs=nnx.Rngs(0)), jnp.int32([5, 299, 5, 130])
    got, want = (
        jax.jit(jax.value_and_grad(lambda model, of=of: of(model, tokens).sum()))(model)
        for of in (Decoder.logprobs, from_logits)
    )
    assert {x.dtype.name for x in jax.tree.leaves(got)} == {"float32"}
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(x, y, atol=atol * np.abs(y).max())


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0)])
def test_empty_tokens_are_refused_by_name(mixed, shape):
    with pytest.raises(ValueError, match=r"tokens has shape .* not empty"):
        mixed.logprobs(np.zeros(shape, np.int32))


@pytest.mark.parametrize(("card", "is_asked"), [("T4", False), ("A100", True)])
def test_only_cards_that_have_bfloat16_products_are_asked_for_them(mixed, card, is_asked):
    with as_if_on(card):
        program = jax.make_jaxpr(lambda model: model.logprobs(np.int32([1, 2]), implementation="xla"))(mixed)
    assert ("BF16_BF16_F32" in str(program)) == is_asked


def test_the_gradient_over_16k_tokens_and_150k_words_takes_under_2_gb(monkeypatch):
    monkeypatch.undo()
    config = dataclasses.replace(CONFIG, vocab_size=151_936)
    model = nnx.eval_shape(lambda: Decoder(config, **MIXED, rngs=nnx.Rngs(0)))
    gradient = jax.jit(jax.grad(lambda model, tokens: model.logprobs(tokens).sum()))
    memory = gradient.lower(model, jax.ShapeDtypeStruct((4, 4096), jnp.int32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2e9


@pytest.mark.gpu
def test_packed_documents_train_on_the_kernels_by_default():
    config = Config(vocab_size=300, **SIZES | {"head_dim": 64}, rotary=Rotary(head_dim=64))
    model, tokens = Decoder(config, **MIXED, rngs=nnx.Rngs(0)), np.random.default_rng(0).integers(300, size=(2, 333))
    ids = np.stack([np.arange(333) // 150, np.where(np.arange(333) < 300, 0, -1)])

    def gradient(**options):
        return jax.jit(jax.grad(lambda model: model.logprobs(tokens, segment_ids=ids, **options).mean()))

    assert "mosaic_gpu" in gradient().lower(model).as_text()
    got, want = (np.concatenate(jax.tree.leaves(f(model)), None) for f in (gradient(), gradient(implementation="xla")))
    assert np.linalg.norm(got - want) < 2e-2 * np.linalg.norm(want)  # Each rounds to bfloat16 several times.


@pytest.mark.slow
def test_linen_reaches_logprobs():
    wrapped, tokens = nnx.bridge.ToLinen(Decoder, args=(CONFIG,), kwargs=MIXED), np.int32([5, 299, 130])
    variables = jax.jit(wrapped.init)(jax.random.key(0), tokens)

    def loss(variables):
        return wrapped.apply(variables, tokens, nnx_method="logprobs").sum()

    value, gradients = jax.jit(jax.value_and_grad(loss))(variables)
    logits = np.asarray(jax.jit(wrapped.apply)(variables, tokens))
    np.testing.assert_allclose(value, jax.nn.log_softmax(logits)[[0, 1], tokens[1:]].sum(), rtol=1e-3)
    assert np.asarray(gradients["params"]["unembed"]["embedding"]).all()


def test_bad_arguments_are_named(mixed):
    with pytest.raises(ValueError, match="param_dtype=int8 cannot hold a model's weights"):
        Decoder(CONFIG, param_dtype=jnp.int8, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"tokens has shape \(1, 2, 3\); it must be \[batch, q_len\]"):
        mixed.logprobs(np.zeros((1, 2, 3), np.int32))


def test_load_stores_one_type_and_computes_in_another(tmp_path):
    model = load(write_checkpoint(tmp_path, LLAMA, random_tensors(LLAMA)), **MIXED)
    assert {x.dtype.name for x in jax.tree.leaves(model)} == {"float32"}
    assert jax.eval_shape(decode, model, model.init_caches(pages=1, dtype=jnp.bfloat16))[0].dtype == jnp.bfloat16


# On a GPU, XLA may skip the rounding of a weight that is widened again.
@jax.jit(compiler_options={"xla_allow_excess_precision": False})
def decode(model, caches):
    batch = Batch(np.int32([[0]]), np.int32([3]))
    hidden, _ = model.extend(np.int32([[5, 2, 7]]), caches, [batch] * len(caches))
    return hidden, model.logits(hidden)


class Net(linen.Module):
    def setup(self):
        self.embed = linen.Embed(10, 16, dtype=jnp.bfloat16)
        self.attention = nnx.bridge.ToLinen(DecoderAttention, args=(16, 2, 1, 8), kwargs=MIXED)
        self.head = linen.Dense(10, use_bias=False, dtype=jnp.float32)

    def __call__(self, tokens):
        return self.head(self.attention(self.embed(tokens)))


class LinenModel(struct.PyTreeNode):
    variables: dict

    def init_caches(self, **sizes):
        return [Net().bind(self.variables).attention(**sizes, nnx_method="init_cache")]

    def extend(self, tokens, caches, batches):
        net = Net().bind(self.variables)
        hidden, cache = net.attention(net.embed(tokens), caches[0], batches[0], nnx_method="extend")
        return hidden, [cache]

    def logits(self, hidden):
        return Net().bind(self.variables).head(hidden)


@pytest.mark.parametrize("kind", ["bundled", "linen"])
def test_a_decoding_copy_narrows_what_the_model_would_narrow_and_gives_the_same_results(kind, mixed):
    model = mixed if kind == "bundled" else LinenModel(jax.jit(Net().init)(jax.random.key(0), np.int32([1])))
    copy = decoding_copy(model, **CACHE)
    wide = {jax.tree_util.keystr(path) for path, x in jax.tree.leaves_with_path(copy) if x.dtype == jnp.float32}
    assert wide == {name for name in wide if "norm" in name or "bias" in name or "head" in name} != set()
    caches = jax.jit(lambda model: model.init_caches(pages=1, page_size=4, dtype=jnp.bfloat16))(model)
    chex.assert_trees_all_equal(decode(copy, caches), decode(model, caches))
    with jax.no_tracing(True):
        decoding_copy(model, **CACHE)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_model_of_one_type_is_not_copied(dtype):
    model = Decoder(CONFIG, dtype=dtype, rngs=nnx.Rngs(0))
    assert all(x is y for x, y in zip(*map(jax.tree.leaves, (model, decoding_copy(model, **CACHE))), strict=True))
