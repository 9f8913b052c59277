"""The Flax NNX attention layer."""

from jaxattn.nn.layer import AttentionOptions, DecoderAttention

__all__ = ["AttentionOptions", "DecoderAttention"]
