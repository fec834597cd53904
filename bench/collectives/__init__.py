"""The modes of //bench:all_reduce."""
