"""Adapters for other implementations, one file each."""
