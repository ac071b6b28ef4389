"""The values that ONNX's and TensorFlow's ops are translated on, and the TFLite ops for them."""
