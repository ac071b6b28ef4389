"""The front door for a language model: a checkpoint, or a .tflite with a tokenizer."""
