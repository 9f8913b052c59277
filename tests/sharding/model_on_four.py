"""The layer, the loader and generation on four CPU devices. test_devices.py runs this file."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from flax import nnx
from jax import P

import jaxattn
from jaxattn import Batch, Rotary, models
from jaxattn.engine import sizing
from jaxattn.models.precision import decoding_copy
from jaxattn.nn import AttentionOptions, DecoderAttention
from jaxattn.step import Capacity, DraftModel, State, step
from jaxattn.step.beams import beam_step
from tests.engine.test_ladder import watched
from tests.models.checkpoints import LLAMA, random_tensors, reference_logits, write_checkpoint
from tests.models.test_saved_by_transformers import CASES
from tests.sharding.meshes import collectives, on_mesh, restored, small_model
from tests.slow import slow
from tests.step.fixtures import expect_no_compilation


def assert_close(got, want):
    """Sums over devices round differently, in float32."""
    chex.assert_trees_all_close(*map(jax.tree.leaves, jax.device_get((got, want))), atol=2e-5, rtol=2e-5)


def checkpoint(module):
    return jax.device_get(nnx.to_pure_dict(nnx.state(module)))


def layer_with_everything(head_axis=None):
    flags = dict.fromkeys(["use_qkv_bias", "use_out_bias", "use_qk_norm", "use_sink_logits"], True)
    options = AttentionOptions(alibi_slopes=np.linspace(0, 0.5, 8))
    settings = {"rotary": Rotary(head_dim=16), "options": options, "head_axis": head_axis, **flags}
    return DecoderAttention(32, 8, 1, 16, **settings, rngs=nnx.Rngs(0))


def test_a_checkpoint_moves_between_one_device_and_a_mesh_and_the_layer_agrees():
    rng = np.random.default_rng(0)
    x, bias = rng.normal(size=(2, 5, 32)).astype(np.float32), rng.normal(size=(8, 5, 5)).astype(np.float32)
    batch = Batch(np.int32([[0], [1]]), np.int32([5, 3]), np.int32([5, 3]))
    ids = np.int32([[0, 0, 1, 1, 1], [4, 4, 4, -1, -1]])

    @jax.jit(static_argnames="row_axis")
    def run(layer, x, ids, row_axis=None):
        loss, gradients = jax.value_and_grad(lambda layer: jnp.square(layer(x, bias=bias, segment_ids=ids)).mean())(
            layer
        )
        y, cache = layer.extend(x, layer.init_cache(pages=2, page_size=16, dtype=jnp.float32, row_axis=row_axis), batch)
        return loss, gradients, y, jaxattn.read_kv(cache, batch.page_table), layer._key_conditioning(None, None)

    whole = restored(layer_with_everything)
    with on_mesh(data=2, model=2):
        layer = restored(lambda: layer_with_everything("model"), checkpoint(whole))
        assert all(x.kernel[...].addressable_data(0).size * 2 == x.kernel.size for x in (layer.qkv, layer.out))
        got = run(layer, *jax.device_put((x, ids), P("data")), "data")
    assert_close(got, run(restored(layer_with_everything, checkpoint(layer)), x, ids))
    chex.assert_trees_all_equal(checkpoint(layer), checkpoint(whole))


@pytest.mark.parametrize("kind", ["explicit", slow("auto")])
def test_a_model_keeps_segments_apart_on_a_mesh(kind):
    tokens, ids = np.int32([[3, 9, 4, 99], [7, 7, 1, 2]]), np.int32([[0, 1, 1, -1], [0, 0, 0, 1]])
    call = jax.jit(lambda model, tokens, ids: model(tokens, segment_ids=ids))
    with on_mesh(kind, data=2, model=2):
        got = call(small_model(2, "model"), jax.device_put(tokens, P("data")), ids)
    assert_close(got, call(small_model(2), tokens, ids))


@pytest.mark.parametrize("kind", ["explicit", slow("auto")])
def test_logprobs_and_their_gradients_agree_on_a_mesh(kind):
    tokens, ids = np.int32([[3, 9, 63, 99], [7, 32, 1, 31]]), np.int32([[0, 1, 1, -1], [0, 0, 1, 0]])
    run = jax.jit(jax.value_and_grad(lambda model, tokens: jnp.sin(model.logprobs(tokens, ids)).sum()))
    with on_mesh(kind, data=2, model=2):
        got = run(small_model(2, "model"), jax.device_put(tokens, P("data")))
    assert_close(got, run(small_model(2), tokens))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_invariant_sums_over_devices_are_made_in_order(kind):
    tokens, batch = np.int32([[3, 9, 63], [7, 32, 1]]), Batch(np.int32([[0], [1]]), np.int32([3, 3]))

    @jax.jit(static_argnames=("row_axis", "batch_invariant"))
    def run(model, tokens, row_axis=None, **keywords):
        caches = model.init_caches(pages=2, page_size=16, dtype=jnp.float32, row_axis=row_axis)
        return model.logits(model.extend(tokens, caches, [batch], **keywords)[0], **keywords)

    with on_mesh(kind, data=2, model=2):
        arguments = small_model(2, "model"), jax.device_put(tokens, P("data"))
        compiled = run.lower(*arguments, row_axis="data", batch_invariant=True).compile()
        got = compiled(*arguments)
    assert_close(got, run(small_model(2), tokens))
    assert not [x for x in collectives(compiled) if x.kind in ("all-reduce", "reduce-scatter") and "dot" in x.scope]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_latent_attention_trains_and_decodes_on_a_mesh(kind):
    tokens, batch = np.int32([[3, 9, 33], [7, 32, 1]]), Batch(np.int32([[0], [1]]), np.int32([3, 3]))

    @jax.jit
    def run(model, tokens):
        layer, x = model.blocks[0].attention, model._embed(tokens)
        decoded, _ = layer.extend(x, layer.init_cache(pages=2, page_size=16, dtype=jnp.float32), batch)
        return decoded, jax.grad(lambda layer: jnp.square(layer(x)).mean())(layer), layer._key_conditioning(None, None)

    with on_mesh(kind, data=2, model=2):
        model = models.load(CASES / "youtu", jnp.float32, head_axis="model")
        layer = model.blocks[0].attention
        for module in layer.q_up, layer.k_up, layer.v_up, layer.out:
            assert module.kernel[...].addressable_data(0).size * 2 == module.kernel.size
        got = run(model, jax.device_put(tokens, P("data")))
        jax.eval_shape(lambda model: step(model, State.create(model, Capacity(batch=2, max_length=32))), model)
    assert_close(got, run(models.load(CASES / "youtu", jnp.float32), tokens))


def test_a_decoding_copy_is_split_like_its_model():
    with on_mesh(model=4):
        model = small_model(4, "model", dtype=jnp.bfloat16, param_dtype=jnp.float32)
        copy = decoding_copy(model, page_size=16, cache_dtype=jnp.int8)
    for weight, copied in zip(*map(jax.tree.leaves, (model, copy)), strict=True):
        assert (copied.sharding, copied.dtype) == (weight.sharding, jnp.bfloat16 if weight.ndim > 1 else jnp.float32)


def test_a_token_with_no_page_on_its_device_gives_nan():
    with on_mesh(columns=2):
        layer = restored(layer_with_everything)
        cache = layer.init_cache(pages=4, page_size=2, sequence_axis="columns")
        tree = np.array([np.tri(3, dtype=bool)] * 2)
        batch = Batch(np.int32([[0, 2], [1, -1]]), np.int32([3, 3]), tree_mask=tree)
        y, _ = jax.jit(DecoderAttention.extend)(layer, np.ones((2, 3, 32), np.float32), cache, batch)
    assert np.argwhere(np.isnan(y).any(axis=-1)).tolist() == [[1, 2]]


def test_a_loaded_model_is_split_and_gives_the_reference_logits(tmp_path):
    config = LLAMA | {"attention_bias": True, "mlp_bias": True}
    tensors = random_tensors(config, biased=["q", "k", "v", "o", "gate", "up", "down"])
    folder, tokens = write_checkpoint(tmp_path, config, tensors), np.int32([3, 49, 0, 17])
    with on_mesh(model=4):
        model = models.load(folder, jnp.float32, head_axis="model")
        logits = jax.jit(lambda model: model(tokens))(model)
        block = model.blocks[1]
        for module in block.attention.qkv, block.attention.out, block.gate_up, block.down:
            assert module.kernel[...].addressable_data(0).size * 4 == module.kernel.size
    np.testing.assert_allclose(logits, reference_logits(config, tensors, tokens, [None, None]), atol=2e-5)
    with on_mesh(model=3), pytest.raises(models.CheckpointError, match=r"3 devices .* sizes \[1, 2, 4\]$"):
        models.load(folder, head_axis="model")
    with pytest.raises(ValueError, match="head_axis='model' needs a mesh"):
        jaxattn.generate(model, [[1]])


def test_drafts_that_are_not_split_forks_and_beams_keep_the_caches_where_they_are():
    """Under explicit axes, tracing shows where every array is."""
    capacity = Capacity(batch=2, max_length=32, page_size=16)

    def every_move(model, drafter):
        state = step(model, State.create(model, capacity, drafter), drafter)[0].fork(jnp.zeros(2, jnp.int32))
        return state, beam_step(model, State.create(model, capacity), beams=2, prefill=True)[0]

    with on_mesh(model=4):
        drafted, searched = jax.eval_shape(every_move, small_model(2, "model"), DraftModel(small_model(2), length=1))
    split = [x.shape for x in jax.tree.leaves((drafted, searched)) if "model" in x.sharding.spec]
    assert split == [x.shape for x in jax.tree.leaves(drafted.caches + searched.caches) if x.shape != (1,)]


@pytest.mark.parametrize(("kind", "kv_heads", "prefill"), [("explicit", 4, False), slow("auto", 2, True)])
def test_the_step_communicates_only_activations_and_updates_the_cache_in_place(kind, kv_heads, prefill):
    capacity = Capacity(batch=2, max_length=32, pages=4096, page_size=16, prefill_tokens=2)
    with on_mesh(kind, model=4):
        model = small_model(kv_heads, "model")
        state = State.create(model, capacity)
        compiled = jax.jit(functools.partial(step, prefill=prefill), donate_argnums=1).lower(model, state).compile()
    found, tokens = collectives(compiled), 4 if prefill else 2
    assert not [x for x in found if "/attend/" in x.scope or "/append/" in x.scope]
    assert all(f"/{scope}/" in compiled.as_text() for scope in ("attend", "append"))
    # After the embedding, the attention layer and the MLP; the logits; and the projections of repeated heads.
    expected = [("all-reduce", tokens * 32)] * 3 + [("all-gather", 2 * 64)]
    expected += [("all-gather", tokens * (8 + 2 * kv_heads) * 16)] * (kv_heads < 4)
    assert sorted(x[:2] for x in found) == sorted(expected)

    own_bytes = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(state.caches))
    assert own_bytes < sum(x.nbytes for x in jax.tree.leaves(state.caches)) / 3.9
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= own_bytes
    assert memory.temp_size_in_bytes < own_bytes / 10


def test_rows_are_decoded_with_no_communication():
    with on_mesh(data=4):
        model = small_model(2)
        caches = model.init_caches(pages=4, page_size=16, row_axis="data")
        rows = np.arange(4, dtype=np.int32)
        tokens, batch = jax.device_put((rows[:, None], Batch(rows[:, None], rows)), P("data"))
        compiled = jax.jit(type(model).extend).lower(model, tokens, caches, [batch]).compile()
    assert collectives(compiled) == []
    assert compiled.output_shardings[0].shard_shape((4, 1, 32)) == (1, 1, 32)


def test_the_pool_is_sized_for_what_one_device_holds(monkeypatch):
    def longest(model):
        return jaxattn.Engine(model, max_batch=1, page_size=16, cache_dtype=jnp.float32).max_length

    tables, head = 4 * (sizing.DEFAULT_LENGTH + 64), 16 * (32 + 16) * 4  # a page of one head's padded keys and values
    monkeypatch.setattr(sizing, "HOST_CACHE_BYTES", tables + 16 * head)
    with on_mesh(model=4):
        assert longest(small_model(4, "model")) == 16 * 16 + 1
    assert longest(small_model(4)) == 4 * 16 + 1


def test_an_engine_without_a_mesh_goes_to_its_committed_weights_or_the_default_device(monkeypatch):
    model, (_, second, third, _), measured = small_model(4), jax.devices(), set()
    monkeypatch.setattr(sizing, "free_bytes", lambda device: measured.add(device) or 2**40)
    beside = jaxattn.Engine(jax.device_put(model, second), draft=model, max_length=8)
    with jax.default_device(third):
        from_numpy = jaxattn.Engine(jax.device_get(model), max_length=8)
    for engine, device in (beside, second), (from_numpy, third):
        assert {found for x in engine._loop.runner.program.leaves for found in x.devices()} == {device}
    assert measured == {second, third}


@pytest.mark.parametrize("kind", ["explicit", slow("auto")])
def test_an_engine_keeps_to_its_mesh_reuses_prefixes_and_takes_new_weights_without_compiling(kind, monkeypatch):
    monkeypatch.setattr(sizing, "array_bytes", lambda *_: 1)  # As on GPUs, so that some of the steps are a burst.
    prompts, sizes = [list(range(40))], {"max_length": 64, "max_batch": 2, "page_size": 16, "cache_dtype": jnp.float32}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2}, []))
    letters.decoder = tokenizers.decoders.ByteLevel()
    with on_mesh(kind, model=4):
        model = small_model(4, "model")
        engine, doubled = jaxattn.Engine(model, tokenizer=letters, **sizes), jax.tree.map(lambda x: 2 * x, model)
    shapes = watched(engine)
    [first] = engine.generate(prompts, max_new_tokens=6)
    with expect_no_compilation():
        [again] = engine.generate(prompts, max_new_tokens=6)
        engine.set_model(doubled)
        [other] = engine.generate(prompts, max_new_tokens=6)
        assert engine.generate([[1]], max_new_tokens=4, regex="cabba")[0].text == "cabb"
    assert (first.cached, again.cached, other.cached, again.tokens) == (0, 32, 0, first.tokens)
    assert other.logprobs != pytest.approx(first.logprobs, abs=0.01)
    assert {shape.steps for shape in shapes} == {1, 8}
