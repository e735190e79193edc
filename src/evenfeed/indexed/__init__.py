"""The feeds for data that is read by id, in the order of a plan or of a sampler."""
