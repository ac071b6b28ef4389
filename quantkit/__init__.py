"""Post-training quantization to verified .tflite files."""
