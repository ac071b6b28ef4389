"""Decide how each tensor and op is quantized."""
