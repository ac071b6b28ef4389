"""Run a model on samples and summarize what its tensors hold."""

from quantkit.calibrator.calibration import Calibrator, calibrate
from quantkit.calibrator.probe import Probe
from quantkit.calibrator.statistics import Statistics
from quantkit.calibrator.tensor_statistics import TensorStatistics

__all__ = ["Calibrator", "Probe", "Statistics", "TensorStatistics", "calibrate"]
