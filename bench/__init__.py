"""Benchmarks, and the harness that they share."""
