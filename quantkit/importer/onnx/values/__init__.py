"""The values that ONNX ops are translated on, and the functions that add TFLite ops for them."""
