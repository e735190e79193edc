"""Wrappers that tell the loader what kind of dataset it has."""
