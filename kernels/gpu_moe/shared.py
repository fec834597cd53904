"""What the quantised experts' back ends share with this package. It is not for users."""

from moekit.kernels.gpu_moe._routing import Routing, combine_into, sort
from moekit.kernels.gpu_moe.cuda._library import activation_fields, capability

__all__ = ["Routing", "activation_fields", "capability", "combine_into", "sort"]
