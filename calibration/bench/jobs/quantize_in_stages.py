"""Quantize, and print when verification starts and ends: quantize_in_stages.py MODEL RECIPE OUT"""

import sys
import time

import quantkit
from quantkit import progress

model, recipe, output = sys.argv[1:]
starts = []


def note_start(stage, done, total):
    if stage == "Verifying":
        starts.append(time.time())


with progress.listen(note_start):
    result = quantkit.quantize(model, recipe=recipe)
end = time.time()
result.save(output)
print(starts[0], end)
