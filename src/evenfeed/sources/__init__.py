"""What the data is. `base.py` has the interface that a new source implements."""
