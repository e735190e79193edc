"""All that is about data which can only be iterated: splitting, reading and resuming it."""
