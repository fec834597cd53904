"""The process that starts the other two for one pair of files, and outlives them."""
