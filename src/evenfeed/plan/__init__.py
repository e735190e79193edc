"""Which ids each batch holds: pure functions of (configuration, epoch, step)."""
