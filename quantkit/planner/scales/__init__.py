"""Step 4: one scale for each group of activations that must share it."""
