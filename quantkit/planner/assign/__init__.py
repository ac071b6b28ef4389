"""Step 1: a precision for each layer, with ops respelled where that gives them a kernel."""
