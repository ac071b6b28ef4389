"""Print the SQNR of a file on LiteRT against numpy's result: check_large.py MODEL CALL.npz"""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter

model, call = sys.argv[1], np.load(sys.argv[2])
(found,) = Interpreter(model).get_signature_runner()(x=call["x"]).values()
print(20 * np.log10(np.linalg.norm(call["y"]) / np.linalg.norm(call["y"] - found)))
