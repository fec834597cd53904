"""Float64 references, seeded cases and the comparison rule. They need no torch and no kernel."""
