"""Batches as sharded JAX arrays."""

from evenfeed.jax.loader import DataLoader

__all__ = ["DataLoader"]
