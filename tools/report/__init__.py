"""Turns the records of all benchmarks into a page, plots and a comparison with a baseline."""
