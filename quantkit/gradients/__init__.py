"""A graph's gradients, from TensorFlow. Only a worker process imports the modules that use it."""
