"""Run .tflite files on the real runtimes."""
