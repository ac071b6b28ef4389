"""Write the IR as a .tflite file."""

from quantkit.exporter.placement import PLACEMENTS, Exported, export, weights_path

__all__ = ["PLACEMENTS", "Exported", "export", "weights_path"]
