"""Checks a kernel against its reference, then times both. docs/verify.md lists the processes."""

__all__: list[str] = []
