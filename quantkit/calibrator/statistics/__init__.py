"""Summaries that merge exactly, of one tensor and of a model, and the file that holds them."""
