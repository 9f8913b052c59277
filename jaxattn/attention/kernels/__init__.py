"""Paged attention on tensor cores. Each `mosaic*` module is an implementation's entry."""
