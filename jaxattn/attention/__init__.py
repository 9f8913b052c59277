"""Attention over the paged cache."""

from jaxattn.attention.implementations import choose_implementation
from jaxattn.attention.merge import merge_attention
from jaxattn.attention.paged import paged_attention

__all__ = ["choose_implementation", "merge_attention", "paged_attention"]
