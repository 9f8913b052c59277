"""Paged attention on Hopper's tensor cores."""

from jaxattn.attention.kernels.mosaic import attend, max_width, obstacle

__all__ = ["attend", "max_width", "obstacle"]
