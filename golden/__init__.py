"""Float64 references, seeded cases and the comparison rule. Imports neither torch nor a kernel."""
