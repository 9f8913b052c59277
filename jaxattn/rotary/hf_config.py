"""Reading the rotary settings of a Hugging Face `config.json`."""

from collections.abc import Mapping
from typing import Any

from jaxattn.rotary.variants import Llama3, Plain, Variant


def read_hf_config(config: Mapping[str, Any], layer_type: str | None) -> dict[str, Any]:
    """The arguments of `Rotary`."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    variant: Variant = Plain()
    if rope_type == "llama3":
        variant = Llama3(
            factor=rope["factor"],
            trained_length=rope["original_max_position_embeddings"],
            low_freq_factor=rope["low_freq_factor"],
            high_freq_factor=rope["high_freq_factor"],
        )
    elif rope_type != "default":
        raise ValueError(f"rope_type={rope_type!r} is not understood")
    return {
        "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "base": rope.get("rope_theta") or config.get("rope_theta") or 10000.0,
        "variant": variant,
        "max_position": config.get("max_position_embeddings"),
    }
