"""A decoder described as data, and the step that runs it on the CPU as one job."""

from moekit.kernels.decoder._step import Decoder, Tokens

__all__ = ["Decoder", "Tokens"]
