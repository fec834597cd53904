"""Quantised all-reduce and expert parallelism on torch.distributed."""

from moekit.kernels.collectives._compressed import compressed_all_reduce
from moekit.kernels.collectives._expert_parallel import ExpertParallelMoE
from moekit.kernels.collectives._hook import compression_hook
from moekit.kernels.collectives._quantised import quant_all_reduce

__all__ = ["ExpertParallelMoE", "compressed_all_reduce", "compression_hook", "quant_all_reduce"]
