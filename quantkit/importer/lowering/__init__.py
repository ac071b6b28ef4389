"""Lower TensorFlow's and Keras's models to float TFLite graphs, in a child process.

`parent` and `cache` run in quantkit's own process, and `job` is what the two sides share. Only
the child imports the other modules.
"""
