"""Paged attention on tensor cores. These names are Hopper's; mosaic_mma.py has those for other cards."""

from jaxattn.attention.kernels.mosaic import attend, max_width, obstacle

__all__ = ["attend", "max_width", "obstacle"]
