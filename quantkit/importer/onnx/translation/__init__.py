"""Walk an ONNX graph from its inputs to its outputs, and hand each node to its translator."""
