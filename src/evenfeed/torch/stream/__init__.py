"""Batches from a `Stream`.

Each worker of each rank reads one **lane**: its part of the stream, in **blocks**. A block is
shuffled as a whole, so a place in a lane is the stream's own state at the start of a block and a
count of batches. A rank takes batches from its lanes in turn.
"""
