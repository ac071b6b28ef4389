"""How the float model and the file are run, to verify one against the other."""

import shutil
import tempfile

from quantkit.data import Dataset
from quantkit.execution import LITERT, Program, Runtime
from quantkit.execution.lanes import on_all_cores
from quantkit.execution.runtimes import PAGED
from quantkit.ir import Model
from quantkit.ir.flow import Dependencies
from quantkit.ops import SHAPE_READERS

# More cores take a second load: for a lane, or to time one thread. It takes several calls' time.
_WORTH_TWO_LOADS = 12
# From this many bytes of weights on, XNNPACK's packed copy of them goes to disk.
_WORTH_PAGING = 1 << 30
# Of the weights: the float file, their packed copy, and room for the outputs.
_COPIES_ON_DISK = 3


def reference_program(model: Model, samples: Dataset | None) -> Program:
    return program_for(model, samples, PAGED if _is_paged(model) else LITERT)


def program_for(model: Model, samples: Dataset | None, runtime: Runtime) -> Program:
    many = samples and len(samples) >= _WORTH_TWO_LOADS
    on_the_cpu = runtime in (LITERT, PAGED)
    return on_all_cores(model, runtime) if many and on_the_cpu else Program(runtime)


def _is_paged(model: Model) -> bool:
    size = sum(tensor.data.nbytes for tensor in model.tensors() if tensor.data is not None)
    if size < _WORTH_PAGING or _needs_the_interpreter(model):
        return False
    return shutil.disk_usage(tempfile.gettempdir()).free > _COPIES_ON_DISK * size


def _needs_the_interpreter(model: Model) -> bool:
    """Only it takes custom ops, strings, and outputs whose size may follow the inputs' values."""
    if any(node.op == "CUSTOM" or node.subgraphs for node in model.nodes()):
        return True
    if any(tensor.dtype == "string" for tensor in model.tensors()):
        return True
    graphs = [signature.graph for signature in model.signatures]
    if all(tensor.has_fixed_shape for graph in graphs for tensor in graph.outputs):
        return False
    by_value = Dependencies(node for node in model.nodes() if node.op not in SHAPE_READERS)
    reached = by_value.after(tensor for graph in graphs for tensor in graph.inputs)
    return any(not tensor.is_float for tensor in reached) or any(
        node.op == "RANGE" for node in model.nodes()
    )
