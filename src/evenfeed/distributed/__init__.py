"""Which rank this process is, and how the ranks compare their loaders and count together."""
