"""Summarize what a model's tensors hold over some samples."""

from quantkit.calibrator.calibration import Calibrator, calibrate
from quantkit.calibrator.statistics.model import Statistics
from quantkit.calibrator.statistics.tensor import TensorStatistics

__all__ = ["Calibrator", "Statistics", "TensorStatistics", "calibrate"]
