"""Checks a kernel against its reference, then times both. docs/verify.md has the design.

caller (api, folders) -> fork server (server) -> supervisor -> judge     runs the reference
                                                            -> worker    runs the candidate

The caller's side imports no torch.
"""

__all__: list[str] = []
