"""What each card gets, and that the mma kernel lowers for it. No card is needed."""

import contextlib
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn import Batch, KVCache
from jaxattn.attention import backends
from jaxattn.attention.kernels.prefill import queries
from jaxattn.attention.scoring import Scoring
from jaxattn.device import mosaic
from jaxattn.nn import DecoderAttention
from tests.attention.test_lowering import EVERY_OPTION, lowered_layers

# The compute capability, and the most shared memory of a block in kB.
CARDS = {
    "T4": ("7.5", 64),
    "A100": ("8.0", 163),
    "RTX 3090": ("8.6", 99),
    "L4": ("8.9", 99),
    "H100": ("9.0", 227),
    "B200": ("10.0", 227),
    "RTX 5090": ("12.0", 99),
    "MI300X": ("gfx942", 64),
}
TARGETS = ["A100", "L4", "H100", "B200", "RTX 5090"]


@contextlib.contextmanager
def as_if_on(card):
    """Mosaic reads its target from the abstract device, which is undocumented, and its limit from the first device."""
    capability, smem_kb = CARDS[card]
    target = type("Target", (jax.sharding.AbstractDevice,), {"compute_capability": capability})(card, None, "gpu")
    device = types.SimpleNamespace(
        device_kind=card, compute_capability=capability, shared_memory_per_block_optin=smem_kb * 1024
    )
    with (
        mock.patch.object(jax, "local_devices", return_value=[device]),
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=target)),
    ):
        yield


def lower_kernel(body, *scratch):
    x = jax.ShapeDtypeStruct((128,), jnp.float32)
    kernel = mosaic.launch(body, blocks=1, out_type=x, scratch_types=list(scratch))
    jax.jit(kernel).trace(x).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("card", TARGETS)
def test_the_target_and_its_shared_memory_really_change(card):
    (capability, smem_kb), targets = CARDS[card], []

    def note_target(*refs):
        plgpu.inline_mgpu()(lambda context: targets.append(mosaic_utils.get_arch()))()

    with as_if_on(card):
        lower_kernel(note_target, plgpu.SMEM((smem_kb - 1, 1024), jnp.int8))
        with pytest.raises(ValueError, match="exceeds available shared memory"):
            lower_kernel(note_target, plgpu.SMEM((smem_kb + 1, 1024), jnp.int8))
    assert f"{targets[0].major}.{targets[0].minor}" == capability


def test_an_a100_refuses_the_hopper_kernels_copies():
    def copy(x_gmem, out_gmem, x_smem, loaded):
        mosaic.tma_load(x_gmem, x_smem, loaded)

    with as_if_on("A100"), pytest.raises(ValueError, match="only supported Hopper and newer"):
        lower_kernel(copy, plgpu.SMEM((128,), jnp.float32), plgpu.Barrier())


@pytest.mark.parametrize(
    ("card", "case"),
    [
        *((card, {}) for card in TARGETS),
        ("A100", {"head_dim": 72, "page_size": 16}),
        ("B200", {"dtype": jnp.float8_e4m3fn, "head_dim": 64, "page_size": 32, "q_len": 8, **EVERY_OPTION}),
        # These two take the most shared memory.
        ("L4", {"dtype": jnp.float16, "head_dim": 256, "q_len": 8}),
        ("RTX 5090", {"dtype": jnp.bfloat16, "q_len": 8}),
    ],
)
def test_append_decode_and_combine_lower(card, case):
    with as_if_on(card):
        lowered = lowered_layers(implementation="mosaic_mma", **case)
    assert lowered.count("@mosaic_gpu_v2") == (2 if case.get("head_dim") == 72 else 3)  # XLA appends that size


