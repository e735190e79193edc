"""Reading files with no index and no pass in advance."""
