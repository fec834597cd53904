"""The quantised CPU expert layer."""

from moekit.kernels.base.cpu import CpuPool, available_isas, cpu_features, default_pool, isa_report
from moekit.kernels.cpu_moe._call import HostCall
from moekit.kernels.cpu_moe._experts import CpuExperts
from moekit.kernels.cpu_moe._packing import unpack_expert
from moekit.kernels.cpu_moe._server import Mailbox, Server
from moekit.kernels.cpu_moe._spec import Spec, Tiling, packed_nbytes
from moekit.kernels.formats.group4 import Group4, Group4K, Group4Offset, Group4Zero

__all__ = [
    "CpuExperts",
    "CpuPool",
    "Group4",
    "Group4K",
    "Group4Offset",
    "Group4Zero",
    "HostCall",
    "Mailbox",
    "Server",
    "Spec",
    "Tiling",
    "available_isas",
    "cpu_features",
    "default_pool",
    "isa_report",
    "packed_nbytes",
    "unpack_expert",
]
