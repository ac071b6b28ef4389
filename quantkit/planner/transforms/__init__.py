"""Edits that leave the float model's outputs as they were, and make it easier to quantize."""
