"""Joins a source, a plan and an engine into the batches at a loader's position."""
