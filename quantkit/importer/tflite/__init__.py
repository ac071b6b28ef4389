"""Read a .tflite file into the IR."""

from quantkit.importer.tflite.reader import read_tflite

__all__ = ["read_tflite"]
