"""Decode attention for JAX."""
