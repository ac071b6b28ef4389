"""Time all samples but the first: plain_inference.py FLOAT.tflite SAMPLES.npz THREADS"""

import sys
import time

import numpy as np
from ai_edge_litert.interpreter import Interpreter

model, samples, threads = sys.argv[1:]
first, *others = np.load(samples)["image"][:, None]
call = Interpreter(model, num_threads=int(threads)).get_signature_runner()
call(image=first)
start = time.perf_counter()
for image in others:
    call(image=image)
print(time.perf_counter() - start)