@pytest.mark.parametrize(
    ("card", "case"),
    [
        ("A100", {}),
        ("B200", {"dtype": jnp.float8_e4m3fn, "head_dim": 64, "page_size": 16}),
        # This takes the most shared memory.
        ("L4", {"head_dim": 256, **EVERY_OPTION, "tree_mask": None, "batch_invariant": False}),
    ],
)
def test_append_and_prefill_lower(card, case):
    with as_if_on(card):
        assert lowered_layers(q_len=200, **case).count("@mosaic_gpu_v2") == 2


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_a_layer_that_is_given_xla_launches_no_kernel(card):
    layer = nnx.eval_shape(lambda: DecoderAttention(8, 4, 2, 64, rngs=nnx.Rngs(0)))
    cache = jax.eval_shape(lambda: KVCache.create(pages=1, kv_heads=2, head_dim=64))
    arguments = layer, np.ones((1, 1, 8), np.float32), cache, Batch(np.int32([[0]]), np.int32([1]))
    extend = jax.jit(DecoderAttention.extend, static_argnames="implementation")
    with as_if_on(card):
        default, named = (
            extend.trace(*arguments, implementation=name).lower(lowering_platforms=("cuda",)) for name in (None, "xla")
        )
    assert ["@mosaic_gpu" in x.as_text() for x in (default, named)] == [True, False]


@pytest.mark.parametrize(("kernel", "q_len"), [("mosaic", 1), ("mosaic_mma", 1), ("mosaic", 128), ("mosaic_mma", 128)])
def test_the_positions_of_small_pages_stay_signed(kernel, q_len, monkeypatch):
    """Only the lowering can lose an integer's sign, so the interpreter would not show it."""
    visible, signs = Scoring.visible, []

    def noting_sign(self, query, key):
        if key.ndim == 2:  # XLA's path has more axes
            plgpu.inline_mgpu(arg_types=[mosaic.WGMMA])(lambda context, x: signs.append(x.is_signed))(key)
        return visible(self, query, key)

    monkeypatch.setattr(Scoring, "visible", noting_sign)
    with as_if_on("H100"):
        options = {"sliding_window": 77, "logits_soft_cap": 30.0}
        lowered_layers(implementation=kernel, q_len=q_len, head_dim=40, page_size=32, **options)
    assert set(signs) == {True}


@pytest.mark.parametrize("options", [{"sliding_window": 77, "num_sink_tokens": 3}, {"is_causal": False}])
def test_the_ends_of_a_prompts_masks_stay_signed(options, monkeypatch):
    signs = []

    def noting_sign(x, *arguments):
        if x.dtype == jnp.int32:
            plgpu.inline_mgpu(arg_types=[mosaic.PER_ROW])(lambda context, x: signs.append(x.is_signed))(x)
        return mosaic.spread(x, *arguments)

    monkeypatch.setattr(queries, "spread", noting_sign)
    with as_if_on("H100"):
        lowered_layers(implementation="mosaic", q_len=128, head_dim=40, page_size=32, **options)
    assert set(signs) == {True}


def implementation_on(card, name=None, dtype=jnp.int8):
    cache = jax.eval_shape(lambda: KVCache.create(pages=1, kv_heads=1, head_dim=64, dtype=dtype))
    backends._warn_once.cache_clear()
    with as_if_on(card):
        return backends.choose(name, cache.format).on_gpu.name


@pytest.mark.parametrize(("card", "dtype"), [("A100", jnp.float8_e4m3fn), ("H100", jnp.float32), ("T4", jnp.int8)])
def test_what_no_kernel_can_do_takes_xla_with_one_warning(card, dtype):
    with pytest.warns(UserWarning, match="much slower XLA path") as warnings:
        assert implementation_on(card, dtype=dtype) == "xla"
    assert len(warnings) == 1


def test_each_card_gets_its_kernel():
    assert [implementation_on(card) for card in ("H100", "A100", "B200")] == ["mosaic", "mosaic_mma", "mosaic_mma"]


@pytest.mark.parametrize(
    ("card", "dtype", "reason"),
    [
        ("T4", jnp.int8, "the T4 .*capability 8.0"),
        ("MI300X", jnp.int8, "the MI300X .*NVIDIA"),
        ("RTX 3090", jnp.float8_e4m3fn, "fp8 cache on an Ampere"),
        ("L4", jnp.float32, "float32 cache"),
    ],
)
def test_the_mma_kernel_says_what_it_cannot_do(card, dtype, reason):
    with pytest.raises(NotImplementedError, match=f'{reason}.*use "xla"'):
        implementation_on(card, "mosaic_mma", dtype)
