"""Print each file's SQNR on the last samples: score.py SAMPLES.npz COUNT FLOAT.tflite FILE..."""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter

samples, count, reference, *files = sys.argv[1:]
images = np.load(samples)["image"][-int(count) :, None]


def outputs(path):
    call = Interpreter(path, num_threads=2).get_signature_runner()
    return np.array([list(call(image=image).values()) for image in images])


expected = outputs(reference)
for file in files:
    print(10 * np.log10(np.square(expected).sum() / np.square(outputs(file) - expected).sum()))
