"""From ids to a batch: read, transform, collate. This is the code that runs in workers."""
