"""How the float model is run, to verify a file against it."""

import shutil
import tempfile

from quantkit.data import Dataset
from quantkit.execution import LITERT, Program
from quantkit.execution.runtimes import PAGED
from quantkit.execution.threads import threads_for
from quantkit.ir import Model

# With threads, latency is timed on a second load, which takes as long as several calls.
_WORTH_TWO_LOADS = 12
# From this many bytes of weights on, XNNPACK's packed copy of them goes to disk.
_WORTH_PAGING = 1 << 30
# Of the weights: the float file, their packed copy, and room for the outputs.
_COPIES_ON_DISK = 3
_FOR_THE_INTERPRETER = ("CUSTOM", "WHERE", "UNIQUE")


def reference_program(model: Model, samples: Dataset | None) -> Program:
    many = samples and len(samples) >= _WORTH_TWO_LOADS
    threads = threads_for(model.nodes()) if many else 1
    return Program(PAGED if _is_paged(model) else LITERT, threads)


def _is_paged(model: Model) -> bool:
    size = sum(tensor.data.nbytes for tensor in model.tensors() if tensor.data is not None)
    if size < _WORTH_PAGING:
        return False
    # Only the Interpreter takes custom ops, strings, and outputs whose size a run decides.
    outputs = (tensor for signature in model.signatures for tensor in signature.graph.outputs)
    plain = all(tensor.shape is not None and -1 not in tensor.shape[1:] for tensor in outputs)
    plain &= all(tensor.dtype != "string" for tensor in model.tensors())
    plain &= not any(node.op in _FOR_THE_INTERPRETER or node.subgraphs for node in model.nodes())
    return plain and shutil.disk_usage(tempfile.gettempdir()).free > _COPIES_ON_DISK * size
