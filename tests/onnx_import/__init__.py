import os

# These tests import ONNX Runtime themselves, and it would report each run to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
