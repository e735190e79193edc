"""Every source and batching through every interface, beside what a user would otherwise pick."""
