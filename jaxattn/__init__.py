"""Decode attention for JAX."""

from jaxattn.attention import merge_attention, paged_attention
from jaxattn.batch import Batch
from jaxattn.cache import KVCache, append_kv, read_kv
from jaxattn.rotary import Rotary, apply_rotary

__all__ = ["Batch", "KVCache", "Rotary", "append_kv", "apply_rotary", "merge_attention", "paged_attention", "read_kv"]
