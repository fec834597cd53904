"""A process group cannot be an argument of a traced op, so its name stands in for it."""

import torch.distributed as dist


def group_name(group: dist.ProcessGroup | None) -> str:
    return "" if group is None else group.group_name


def find_group(name: str) -> dist.ProcessGroup | None:
    # The lookup that torch's own traceable collectives use.
    resolve = dist.distributed_c10d._resolve_process_group
    return resolve(name) if name else None  # type: ignore[arg-type]
