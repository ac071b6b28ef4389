"""Write the IR as a .tflite file."""

from quantkit.exporter.flatbuffer import Exported, export

__all__ = ["Exported", "export"]
