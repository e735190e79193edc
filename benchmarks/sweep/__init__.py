"""The main sources and batchings through every interface, beside what users would else pick."""
