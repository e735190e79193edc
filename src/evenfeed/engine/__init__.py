"""Runs the fetcher: in the caller, in threads or in processes, and always in order."""
