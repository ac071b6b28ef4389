"""int8 with TFLiteConverter: peer_converter.py SAVED_MODEL SAMPLES.npz OUT.tflite"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

saved_model, samples, output = sys.argv[1:]
images = np.load(samples)["image"]
converter = tf.lite.TFLiteConverter.from_saved_model(saved_model)
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([image[None]] for image in images)
Path(output).write_bytes(converter.convert())
