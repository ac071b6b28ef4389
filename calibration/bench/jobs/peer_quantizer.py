"""int8 with litert-quantizer: peer_quantizer.py FLOAT.tflite SAMPLES.npz OUT.tflite THREADS"""

import sys
from pathlib import Path

import numpy as np
from litert_quantizer import quantizer, recipe

model, samples, output, threads = sys.argv[1:]
feeds = [{"image": image[None]} for image in np.load(samples)["image"]]
job = quantizer.Quantizer(model, recipe.static_wi8_ai8())
statistics = job.calibrate({"serving_default": feeds}, num_threads=int(threads))
Path(output).write_bytes(job.quantize(statistics).quantized_model)
