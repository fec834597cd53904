"""Calibrated packing, which `pack_model` runs. docs/calibration.md describes it."""

from moekit.kernels.models.calibration._run import Calibration, calibrate
from moekit.kernels.models.calibration._text import read_text

__all__ = ["Calibration", "calibrate", "read_text"]
