"""Which backend `dense_attention` gets on each card, and that it lowers for CUDA. No card is needed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

from jaxattn.attention import backends, dense_attention
from jaxattn.device import card
from tests.attention.test_cards import as_if_on

PER_HEAD = np.ones(8, np.float32)
BEYOND_CUDNN = {
    "segment_ids": {"segment_ids": np.zeros((2, 1024), np.int32)},
    "a soft cap": {"logits_soft_cap": 30.0},
    "sink tokens": {"sliding_window": 100, "num_sink_tokens": 4},
    "sink logits": {"sink_logits": PER_HEAD},
    "ALiBi": {"alibi_slopes": PER_HEAD},
    "a bias": {"bias": np.zeros(1024, np.float32)},
    "a scale that is not positive": {"scale": 0.0},
}


@pytest.fixture(autouse=True)
def cudnn_is_installed(monkeypatch):
    """JAX asks the real device, so its checks of the card are those of a Hopper."""
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(jax_cudnn, "check_compute_capability", lambda capability: True)
    backends._warn_once.cache_clear()
    yield
    if card.capability():
        jax.clear_caches()


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)


def heads(tokens=1024, dims=(128, 128), dtype=jnp.bfloat16, sharding=None):
    sizes = (8, dims[0]), (2, dims[0]), (2, dims[1])
    return [jax.ShapeDtypeStruct((2, tokens, *size), dtype, sharding=sharding) for size in sizes]


def both_passes(**options):
    def function(q, k, v):
        out, backward = jax.vjp(lambda *heads: dense_attention(*heads, **options), q, k, v)
        return backward(out)

    return function


def lowered(function, arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def chosen(monkeypatch, card, arguments, **options):
    names = []

    def note(q, k, v, *rest, backends, head_axis):
        names.append(backends.on_gpu.name)
        return q

    monkeypatch.setattr("jaxattn.attention.dense._attend", note)
    with as_if_on(card):
        jax.eval_shape(lambda *heads: dense_attention(*heads, **options)[0], *arguments)
    return names[0]


@pytest.mark.parametrize(
    ("card", "sizes", "name"),
    [
        ("H100", {}, "cudnn"),
        ("H100", {"tokens": 1, "dims": (250, 250), "dtype": jnp.float16}, "cudnn"),
        ("A100", {}, "cudnn"),
        ("B200", {}, "cudnn"),
        ("H100", {"dtype": jnp.float32}, "xla"),
        ("H100", {"tokens": 9, "dims": (264, 264)}, "xla"),
        *((card, {"tokens": 9, "dims": (136, 136)}, "xla") for card in ("A100", "B200")),
        *((card, {"tokens": 9}, "xla") for card in ("T4", "MI300X")),
    ],
)
def test_each_card_gets_cudnn_where_it_applies(monkeypatch, card, sizes, name):
    assert chosen(monkeypatch, card, heads(**sizes)) == name


@pytest.mark.parametrize("obstacle", BEYOND_CUDNN)
def test_what_cudnn_lacks_takes_xla_with_one_warning_or_is_refused_by_name(monkeypatch, obstacle):
    with pytest.warns(UserWarning, match=f'"cudnn" does not support {obstacle}.*XLA.*implementation="xla"') as warnings:
        assert {chosen(monkeypatch, "A100", heads(), **BEYOND_CUDNN[obstacle]) for _ in range(2)} == {"xla"}
    assert len(warnings) == 1
    with pytest.raises(NotImplementedError, match=f'implementation="cudnn" does not support {obstacle}; use "xla"'):
        chosen(monkeypatch, "H100", heads(), implementation="cudnn", **BEYOND_CUDNN[obstacle])


def test_several_gpus_without_a_mesh_take_xla_and_are_told_the_ways_to_cudnn(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    with pytest.warns(UserWarning, match='needs jax.set_mesh.*implementation="cudnn" or "xla"'):
        assert chosen(monkeypatch, "A100", heads()) == "xla"
    assert chosen(monkeypatch, "A100", heads(), implementation="cudnn") == "cudnn"


def test_a_gpu_without_cudnn_takes_xla(monkeypatch):
    def missing():
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", missing)
    with pytest.warns(UserWarning, match="cuDNN is not detected"):
        assert chosen(monkeypatch, "A100", heads()) == "xla"


@pytest.mark.parametrize("obstacle", [name for name in BEYOND_CUDNN if name != "a bias"])
def test_hopper_gets_the_kernels_for_what_cudnn_lacks(monkeypatch, obstacle):
    assert chosen(monkeypatch, "H100", heads(), **BEYOND_CUDNN[obstacle]) == "mosaic"


def test_the_kernels_lower_by_default_in_a_scan_of_rematerialised_layers():
    def loss(q, k, v):
        layer = jax.checkpoint(lambda q, _: (dense_attention(q, k, v, logits_soft_cap=30.0), None))
        return jax.lax.scan(layer, q, length=2)[0].astype(jnp.float32).sum()

    with as_if_on("H100"):
        assert "mosaic_gpu" in lowered(jax.grad(loss, (0, 1, 2)), heads(128))


@pytest.mark.parametrize(
    ("card", "sizes", "options", "obstacle"),
    [
        ("A100", {}, {}, r"the A100 \(it needs a Hopper GPU\)"),
        ("H100", {"dtype": jnp.float32}, {}, "float32 inputs"),
        ("H100", {"dims": (576, 512)}, {}, "head sizes above 256"),
        ("H100", {}, BEYOND_CUDNN["a bias"], "a bias"),
    ],
)
def test_the_kernels_say_what_they_cannot_do(monkeypatch, card, sizes, options, obstacle):
    with pytest.raises(NotImplementedError, match=f'"mosaic" does not support {obstacle}; use "xla"'):
        chosen(monkeypatch, card, heads(**sizes), implementation="mosaic", **options)


def test_the_default_lowers_to_cudnn_for_a_gpu_and_to_xla_for_its_host():
    with as_if_on("H100"):
        traced = jax.jit(both_passes(sliding_window=77)).trace(*heads(100, (192, 128)))
        on_gpu, on_host = (traced.lower(lowering_platforms=(x,)).as_text() for x in ("cuda", "cpu"))
    assert re.findall(r"@__cudnn\$(\w+)", on_gpu) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]
    assert re.findall(r"sliding_window_length\D+22: (\d+)", on_gpu) == ["77"] * 2  # It counts the query's token too.
    assert "dot_general" not in on_gpu
    assert "__cudnn" not in on_host


def test_cudnn_takes_a_vmap_of_any_axis():
    arguments = [jax.ShapeDtypeStruct((2, 3, *x.shape[1:]), x.dtype) for x in heads(128)]
    assert "tensor<6x128x8x128xbf16>" in lowered(jax.vmap(both_passes(implementation="cudnn"), in_axes=1), arguments)


def test_the_kernels_lower_with_every_option_and_the_widest_heads_in_64_bit_mode():
    options = {"implementation": "mosaic"}
    for name in ("segment_ids", "a soft cap", "sink tokens", "sink logits", "ALiBi"):
        options |= BEYOND_CUDNN[name]
    with jax.enable_x64(True):
        assert lowered(both_passes(**options), heads(dims=(256, 256))).count("@mosaic_gpu_v2") == 4
