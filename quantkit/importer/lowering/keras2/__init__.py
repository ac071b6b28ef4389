"""Rebuild a Keras 2 model from Keras 3 layers."""
