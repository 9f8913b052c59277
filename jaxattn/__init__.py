"""Attention for LLMs in JAX: Pallas GPU kernels over a paged int8 KV cache, and an engine around them."""

from jaxattn import models, nn, packing, step
from jaxattn.attention import merge_attention, paged_attention
from jaxattn.batch import Batch
from jaxattn.cache import KVCache, append_kv, read_kv
from jaxattn.engine.beams import beam_search
from jaxattn.engine.completion import Completion
from jaxattn.engine.engine import Engine
from jaxattn.engine.generation import generate, score
from jaxattn.rotary import Rotary, apply_rotary

__all__ = [
    "Batch",
    "Completion",
    "Engine",
    "KVCache",
    "Rotary",
    "append_kv",
    "apply_rotary",
    "beam_search",
    "generate",
    "merge_attention",
    "models",
    "nn",
    "packing",
    "paged_attention",
    "read_kv",
    "score",
    "step",
]
