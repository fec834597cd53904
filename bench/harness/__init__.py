"""Timing, ceilings, records and output, shared by all benchmarks."""
