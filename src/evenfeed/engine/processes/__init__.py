"""Worker processes, which write batches into reused shared memory and are replaced if they die."""
