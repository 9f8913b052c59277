"""What each model family means by the settings in its config.json."""

from collections.abc import Mapping
from typing import Any

from jaxattn.models.config import Config
from jaxattn.rotary import Rotary

_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096, "eos_token_id": 2}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

# What transformers takes for a setting that is absent, by `model_type`. A null is not absent: it turns a setting off.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048, "eos_token_id": 2},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_SHARED_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6}
# Far beyond any real model. A mistyped count would otherwise be traced, layer by layer, before the weights refute it.
_MAX_LAYERS = 1024


def config_from_hf(published: Mapping[str, Any]) -> Config:
    """The `Config` for a parsed config.json. Raises `ValueError` for whatever a `Decoder` would not reproduce."""
    family = published.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise ValueError(f"model_type={family!r} is not supported; the supported types are {', '.join(_DEFAULTS)}")
    settings = {**_SHARED_DEFAULTS, **_DEFAULTS[family], **published}
    if settings.get("quantization_config"):
        raise ValueError("quantization_config is set, and quantised weights are not supported; use the original model")
    if settings["hidden_act"] not in ("silu", "swish"):
        raise ValueError(f"hidden_act={settings['hidden_act']!r} is not supported; only 'silu' is")
    epsilon = settings["rms_norm_eps"]
    if type(epsilon) not in (int, float) or not epsilon >= 0:
        raise ValueError(f"rms_norm_eps={epsilon!r} must be a number, 0 or more")
    if (layers := _count(settings, "num_hidden_layers")) > _MAX_LAYERS:
        raise ValueError(f"num_hidden_layers={layers} must be at most {_MAX_LAYERS}")

    features, q_heads = _count(settings, "hidden_size"), _count(settings, "num_attention_heads")
    attention_bias = family in ("llama", "qwen3") and _flag(settings, "attention_bias")
    return Config(
        vocab_size=_count(settings, "vocab_size"),
        features=features,
        mlp_features=_count(settings, "intermediate_size"),
        layers=layers,
        q_heads=q_heads,
        kv_heads=_count(settings, "num_key_value_heads", if_null=q_heads),
        head_dim=_count(settings, "head_dim", if_null=features // q_heads),
        rotary=Rotary.from_hf_config(settings),
        windows=_windows(family, settings),
        use_qkv_bias=attention_bias or family == "qwen2",
        use_out_bias=attention_bias,
        use_mlp_bias=family == "llama" and _flag(settings, "mlp_bias"),
        use_qk_norm=family == "qwen3",
        norm_epsilon=float(epsilon),
        tie_embeddings=_flag(settings, "tie_word_embeddings"),
        end_tokens=end_tokens_from_hf(settings),
    )


def end_tokens_from_hf(settings: Mapping[str, Any]) -> tuple[int, ...]:
    """`eos_token_id`, which is published as null, one id or a list."""
    value = settings.get("eos_token_id")
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if not all(map(_is_whole, tokens)):
        raise ValueError(f"eos_token_id={value!r} must be a token id or a list of them")
    return tuple(map(int, tokens))


def _windows(family: str, settings: Mapping[str, Any]) -> tuple[int | None, ...] | None:
    is_qwen = family in ("qwen2", "qwen3")
    if (
        family == "llama"
        or settings["sliding_window"] is None
        or (is_qwen and not _flag(settings, "use_sliding_window"))
    ):
        return None
    window, layers = _count(settings, "sliding_window"), _count(settings, "num_hidden_layers")
    kinds = settings.get("layer_types")
    if kinds is None:
        full_layers = _count(settings, "max_window_layers", least=0) if is_qwen else 0
        return tuple(None if layer < full_layers else window for layer in range(layers))
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        raise ValueError(f"layer_types={kinds!r} must give one of {known} for each of {layers} layers")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _count(settings: Mapping[str, Any], name: str, *, if_null: int | None = None, least: int = 1) -> int:
    value = if_null if settings.get(name) is None else settings[name]
    if value is None:
        raise ValueError(f"{name} is missing")
    if not _is_whole(value) or value < least:
        raise ValueError(f"{name}={value!r} must be a whole number, {least} or more")
    return int(value)


def _is_whole(value: Any) -> bool:
    return type(value) in (int, float) and value.is_integer()


def _flag(settings: Mapping[str, Any], name: str) -> bool:
    value = settings.get(name)
    if value not in (None, False, True):
        raise ValueError(f"{name}={value!r} must be true or false")
    return bool(value)
