"""Batches from a `Stream`.

Each worker of each rank reads one **track**: its part of the stream, in **blocks**. A block is
shuffled as a whole, so a place in a track is the stream's own state at the start of a block and a
count of batches. A rank takes batches from its tracks in turn.
"""
