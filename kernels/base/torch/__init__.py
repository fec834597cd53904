"""Argument checks and op registration."""
