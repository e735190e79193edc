"""From ids to a batch: read, transform, collate."""
