"""Turn a model file into the IR."""
