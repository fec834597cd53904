"""The loop that checks, times and records, and all else that the benchmarks share."""
