"""The paged key and value cache."""

from jaxattn.cache.append import append_kv, compact_kv
from jaxattn.cache.kv_cache import KVCache, copy_pages, read_kv
from jaxattn.cache.quantize import quantize_matrix

__all__ = ["KVCache", "append_kv", "compact_kv", "copy_pages", "quantize_matrix", "read_kv"]
