"""Samples for a model, streamed from the forms that people keep data in."""

from quantkit.data.dataset import Dataset, Sample
from quantkit.data.mistakes import data_warnings
from quantkit.data.opening import open_dataset
from quantkit.data.options import DataOptions
from quantkit.data.splits import BoundedSamples, Share, Splits
from quantkit.data.synthetic import synthetic_dataset

__all__ = [
    "BoundedSamples",
    "DataOptions",
    "Dataset",
    "Sample",
    "Share",
    "Splits",
    "data_warnings",
    "open_dataset",
    "synthetic_dataset",
]
