"""Hold a conversion to what ONNX Runtime computes."""
