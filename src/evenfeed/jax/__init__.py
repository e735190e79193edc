"""Batches as sharded JAX arrays."""

from evenfeed.util import versions

versions.require("jax")

from evenfeed.jax import steps as _steps  # noqa: F401  # Importing it registers Step as a pytree.
from evenfeed.jax.loader import DataLoader

__all__ = ["DataLoader"]
