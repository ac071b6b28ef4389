"""Compile a quantized file for an Ethos-U NPU with Arm's Vela."""

import math
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as fb

from quantkit.errors import QuantkitError
from quantkit.execution.failure import RuntimeFailure, one_line
from quantkit.execution.worker import child_environment, describe_exit
from quantkit.extras import Extra
from quantkit.files import full_disk_in, needing_room, no_room, scratch_folder
from quantkit.ir.schema import OP_NAMES, TYPE_NAMES
from quantkit.targets.compiler import Compiled, CpuOp

VELA = Extra("ethos-u", "ethosu", "Arm's Vela compiler")
ACCELERATORS = (
    *(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)),
    *(f"ethos-u65-{macs}" for macs in (256, 512)),
    *(f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)),
)

_REASON = re.compile(r"operator: \w+, ofm: '(.*)'\nReason: (.*)")
_ERROR = re.compile(r"^\w*Error: (?s:.*)", re.MULTILINE)
# For the interpreter's own records, which Vela's memory plan leaves out.
_ARENA_BASE, _ARENA_PER_TENSOR = 2048, 128


def accelerator_name(wanted: str | None) -> str:
    """Vela's name for "U85", "u55-128" or "ethos-u65-512". The default size is 256 MACs."""
    name = "ethos-" + (wanted or "u55").lower().removeprefix("ethos-")
    for candidate in (name, f"{name}-256"):
        if candidate in ACCELERATORS:
            return candidate
    raise QuantkitError(
        f"There is no accelerator {wanted!r}. "
        f"Use u55, u65, u85 or one of {', '.join(ACCELERATORS)}."
    )


def compile_for_npu(path: Path, accelerator: str | None = None) -> Compiled:
    accelerator = accelerator_name(accelerator)
    VELA.require()
    with scratch_folder() as folder:
        # Vela picks its reader by the suffix, and names its output after the input.
        with needing_room():
            shutil.copyfile(path, folder / "model.tflite")
        options = ["--accelerator-config", accelerator, "--output-dir", "."]
        process = subprocess.run(
            [sys.executable, "-P", "-m", "ethosu.vela", "model.tflite", *options],
            cwd=folder,
            env=child_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        log, output = process.stdout.decode(errors="replace"), folder / "model_vela.tflite"
        if process.returncode or not output.exists():
            if full := full_disk_in(log):
                raise no_room(full)
            said = _ERROR.search(log)
            cause = one_line(said[0])[:400] if said else describe_exit(process.returncode)
            raise RuntimeFailure(f"Vela could not compile {path.name} for {accelerator}: {cause}")
        content = output.read_bytes()
    file = fb.ModelT.InitFromPackedBuf(content)
    npu_ops = re.findall(r"^NPU operators = (\d+)", log, re.MULTILINE)
    cpu_ops = _cpu_ops(file, dict(_REASON.findall(log)))
    return Compiled(content, accelerator, cpu_ops, sum(map(int, npu_ops)), _arena_bytes(file))


def _cpu_ops(file: Any, reasons: dict[str, str]) -> tuple[CpuOp, ...]:
    found = []
    for graph in file.subgraphs:
        for node in graph.operators or ():
            code = file.operatorCodes[node.opcodeIndex]
            op = OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
            if op == "CUSTOM" and code.customCode == b"ethos-u":
                continue
            inputs, outputs = _tensors(graph, node.inputs), _tensors(graph, node.outputs)
            name = next((t.name.decode(errors="replace") for t in outputs + inputs if t.name), "")
            dtype = TYPE_NAMES[inputs[0].type] if inputs else ""
            found.append(CpuOp(op, name, dtype, one_line(reasons.get(name, ""))))
    return tuple(found)


def _tensors(graph: Any, indices: Any) -> list[Any]:
    return [] if indices is None else [graph.tensors[i] for i in indices if i >= 0]


def _arena_bytes(file: Any) -> int:
    tensors = [tensor for graph in file.subgraphs for tensor in graph.tensors or ()]
    plan = next((m for m in file.metadata or () if m.name == b"OfflineMemoryAllocation"), None)
    # After three words of header, each tensor's offset in the arena, or -1 if it has none.
    offsets = np.frombuffer(bytes(file.buffers[plan.buffer].data), "<i4")[3:] if plan else ()
    ends = (int(at) + _byte_size(t) for at, t in zip(offsets, tensors, strict=False) if at >= 0)
    planned = -(-max(ends, default=0) // 16) * 16
    return planned + _ARENA_BASE + _ARENA_PER_TENSOR * len(tensors)


def _byte_size(tensor: Any) -> int:
    itemsize = np.dtype(np.sctypeDict.get(TYPE_NAMES[tensor.type], np.int32)).itemsize
    return int(math.prod(() if tensor.shape is None else map(int, tensor.shape))) * itemsize
