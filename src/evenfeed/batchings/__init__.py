"""The kinds of variable batching. Each checks its arguments and lays out buckets."""
